"""Training on a card, alternating with PyTorch, on random models. .ci/gpu runs this."""

import gc
import io
import os
import statistics
import time

import pytest

import nbllm
from tests.benchmarks.turns import median_step
from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE, require_cards

CONTEXT, STEPS, ROUNDS = 512, 25, 2
#: Our settings for each of PyTorch's precisions. Autocast has float32 weights and bf16 products.
PRECISIONS = {"autocast": {}, "bf16": {"dtype": "bf16"}, "f32": {"matmul": "f32"}}
pytestmark = pytest.mark.cuda


class Finished(Exception):
    """Carries the figures out of a run, before it spends its time on writing gigabytes."""


@pytest.fixture(scope="module", params=os.environ.get("NBLLM_BENCHMARK_PRESETS", "135m 1b").split())
def model(request, tmp_path_factory):
    nbllm.init(
        path := tmp_path_factory.mktemp("model") / request.param, nbllm.InitSettings(preset=request.param)
    )
    yield path
    path.unlink()


def train(card, model, **settings):
    """The median step's speed, and all that the card's free memory fell by."""
    clock, free = [], card.measure_free_memory()

    def on_progress(progress):
        if progress.phase == "train":
            clock.append(time.perf_counter())
        if len(clock) == STEPS:
            raise Finished(CONTEXT / median_step(clock), (free - card.measure_free_memory()) / 2**20)

    settings = nbllm.FinetuneSettings(context=CONTEXT, steps=STEPS, val_split=0, gpu_layers="all", **settings)
    text = io.StringIO(LIGHTHOUSE.read_text() * 50)
    try:
        nbllm.finetune(model, text, model.with_name("out.gguf"), settings, on_progress=on_progress)
    except Finished as finished:
        return tuple(map(round, finished.args))


def train_with_pytorch(job, model, precision):
    """Its memory is that of its tensors, without what its allocator holds in reserve."""
    torch = import_peer("torch")
    from tests.benchmarks.pytorch_job import measure

    torch.cuda.reset_peak_memory_stats()
    left_over = torch.cuda.memory_allocated() / 2**20
    result = measure(job, model.name, "cuda", CONTEXT, STEPS, precision)
    gc.collect()
    torch.cuda.empty_cache()
    return round(result["tokens_per_s"]), round(result["peak_memory_mib"] - left_over)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_beside_pytorch(benchmark, model, precision):
    card, ours, peers = require_cards()[0], [], {"finetune": [], "captured": []}

    def peers_turn():
        gc.collect()  # gives the card's memory back
        for job, results in peers.items():
            results.append(train_with_pytorch(job, model, precision))

    benchmark.pedantic(
        lambda: ours.append(train(card, model, **PRECISIONS[precision])), setup=peers_turn, rounds=ROUNDS
    )
    benchmark.extra_info.update(card=card.model, nbllm=ours, **peers)
    print(f"\n{model.name}, {precision}, on {card.model}, in (tokens/s, MiB): nbllm {ours}")
    for job, theirs in peers.items():
        speed, memory = (
            statistics.median(a[at] / b[at] for a, b in zip(ours, theirs, strict=True)) for at in (0, 1)
        )
        print(f"  PyTorch, {job} {theirs}: speed {speed:.2f}×, memory {memory:.2f}×")
    assert len(ours) == ROUNDS
