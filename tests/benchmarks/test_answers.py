"""Right answers on Banking77, by the rate: pytest -s tests/benchmarks/test_answers.py"""

import csv
import functools
import random
import time
from collections import defaultdict

import pytest

import nbllm
from nbllm.inference.generator import load_generator
from nbllm.inference.opening import open_models
from nbllm.inference.sampling import Sampler
from nbllm.planning.budget import Budget
from tests.benchmarks.models import model_in
from tests.benchmarks.turns import alternate, ratios, spread
from tests.peers.tools import llama_server
from tests.support import chat, public_data

RATES = 5e-4, 1e-3, 2e-3, 4e-3


def banking(split, per_intent=None):
    by_intent = defaultdict(list)
    with public_data(f"banking77/{split}.csv").open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            by_intent[row["category"]].append({"prompt": row["text"], "completion": row["category"]})
    drawn = (random.Random(0).sample(rows, per_intent or len(rows)) for rows in by_intent.values())
    return [row for rows in drawn for row in rows]


@pytest.fixture(scope="module")
def model(folder):
    return model_in(folder, "instruct-q4")


@pytest.fixture(scope="module")
def tuned(model):
    """A run on 20 rows an intent, its score on 10 test rows an intent, and its seconds."""

    @functools.cache
    def tuned(rate=None):
        settings = nbllm.FinetuneSettings(learning_rate=rate, replay=0, val_file=banking("test", 2))
        started = time.perf_counter()
        result = nbllm.finetune(model, banking("train", 20), model.with_stem(str(rate)), settings)
        seconds = time.perf_counter() - started
        score = nbllm.evaluate(model, banking("test", 10), nbllm.EvaluateSettings(lora=result.output)).score
        print(f"\n-lr {rate} ({result.learning_rate}): {score:.1%} in {seconds:.0f} s")
        print(*result.findings, sep="\n")
        return result, score, seconds

    return tuned


def test_the_default_rate_is_near_the_best(tuned):
    best = max(tuned(rate)[1] for rate in RATES)
    assert tuned()[1] >= best - 0.05


def test_a_tenth_of_the_best_rate_is_undertrained(tuned):
    assert tuned(2e-4)[0].undertrained


def test_the_score_is_llama_servers(tuned, model):
    (result, score, _), rows = tuned(), banking("test", 10)
    with llama_server("-m", model, "--lora", result.output) as ask:
        replies = [ask(messages=chat(row["prompt"]), temperature=0, max_tokens=48) for row in rows]
    rights = [
        x["message"]["content"].strip() == row["completion"] for x, row in zip(replies, rows, strict=True)
    ]
    print(f"\nllama-server: {sum(rights) / len(rows):.1%}, and nbllm {score:.1%}")
    assert sum(rights) / len(rows) == pytest.approx(score, abs=0.01)


def test_the_speed_beside_one_by_one(benchmark, tuned, model):
    """One by one, the model stays loaded, and every fifth row stands for all. `evaluate` is timed whole."""
    rows, settings = banking("test", 10), nbllm.GenerateSettings(lora=tuned()[0].output, temperature=0)
    (loaded,) = open_models(model, settings)
    end_ids = loaded.tokenizer.end_ids
    prompts = [x.tokens[: x.trained.index(True)] for x in nbllm.tokenize(model, rows[::5]).samples]
    generator = load_generator(loaded.new_weights(), 160, 48, Budget(settings))

    def one_by_one():
        started = time.perf_counter()
        for prompt in prompts:
            written = zip(range(48), generator.continuation(prompt, Sampler(settings)), strict=False)
            next((token for _, token in written if token in end_ids), None)
        return 5 * (time.perf_counter() - started)

    def batched():
        started = time.perf_counter()
        nbllm.evaluate(model, rows, nbllm.EvaluateSettings(lora=settings.lora))
        return time.perf_counter() - started

    seconds = alternate(benchmark, {"one by one": one_by_one, "evaluate": batched}, 2)
    print(f"\n{seconds}: {spread(ratios(*seconds.values()), 2)}×")
    assert len(seconds["evaluate"]) == 2


def test_the_default_rate_on_a_text_with_every_weight(folder):
    text = public_data("shakespeare.txt").read_bytes()
    (folder / "train.txt").write_bytes(text[:50_000])
    (folder / "val.txt").write_bytes(text[-15_000:])

    def fall(rate):
        settings = nbllm.FinetuneSettings(learning_rate=rate, val_file=folder / "val.txt")
        started = time.perf_counter()
        result = nbllm.finetune(model_in(folder, "f32"), folder / "train.txt", folder / "t.gguf", settings)
        fall = result.val_loss_before - result.val_loss_after
        print(f"\n-lr {rate} ({result.learning_rate}): {fall:.4f} in {time.perf_counter() - started:.0f} s")
        return fall

    assert fall(None) >= 0.9 * max(map(fall, (1e-5, 3e-5, 1e-4, 3e-4)))


def test_all_the_rows(model):
    started = time.perf_counter()
    result = nbllm.finetune(model, banking("train"), model.with_stem("all"), nbllm.FinetuneSettings(epochs=1))
    trained = time.perf_counter()
    score = nbllm.evaluate(model, banking("test"), nbllm.EvaluateSettings(lora=result.output))
    times = f"{trained - started:.0f} s to train, {time.perf_counter() - trained:.0f} s to evaluate"
    print(f"\n{score.score:.1%} {score.interval} on {score.count} rows; {times}", *result.findings, sep="\n")
    assert score.count == 3080
