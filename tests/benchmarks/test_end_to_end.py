"""Whole commands on real models, alternating with PyTorch: pytest -s tests/benchmarks/test_end_to_end.py"""

import json
import os
import statistics
import subprocess
import sys

import pytest

import nbllm
from tests.peers.tools import import_peer
from tests.support import GPT2, NBLLM, ROOT, SMOLLM, public_data, run

CONTEXT, STEPS, ROUNDS = 512, 8, 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An F32 GGUF, 10 kB and 100 kB of text, and a warm kernel cache."""
    folder, text = tmp_path_factory.mktemp("benchmark"), public_data("shakespeare.txt").read_bytes()
    nbllm.convert(SMOLLM, folder / "model.gguf")
    for size in (10, 100):
        (folder / f"{size}kB.txt").write_bytes(text[: size * 1000])
    run(*NBLLM, "finetune", "-m", "model.gguf", "-f", "10kB.txt", "--steps", 1, cwd=folder)
    yield folder
    for path in folder.glob("*.gguf"):
        path.unlink()


@pytest.mark.parametrize("job", ["finetune", "perplexity"])
@pytest.mark.parametrize("model", [SMOLLM, GPT2], ids=["smollm", "gpt2"])
def test_beside_pytorch(benchmark, folder, model, job):
    import_peer("transformers")
    nbllm.convert(model, folder / "timed.gguf")
    flags = ["--steps", STEPS, "-val-split", 0] if job == "finetune" else ["--chunks", STEPS]
    ours = [*NBLLM, job, "-m", "timed.gguf", "-f", "100kB.txt", "-c", CONTEXT, "-ngl", 0, "--json", *flags]
    theirs = [sys.executable, "-m", "tests.benchmarks.pytorch_job", job, model, "cpu", CONTEXT, STEPS]
    results = {"nbllm": [], "pytorch": []}
    benchmark.pedantic(
        lambda: results["nbllm"].append(json.loads(run(*ours, cwd=folder))),
        setup=lambda: results["pytorch"].append(json.loads(run(*theirs, cwd=ROOT))),
        rounds=ROUNDS,
    )
    for figure in ("tokens_per_s", "peak_memory_mib"):
        rounds = {tool: [round(result[figure]) for result in each] for tool, each in results.items()}
        ratio = statistics.median(a / b for a, b in zip(*rounds.values(), strict=True))
        benchmark.extra_info[figure] = rounds | {"ratio": ratio}
        print(f"\n{model} {job} {figure}: {rounds}, median ratio {ratio:.2f}")
    assert [result.get("steps") or len(result["running_perplexity"]) for result in results["nbllm"]] == [
        STEPS
    ] * ROUNDS


def test_help(benchmark):
    assert "finetune" in benchmark(run, *NBLLM, "--help")


# Stops the process as the first step begins.
UNTIL_FIRST_STEP = """
import os, nbllm.training.step, nbllm_cli.main
nbllm.training.step.DescentStep.take = lambda *_: os._exit(42)
nbllm_cli.main.main("finetune -m model.gguf -f 10kB.txt -val-split 0".split())
"""


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_time_to_the_first_step(benchmark, folder, tmp_path, cache):
    environment = os.environ | ({"NBLLM_CACHE_DIR": str(tmp_path)} if cache == "cold" else {})
    command, options = [sys.executable, "-c", UNTIL_FIRST_STEP], {"cwd": folder, "env": environment}
    assert benchmark.pedantic(subprocess.call, [command], options, rounds=1 if cache == "cold" else 5) == 42
