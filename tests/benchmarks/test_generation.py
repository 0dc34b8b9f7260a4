"""Tokens a second in generation, in turn with each peer: pytest -s tests/benchmarks/test_generation.py"""

import json
import sys
import time

import nbllm
from nbllm.inference.generator import load_generator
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


def llama_bench_on(folder, model):
    flags = f"-p 0 -n {TOKENS} -r 1 -t {nbllm.devices().cpu['threads']} -o json".split()
    line = llama_program("llama-bench"), "-m", model_in(folder, model), *flags
    return lambda: json.loads(run(*line))[0]["avg_ts"]


def test_one_sequence_beside_llama_cpp(benchmark, folder):
    contestants = {model: nbllm_on(folder, model) for model in ("f32", "q8", "q4")}
    contestants |= {f"llama-bench {model}": llama_bench_on(folder, model) for model in ("f32", "q8")}
    pairs = ("q8", "f32"), ("q4", "f32"), ("f32", "llama-bench f32"), ("q8", "llama-bench q8")
    report(alternate(benchmark, contestants, ROUNDS), *pairs)


def test_one_sequence_beside_transformers(benchmark, folder):
    import_peer("transformers")
    peer = sys.executable, "-m", "tests.benchmarks.pytorch_job", "generate", SMOLLM, "cpu", 512, TOKENS
    contestants = {
        "f32": nbllm_on(folder, "f32"),
        "transformers": lambda: json.loads(run(*peer, cwd=ROOT))["tokens_per_s"],
    }
    report(alternate(benchmark, contestants, 3), ("f32", "transformers"))


def test_many_sequences_at_once(benchmark, folder):
    """The time covers sampling too. Each prompt is one token, so that all of it is decoding."""
    model, settings = open_model(model_in(folder, "f32")), nbllm.GenerateSettings(temperature=0, devices=())

    def decoding(count):
        generator = load_generator(Weights(model), 1 + TOKENS, 1, Budget(settings), count)
        prompts, greedy = [[100 + number] for number in range(count)], [Sampler(settings)] * count

        def speed():
            start = time.perf_counter()
            written = generator.continuations(prompts, greedy, TOKENS)
            return sum(map(len, written)) / (time.perf_counter() - start)

        return speed

    report(alternate(benchmark, {"one": decoding(1), "32": decoding(32)}, ROUNDS), ("32", "one"))
