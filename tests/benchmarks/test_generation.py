"""Tokens a second in generation, in turn with each peer: pytest -s tests/benchmarks/test_generation.py

Put a llama.cpp that is built for this processor first on the PATH.
"""

import json
import sys
import time

import pytest

import nbllm
from nbllm.inference.generator import load_generator
from nbllm.inference.loaded import quick_precision
from nbllm.inference.sampling import Sampler
from nbllm.models.loading import open_model
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget
from tests.benchmarks.models import command, model_in
from tests.benchmarks.turns import alternate, speedup, spread
from tests.peers.tools import import_peer, llama_program
from tests.support import ROOT, SMOLLM, run

TOKENS, ROUNDS = 64, 5


def report(speeds, *pairs):
    print("\n" + "; ".join(f"{who} {spread(each, 1)}" for who, each in speeds.items()))
    for ours, theirs in pairs:
        print(f"  {ours} is {speedup(speeds[ours], speeds[theirs])}× {theirs}")
    assert min(map(min, speeds.values())) > 0


def nbllm_on(folder, model):
    flags = f"-p Once -n {TOKENS} --temp 0 --ignore-eos"
    return lambda: command(folder, "generate", model, flags)["tokens_per_s"]


def llama_cpp_on(folder, model, sequences):
    """Flash attention is its faster setting. It does not sample."""
    flags = (
        f"-c 2048 -npp 1 -ntg {TOKENS} -npl {sequences} -fa on -t {nbllm.devices().cpu['threads']}".split()
    )
    line = llama_program("llama-batched-bench"), "-m", model_in(folder, model), *flags
    return lambda: json.loads(run(*line, "--output-format", "jsonl"))["speed_tg"]


def decoding(folder, name, sequences):
    """The time covers sampling too. Each prompt is one token, so that all of it is decoding."""
    model = open_model(model_in(folder, name))
    settings = nbllm.GenerateSettings(temperature=0, devices=())
    budget = Budget(settings, cpu_default=quick_precision(model))
    generator = load_generator(Weights(model), 1 + TOKENS, 1, budget, sequences)
    prompts = [[100 + number] for number in range(sequences)]

    def speed():
        start = time.perf_counter()
        written = generator.continuations(prompts, [Sampler(settings)] * sequences, TOKENS)
        return sum(map(len, written)) / (time.perf_counter() - start)

    return speed


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("model", ["q4", "smol-1.7B-q4_k_m"])
def test_beside_llama_cpp(benchmark, folder, model, sequences):
    contestants = {
        "nbllm": decoding(folder, model, sequences),
        "llama.cpp": llama_cpp_on(folder, model, sequences),
    }
    report(alternate(benchmark, contestants, ROUNDS), ("nbllm", "llama.cpp"))


def test_one_sequence_beside_transformers(benchmark, folder):
    import_peer("transformers")
    peer = sys.executable, "-m", "tests.benchmarks.pytorch_job", "generate", SMOLLM, "cpu", 512, TOKENS
    contestants = {
        "f32": nbllm_on(folder, "f32"),
        "transformers": lambda: json.loads(run(*peer, cwd=ROOT))["tokens_per_s"],
    }
    report(alternate(benchmark, contestants, 3), ("f32", "transformers"))
