"""From a CSV to a Q4_K_M file, beside PyTorch: pytest -s tests/benchmarks/test_whole_job.py"""

import csv
import json
import sys

import pytest

from nbllm.backends.cpu.gemm.micro_kernels import outruns_float32
from tests.benchmarks.models import MODELS, command, model_in, timed
from tests.benchmarks.test_answers import banking
from tests.support import ROOT, run

#: Both tools are given these.
EPOCHS = {"messages": 3, "banking77": 2}
#: The peer is fastest with this many rows in a batch.
PEER_BATCH = 16


def files_of(data, folder):
    if data == "messages":
        return ROOT / "data/messages-train.csv", ROOT / "data/messages-test.csv"
    for split, per_intent in ("train", 10), ("test", 1):
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(banking(split, per_intent))
    return folder / "train.csv", folder / "test.csv"


@pytest.mark.parametrize("data", EPOCHS)
@pytest.mark.parametrize("size", ["360M", "1.7B"])
def test_the_whole_job_beside_pytorch(folder, size, data, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "0")  # these two spare PyTorch its page faults
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "20000000000")
    train, test = files_of(data, folder)
    model = f"smol-{size}-q4_k_m"
    model_in(folder, model)
    precision = "bfloat16" if outruns_float32("bf16") else "float32"
    options = "--precision", precision, "--epochs", EPOCHS[data], "--batch", PEER_BATCH
    peer = sys.executable, "-m", "tests.benchmarks.pytorch_whole_job", MODELS[model][0], train, test

    def ours(flags):
        with monkeypatch.context() as plain:
            plain.delenv("MALLOC_MMAP_MAX_")
            plain.delenv("MALLOC_TRIM_THRESHOLD_")
            line = f"-f {train} --val-file {test} -epochs {EPOCHS[data]} -o a.gguf --merged b.gguf {flags}"
            result, seconds = timed(lambda: command(folder, "finetune", model, line))
        phases = {phase: round(each) for phase, each in result["seconds_by_phase"].items()}
        print(
            f"\nnbllm {flags}: {seconds:.0f} s {phases}, {result['answers']['exact']:.1%} right, "
            f"{result['merged_rounding']}, {result['peak_memory_mib']:.0f} MiB"
        )
        return seconds

    by_default = ours("")
    theirs, their_seconds = timed(lambda: json.loads(run(*peer, folder / "c.gguf", *options, cwd=ROOT)))
    print(f"PyTorch: {their_seconds:.0f} s {theirs}")
    as_specialist = ours("--replay 0")
    assert as_specialist <= 0.5 * their_seconds
    assert by_default <= 0.7 * their_seconds
