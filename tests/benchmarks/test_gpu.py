"""Training on a card, alternating with PyTorch in float32, on random models. .ci/gpu runs this."""

import gc
import io
import json
import os
import statistics
import sys

import pytest

import nbllm
from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE, ROOT, require_cards, run

CONTEXT, STEPS, ROUNDS = 512, 20, 2
pytestmark = pytest.mark.cuda


class Finished(Exception):
    """Carries the speed out of a run, before it spends its time on writing gigabytes."""


def stop_at_the_end(progress):
    if progress.done == progress.total:
        raise Finished(progress.tokens_per_s)


@pytest.mark.parametrize("preset", os.environ.get("NBLLM_BENCHMARK_PRESETS", "135m 1b").split())
def test_training_beside_pytorch(benchmark, tmp_path, preset):
    card, model = require_cards()[0], tmp_path / "model.gguf"
    device = "cuda" if import_peer("torch").cuda.is_available() else "cpu"
    import_peer("transformers")
    nbllm.init(model, nbllm.InitSettings(preset=preset))
    settings = nbllm.FinetuneSettings(context=CONTEXT, steps=STEPS, val_split=0, gpu_layers="all")
    ours, theirs = [], []

    def train():
        try:
            text = io.StringIO(LIGHTHOUSE.read_text() * 10)
            nbllm.finetune(model, text, tmp_path / "out.gguf", settings, on_progress=stop_at_the_end)
        except Finished as finished:
            ours.append(round(finished.args[0]))

    def train_with_pytorch():
        gc.collect()  # gives the card's memory back
        job = [
            sys.executable,
            "-m",
            "tests.benchmarks.pytorch_job",
            "finetune",
            preset,
            device,
            CONTEXT,
            STEPS,
        ]
        theirs.append(round(json.loads(run(*job, cwd=ROOT))["tokens_per_s"]))

    benchmark.pedantic(train, setup=train_with_pytorch, rounds=ROUNDS)
    model.unlink()
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    benchmark.extra_info.update(
        card=card.model, nbllm=ours, pytorch=theirs, pytorch_device=device, ratio=ratio
    )
    print(
        f"\n{preset}, tokens/s: nbllm on {card.model} {ours}, PyTorch on {device} {theirs}; ratio {ratio:.2f}"
    )
    assert len(ours) == ROUNDS
