"""Training on a card, alternating with PyTorch, on random models. .ci/gpu runs this."""

import gc
import io
import json
import os
import statistics
import sys
import time

import pytest

import nbllm
from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE, ROOT, require_cards, run

CONTEXT, STEPS, ROUNDS = 512, 50, 2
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
    """The speed after the first step, and all that the card's free memory fell by."""
    clock, free = [], card.measure_free_memory()

    def on_progress(progress):
        if progress.phase == "train":
            clock.append(time.perf_counter())
        if len(clock) == STEPS:
            raise Finished(
                CONTEXT * (STEPS - 1) / (clock[-1] - clock[0]), (free - card.measure_free_memory()) / 2**20
            )

    settings = nbllm.FinetuneSettings(context=CONTEXT, steps=STEPS, val_split=0, gpu_layers="all", **settings)
    text = io.StringIO(LIGHTHOUSE.read_text() * 50)
    try:
        nbllm.finetune(model, text, model.with_name("out.gguf"), settings, on_progress=on_progress)
    except Finished as finished:
        return tuple(map(round, finished.args))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_training_beside_pytorch(benchmark, model, precision):
    card, ours, theirs = require_cards()[0], [], []
    device = "cuda" if import_peer("torch").cuda.is_available() else "cpu"

    def train_with_pytorch():
        gc.collect()  # gives the card's memory back
        arguments = "finetune", model.name, device, CONTEXT, STEPS, precision
        result = json.loads(run(sys.executable, "-m", "tests.benchmarks.pytorch_job", *arguments, cwd=ROOT))
        theirs.append((round(result["tokens_per_s"]), round(result["peak_memory_mib"])))

    benchmark.pedantic(
        lambda: ours.append(train(card, model, **PRECISIONS[precision])),
        setup=train_with_pytorch,
        rounds=ROUNDS,
    )
    speed, memory = (
        statistics.median(a[at] / b[at] for a, b in zip(ours, theirs, strict=True)) for at in (0, 1)
    )
    benchmark.extra_info.update(card=card.model, nbllm=ours, pytorch=theirs, pytorch_device=device)
    print(
        f"\n{model.name}, {precision}, (tokens/s, MiB): nbllm on {card.model} {ours}, "
        f"PyTorch on {device} {theirs}; speed {speed:.2f}×, memory {memory:.2f}×"
    )
    assert len(ours) == ROUNDS
