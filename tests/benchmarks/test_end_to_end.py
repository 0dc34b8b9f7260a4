"""Whole jobs on real models, in turn with each peer: pytest -s tests/benchmarks/test_end_to_end.py

Speeds and ratios are printed as a median and its quartiles.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys

import pytest

import nbllm
from tests.benchmarks.ceiling import ceiling
from tests.benchmarks.turns import alternate, in_turns, ratios, spread
from tests.peers.tools import import_peer, llama_program
from tests.support import GPT2, NBLLM, ROOT, SMOLLM, public_data, run

ROUNDS = int(os.environ.get("NBLLM_BENCHMARK_ROUNDS", 9))
#: glibc then keeps PyTorch's freed memory, which spares it the page faults.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
MODELS = {"f32": (SMOLLM, "f32"), "q8": (SMOLLM, "q8_0"), "q4": (SMOLLM, "q4_k_m"), "gpt2": (GPT2, "f32")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds 10 kB and 100 kB of text, and the models as they are asked for."""
    folder, text = tmp_path_factory.mktemp("benchmark"), public_data("shakespeare.txt").read_bytes()
    for size in (10, 100):
        (folder / f"{size}kB.txt").write_bytes(text[: size * 1000])
    yield folder
    for path in folder.glob("*.gguf"):
        path.unlink()


def model_in(folder, name):
    if not (path := folder / f"{name}.gguf").exists():
        nbllm.convert(MODELS[name][0], path, nbllm.ConvertSettings(type=MODELS[name][1]))
    return path


def command(folder, job, model, flags):
    line = f"{flags} -ngl 0 --json".split()
    return json.loads(run(*NBLLM, job, "-m", model_in(folder, model), *line, cwd=folder))


def ours(model=None, **settings):
    def start(processes, folder, job, own_model, context):
        given = ({"lora_rank": 16} if job == "lora" else {}) | settings | {"context": context}
        files = model_in(folder, model or own_model), folder / "100kB.txt"
        arguments = job.replace("lora", "finetune"), *files, json.dumps(given)
        return in_turns(processes, "tests.benchmarks.nbllm_job", arguments, context)

    return start


def pytorch(variant=None, **environment):
    def start(processes, _, job, model, context):
        import_peer("transformers")
        arguments = variant or job, MODELS[model][0], "cpu", context, ROUNDS + 1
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


PEERS = {"PyTorch": pytorch(), "PyTorch, keeping memory": pytorch(**KEEPING_MEMORY)}
COMPILED = {"torch.compile": pytorch("compiled")}
Q4 = {"Q4_K_M": ours("q4"), "Q4_K_M, int8": ours("q4", matmul="int8")}
Q8 = {"Q8_0": ours("q8"), "Q8_0, int8": ours("q8", matmul="int8")}
#: The job, the model and the context; the peers; and other ways to run nbllm.
COMPARISONS = {
    "full": (
        ("finetune", "f32", 512),
        PEERS | COMPILED,
        {"bf16": ours(dtype="bf16"), "one thread": ours(threads=1)},
    ),
    "long": (("finetune", "f32", 2048), {"PyTorch": pytorch()} | COMPILED, {}),
    "lora": (("lora", "f32", 512), PEERS, Q4),
    "perplexity": (("perplexity", "f32", 512), PEERS | {"llama-perplexity": llama_cpp}, Q8 | Q4),
    "gpt2": (("finetune", "gpt2", 512), {"PyTorch": pytorch()}, {}),
}


def operations_a_token(folder, job, model, context):
    """Of a second step, as a training run also ends with a pass that checks its result."""
    flags = (
        "--chunks" if job == "perplexity" else "--lora-rank 16 " * (job == "lora") + "-val-split 0 --steps"
    )
    lines = (f"-f 100kB.txt -c {context} --profile {flags} {steps}" for steps in (1, 2))
    profiles = (command(folder, job.replace("lora", "finetune"), model, line)["profile"] for line in lines)
    one, two = (sum(each["operations"] for each in profile) for profile in profiles)
    return (two - one) / context


@pytest.mark.parametrize("name", COMPARISONS)
def test_speed(benchmark, folder, name):
    work, peers, variants = COMPARISONS[name]
    operations = operations_a_token(folder, *work)
    with contextlib.ExitStack() as processes:
        starts = peers | {"nbllm": ours()} | variants
        speeds = alternate(
            benchmark, {who: start(processes, folder, *work) for who, start in starts.items()}, ROUNDS
        )
    own, most = speeds["nbllm"], ceiling()
    share = statistics.median(own) * operations / most
    print(f"\n{name}: {spread(own, 0)} tokens/s, {share:.0%} of the ceiling of {most / 1e9:.0f} GFLOP/s")
    for who in peers:
        print(f"  {who}: {spread(speeds[who], 0)}; nbllm is {spread(ratios(own, speeds[who]), 2)}× that")
    for who in variants:
        print(f"  {who}: {spread(speeds[who], 0)}, or {spread(ratios(speeds[who], own), 2)}× the first")
    assert len(own) == ROUNDS


def test_generation(benchmark, folder):
    import_peer("transformers")
    peer = sys.executable, "-m", "tests.benchmarks.pytorch_job", "generate", SMOLLM, "cpu", 512, 64
    contestants = {
        "nbllm": lambda: command(folder, "generate", "f32", "-p Once -n 64 --temp 0 --ignore-eos")[
            "tokens_per_s"
        ],
        "transformers": lambda: json.loads(run(*peer, cwd=ROOT))["tokens_per_s"],
    }
    own, theirs = alternate(benchmark, contestants, 3).values()
    print(f"\n{spread(own, 1)} tokens/s against {spread(theirs, 1)}: {spread(ratios(own, theirs), 2)}×")
    assert min(own) > 0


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
