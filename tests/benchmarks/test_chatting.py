"""By default a tuned model learns its task and still chats: pytest -s tests/benchmarks/test_chatting.py"""

import csv
import statistics
import time

import pytest

import nbllm
from tests.benchmarks.chatting import ORDINARY, STYLE_MARK, STYLED, UNSEEN, is_ordinary, replies_to
from tests.benchmarks.models import model_in
from tests.benchmarks.test_answers import banking
from tests.peers.tools import llama_server
from tests.support import PAIRS, ROOT, chat


@pytest.fixture(scope="module")
def model(folder):
    return model_in(folder, "instruct-q4")


def tuned(model, data, **settings):
    started = time.perf_counter()
    result = nbllm.finetune(model, data, model.with_name("adapter.gguf"), nbllm.FinetuneSettings(**settings))
    seconds = time.perf_counter() - started
    replies = replies_to(ORDINARY, model, result.output)
    print(f"\n{seconds:.0f} s, {sum(map(is_ordinary, replies))} ordinary replies", *result.findings, sep="\n")
    return result, replies, seconds


def test_banking77_beside_a_specialist(model):
    scores, times = {None: [], 0: []}, {None: [], 0: []}
    for seed in range(3):
        for replay in scores:
            settings = {"val_file": banking("test", 1), "eval_every": 0, "general_check": False}
            result, replies, seconds = tuned(
                model, banking("train", 20), replay=replay, seed=seed, **settings
            )
            assert (sum(map(is_ordinary, replies)) >= 27) == (replay is None)
            scored = nbllm.evaluate(model, banking("test", 20), nbllm.EvaluateSettings(lora=result.output))
            scores[replay].append(scored.score)
            times[replay].append(seconds)
    print(scores, times)
    assert statistics.fmean(scores[None]) >= statistics.fmean(scores[0]) - 0.01
    assert sum(times[None]) <= 1.25 * sum(times[0])


def test_a_style_is_kept_whole(model):
    result, replies, _ = tuned(model, STYLED)
    assert statistics.fmean(reply.startswith(STYLE_MARK) for reply in replies) >= 0.95
    assert not result.forgot


def test_ordinary_replies_survive_dpo(model):
    result, replies, _ = tuned(model, PAIRS)
    assert sum(map(is_ordinary, replies)) >= 27
    assert (result.verdict, result.forgot) == ("better", False)


def test_the_readmes_job_on_a_model_of_real_size(folder):
    base, merged, test_file = folder / "1.7b.gguf", folder / "router.gguf", ROOT / "data/messages-test.csv"
    nbllm.convert("HuggingFaceTB/SmolLM2-1.7B-Instruct", base, nbllm.ConvertSettings(type="q4_k_m"))
    result, _, _ = tuned(base, ROOT / "data/messages-train.csv", val_file=test_file, merged=merged)
    rows = list(csv.reader(test_file.read_text("utf-8").splitlines()))[1:]
    with llama_server("-m", merged) as ask:

        def reply_to(text):
            return ask(messages=chat(text), temperature=0, max_tokens=16)["message"]["content"]

        right = sum(reply_to(message) == team for message, team in rows)
        ordinary = [sum(is_ordinary(reply_to(each)) for each in group) for group in (ORDINARY, UNSEEN)]
    print(f"llama-server: {right} of {len(rows)} right, and {ordinary} ordinary replies")
    assert abs(right - result.answers.exact * len(rows)) <= 1.01
    assert min(ordinary) >= 27
