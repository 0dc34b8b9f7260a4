"""Preferences and rewards on the instruct model: pytest -s tests/benchmarks/test_feedback.py"""

import json
import re
import statistics
import sys
from collections import defaultdict

import pytest

from tests.benchmarks.chatting import ORDINARY
from tests.benchmarks.feedback_job import PRECISIONS
from tests.benchmarks.models import model_in
from tests.benchmarks.test_quantizing import timed
from tests.peers.test_guides import LONG_GUIDE, follow, installed  # noqa: F401  (a fixture)
from tests.peers.tools import llama_server
from tests.support import PAIRS, QUESTIONS, ROOT, chat, run

ONE_SENTENCE = r"^[A-Z][^.!?\n]{20,}[.!?]$"
REWARD = f"-f {QUESTIONS} --reward regex:{ONE_SENTENCE} -n 32"


def served(model):
    """llama.cpp's likeliest replies to prompts that are not in the data."""
    with llama_server("-m", model) as ask:
        return [ask(messages=chat(x), temperature=0, max_tokens=32)["message"]["content"] for x in ORDINARY]


def tuned(folder, model, flags):
    result, seconds = timed(folder, "finetune", model, f"{flags} --replay 0 -o out.gguf")
    print(f"\n{flags}: {seconds:.0f} s at -lr {result['learning_rate']}", *result["findings"], sep="\n")
    print(f"Planned {result['planned_memory_mib']:,.0f} MiB, and took {result['peak_memory_mib']:,.0f}.")
    return result, seconds


def shares_in_llama_cpp(folder, rule):
    replies = [served(model) for model in (model_in(folder, "instruct-q4"), folder / "one.gguf")]
    before, after = (statistics.fmean(bool(rule(reply)) for reply in each) for each in replies)
    print(f"In llama.cpp: {before:.0%} before, and {after:.0%} after.", *replies[1][:8], sep="\n")
    return before, after


def test_the_guide(installed, tmp_path):  # noqa: F811
    follow(installed, tmp_path, LONG_GUIDE)


def test_dpo_shows_in_llama_cpp(folder):
    result, _ = tuned(folder, "instruct-q4", f"-f {PAIRS} -val-split 0.2 --merged one.gguf")
    before, after = shares_in_llama_cpp(folder, str.islower)
    assert result["preferences"]["accuracy"] > 0.85
    assert before < 0.2 and after > 0.5, "most replies should be in lower case"


def test_grpo_learns_a_rule(folder):
    result, seconds = tuned(folder, "instruct-q4", f"{REWARD} -val-split 0.2 --steps 40 --merged one.gguf")
    shares_in_llama_cpp(folder, re.compile(ONE_SENTENCE).search)
    assert result["reward"]["before"] < 0.3 < 0.8 < result["reward"]["after"]
    assert seconds <= 30 * 60


@pytest.mark.parametrize("model", ["instruct-q4", "instruct-f32"])
@pytest.mark.parametrize("objective", ["dpo", "orpo", "kto", "grpo"])
def test_the_default_rates_learn(folder, objective, model):
    # The reward is rare at first, so GRPO's first 20 steps may teach nothing.
    data = f"{REWARD} --steps 40" if objective == "grpo" else f"-f {PAIRS} --steps 20"
    flags = f"{data} --objective {objective} -val-split 0.1 --eval-every 0 --no-general-check"
    assert tuned(folder, model, flags)[0]["verdict"] == "better"


@pytest.mark.parametrize(("objective", "steps", "target"), [("dpo", 4, 2.5), ("grpo", 2, 3)])
def test_beside_trl(folder, objective, steps, target):
    """Whole runs take turns. TRL runs in each precision, and then again in its fastest."""
    model, runs = model_in(folder, "instruct-q4"), defaultdict(list)

    def measure(way):
        printed = run(sys.executable, "-m", "tests.benchmarks.feedback_job", objective, way, steps, cwd=ROOT)
        runs[way].append(figures := json.loads(printed.splitlines()[-1]))
        print(f"\n{objective}, {way}: {figures['per_second']:.2f}/s in {figures['peak_memory_mib']:,.0f} MiB")
        return figures["per_second"]

    measure(model)
    measure(fastest := max(PRECISIONS, key=measure))
    measure(model)
    speed, memory = (
        statistics.fmean(x[key] for x in runs[model]) / statistics.fmean(x[key] for x in runs[fastest])
        for key in ("per_second", "peak_memory_mib")
    )
    print(f"{speed:.2f} times the speed, in {memory:.2f} of the memory")
    assert speed >= target
    assert memory <= 0.5
