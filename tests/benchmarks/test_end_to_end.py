"""Whole commands on real models, alternating with each peer: pytest -s tests/benchmarks/test_end_to_end.py"""

import json
import os
import re
import statistics
import subprocess
import sys

import pytest

import nbllm
from tests.benchmarks.ceiling import ceiling
from tests.peers.tools import import_peer, llama_program
from tests.support import GPT2, NBLLM, ROOT, SMOLLM, public_data, run

STEPS, ROUNDS = (
    int(os.environ.get(f"NBLLM_BENCHMARK_{name}", x)) for name, x in (("STEPS", 5), ("ROUNDS", 3))
)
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


def ours(job, model="f32", flags="", context=512):
    def measure(folder, steps=STEPS, more=""):
        own = {
            "finetune": f"-f 100kB.txt -c {context} --steps {steps} -val-split 0",
            "perplexity": f"-f 100kB.txt -c {context} --chunks {steps}",
            "generate": "-p Once -n 64 --temp 0 --ignore-eos",
        }[job]
        line = f"{own} {flags} {more} -ngl 0 --json".split()
        return json.loads(run(*NBLLM, job, "-m", model_in(folder, model), *line, cwd=folder))

    measure.tokens_a_step = None if job == "generate" else context
    return measure


def pytorch(job, model=SMOLLM, context=512, **environment):
    def measure(_):
        import_peer("transformers")
        arguments = job, model, "cpu", context, 64 if job == "generate" else STEPS
        command = sys.executable, "-m", "tests.benchmarks.pytorch_job", *arguments
        return json.loads(run(*command, cwd=ROOT, env=os.environ | environment))

    return measure


def llama_cpp(folder):
    flags = ["-f", "100kB.txt", "-c", "512", "-b", "512", "--chunks", str(STEPS)]
    command = [llama_program("llama-perplexity"), "-m", model_in(folder, "f32"), *flags]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {"tokens_per_s": 512 / float(re.search(r"([\d.]+) seconds per pass", output)[1])}


FULL, PERPLEXITY, LORA = ours("finetune"), ours("perplexity"), ours("finetune", flags="--lora-rank 16")
#: nbllm's run, and those that it is compared with.
COMPARISONS = {
    "full": (FULL, {"PyTorch": pytorch("finetune"), "keeping memory": pytorch("finetune", **KEEPING_MEMORY)}),
    "compiled": (FULL, {"torch.compile": pytorch("compiled")}),
    "long": (ours("finetune", context=2048), {"PyTorch": pytorch("finetune", context=2048)}),
    "lora": (LORA, {"peft": pytorch("lora"), "keeping memory": pytorch("lora", **KEEPING_MEMORY)}),
    "perplexity": (
        PERPLEXITY,
        {
            "PyTorch": pytorch("perplexity"),
            "keeping memory": pytorch("perplexity", **KEEPING_MEMORY),
            "llama-perplexity": llama_cpp,
        },
    ),
    "gpt2": (ours("finetune", "gpt2"), {"PyTorch": pytorch("finetune", GPT2)}),
    "generate": (ours("generate"), {"transformers": pytorch("generate")}),
    "q4_adapter": (ours("finetune", "q4"), {"on F32": LORA}),
    "bf16": (ours("finetune", flags="--dtype bf16"), {"in f32": FULL}),
    "q8_scoring": (ours("perplexity", "q8"), {"of F32": PERPLEXITY}),
    "q4_scoring": (ours("perplexity", "q4"), {"of F32": PERPLEXITY}),
    "threads": (FULL, {"one thread": ours("finetune", flags="-t 1")}),
}


def described(results):
    speeds, peak = [each["tokens_per_s"] for each in results], results[-1].get("peak_memory_mib")
    spread = f"{statistics.median(speeds):.1f} tokens/s ({min(speeds):.1f}-{max(speeds):.1f})"
    return spread + (f", {peak:,.0f} MiB" if peak else "")


@pytest.mark.parametrize("name", COMPARISONS)
def test_speed(benchmark, folder, name):
    measure, peers = COMPARISONS[name]
    # This first run also fills the kernel cache.
    profile = measure(folder, 1, "--profile" * bool(measure.tokens_a_step)).get("profile")
    own, theirs = [], {peer: [] for peer in peers}

    def run_peers():
        for peer, measure_peer in peers.items():
            theirs[peer].append(measure_peer(folder))

    benchmark.pedantic(lambda: own.append(measure(folder)), setup=run_peers, rounds=ROUNDS)
    print(f"\n{name}: nbllm {described(own)}")
    if profile:
        per_token, most = sum(each["operations"] for each in profile) / measure.tokens_a_step, ceiling()
        share = statistics.median(each["tokens_per_s"] for each in own) * per_token / most
        print(f"  {share:.0%} of the ceiling of {most / 1e9:.0f} GFLOP/s")
    for peer, results in theirs.items():
        ratios = [a["tokens_per_s"] / b["tokens_per_s"] for a, b in zip(own, results, strict=True)]
        benchmark.extra_info[peer] = ratios
        print(f"  {statistics.median(ratios):.2f}× {peer}: {described(results)}")
    assert len(own) == ROUNDS


def test_help(benchmark):
    assert "finetune" in benchmark(run, *NBLLM, "--help")


# Stops the process as the first step begins.
UNTIL_FIRST_STEP = """
import os, nbllm.training.step, nbllm_cli.main
nbllm.training.step.DescentStep.take = lambda *_: os._exit(42)
nbllm_cli.main.main("finetune -m f32.gguf -f 10kB.txt -val-split 0".split())
"""


@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_time_to_the_first_step(benchmark, folder, tmp_path, cache):
    FULL(folder, 1)
    environment = os.environ | ({"NBLLM_CACHE_DIR": str(tmp_path)} if cache == "cold" else {})
    command, options = [sys.executable, "-c", UNTIL_FIRST_STEP], {"cwd": folder, "env": environment}
    assert benchmark.pedantic(subprocess.call, [command], options, rounds=1 if cache == "cold" else 5) == 42
