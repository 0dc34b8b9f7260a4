"""Whole jobs on real models, in turn with each peer: pytest -s tests/benchmarks/test_end_to_end.py

A speed is printed as a median and its quartiles.
"""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from nbllm.backends.cpu.target import FEATURES
from tests.benchmarks.models import MODELS, command, model_in
from tests.benchmarks.turns import alternate, in_turns, speedup, spread
from tests.peers.tools import import_peer, llama_program
from tests.support import NBLLM, run

ROUNDS = int(os.environ.get("NBLLM_BENCHMARK_ROUNDS", 9))
#: glibc then keeps PyTorch's freed memory, which spares it the page faults.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}


def ours(model=None, environment=None, **settings):
    def start(processes, folder, job, own_model, context):
        given = ({"lora_rank": 16, "replay": 0} if job == "lora" else {}) | settings | {"context": context}
        files = model_in(folder, model or own_model), folder / "100kB.txt"
        arguments = job.replace("lora", "finetune"), *files, json.dumps(given)
        return in_turns(processes, "tests.benchmarks.nbllm_job", arguments, context, **environment or {})

    return start


def pytorch(mode="eager", precision="f32", **environment):
    def start(processes, _, job, model, context):
        import_peer("transformers")
        arguments = job, MODELS[model][0], "cpu", context, ROUNDS + 1, precision, mode
        return in_turns(processes, "tests.benchmarks.pytorch_job", arguments, context, **environment)

    return start


def llama_cpp(_, folder, __, model, context):
    """It cannot wait between steps, so it starts anew. It has a warm-up of its own."""
    flags = f"-f 10kB.txt -c {context} -b {context} --chunks 1".split()
    line = [llama_program("llama-perplexity"), "-m", model_in(folder, model), *flags]

    def speed():
        output = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=True).stderr
        return context / float(re.search(r"([\d.]+) seconds per pass", output)[1])

    return speed


PEERS = {"PyTorch": pytorch(**KEEPING_MEMORY)}
if "avx512bf16" in FEATURES:  # without the instruction, PyTorch's bf16 is several times slower than its f32
    PEERS["PyTorch, bf16"] = pytorch(precision="bf16", **KEEPING_MEMORY)
#: Two copies of a large model would not fit beside ours.
FASTEST_PEER = dict([list(PEERS.items())[-1]])
COMPILED = {"torch.compile": pytorch("compiled", **KEEPING_MEMORY)}
EXACT = {"--matmul f32": ours(matmul="f32")}
WORK_QUEUE = {"Numba's work queue": ours(environment={"NUMBA_THREADING_LAYER": "workqueue"})}
#: The job, the model and the context; the peers; and other ways to run nbllm.
COMPARISONS = {
    "full": (("finetune", "f32", 512), PEERS, {"one thread": ours(threads=1)}),
    "compiled": (("finetune", "f32", 512), COMPILED, {"--dtype bf16": ours(dtype="bf16")}),
    "long": (("finetune", "f32", 2048), PEERS | COMPILED, {}),
    "lora": (("lora", "q4", 512), PEERS, EXACT | WORK_QUEUE | {"F32": ours("f32")}),
    "lora 1.7B": (("lora", "smol-1.7B-q4_k_m", 512), FASTEST_PEER, {}),
    "perplexity": (("perplexity", "q4", 512), PEERS, EXACT | {"F32": ours("f32")}),
    "perplexity 1.7B": (("perplexity", "smol-1.7B-q4_k_m", 512), FASTEST_PEER, {}),
    "llama-perplexity": (("perplexity", "q4", 512), {"llama-perplexity": llama_cpp}, {}),
    "gpt2": (("finetune", "gpt2", 512), PEERS, {}),
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_speed(benchmark, folder, name):
    work, peers, variants = COMPARISONS[name]
    with contextlib.ExitStack() as processes:
        starts = peers | {"nbllm": ours()} | variants
        speeds = alternate(
            benchmark, {who: start(processes, folder, *work) for who, start in starts.items()}, ROUNDS
        )
    own = speeds["nbllm"]
    print(f"\n{name}:")
    for who, theirs in speeds.items():
        gains = (f"{speedup(theirs, speeds[peer])}× {peer}" for peer in peers if who not in peers)
        print(f"  {who}: {spread(theirs, 0)} tokens/s", *gains, sep="; ")
    assert len(own) == ROUNDS


def test_help(benchmark):
    assert "finetune" in benchmark(run, *NBLLM, "--help")


# Stops the process as the first step begins.
UNTIL_FIRST_STEP = """
import os, nbllm.training.step, nbllm_cli.main
nbllm.training.step.Step.take = lambda *_: os._exit(42)
nbllm_cli.main.main("finetune -m f32.gguf -f 10kB.txt -val-split 0".split())
"""


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_time_to_the_first_step(benchmark, folder, tmp_path, cache):
    command(folder, "finetune", "f32", "-f 10kB.txt -val-split 0 --steps 1")
    environment = os.environ | ({"NBLLM_CACHE_DIR": str(tmp_path)} if cache == "cold" else {})
    line, options = [sys.executable, "-c", UNTIL_FIRST_STEP], {"cwd": folder, "env": environment}
    assert benchmark.pedantic(subprocess.call, [line], options, rounds=1 if cache == "cold" else 5) == 42
