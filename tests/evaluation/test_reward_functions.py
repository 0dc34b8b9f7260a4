"""Files of reward functions that were written for TRL. tests/peers/test_trl.py compares the rewards."""

import asyncio
import json
import random
import sys
from datetime import date
from pathlib import Path

import pytest

import nbllm
from nbllm.datasets.chat.questions import read_questions
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.sources import opened
from nbllm.evaluation.reward_function import RewardFunction
from nbllm.formats.gguf_reader import read_gguf
from tests.support import NBLLM, chat, json_lines, logged, run

FILE = Path(__file__).with_name("trl_rewards.py")
NAMES = "by_tokens", "by_column", "awaiting", "logging", "in_a_pool", "printing"


def questions_of(model, records, **settings):
    settings = nbllm.EvaluateSettings(**settings)
    reader = SampleReader(read_gguf(model), settings, 256, date.today())
    with opened(records, settings) as files:
        return read_questions(reader, files, Tally())


@pytest.mark.parametrize(
    ("record", "fields", "is_conversational"),
    [
        ({"prompt": "Q?", "shots": chat("a", "b")}, {}, False),
        ({"prompt": "Q?", "messages": chat("Q?", "b")}, {}, False),
        ({"prompt": chat("Q?"), "question": "Q?"}, {}, True),
        ({"messages": chat("Q?")}, {}, True),
        ({"turns": chat("Q?"), "question": "Q?"}, {"prompt": "turns"}, True),
    ],
)
def test_a_completion_has_its_prompts_type(chat_model, record, fields, is_conversational):
    seen = []

    def reward(prompts, completions, completion_ids):
        seen.extend([prompts, completions, completion_ids])
        return [0]

    (question,) = questions_of(chat_model, [record], fields=fields)
    RewardFunction(reward, [question], "--reward")(question, ["A"], [[9]])
    expected = [[chat("Q?")], [chat("Q?", "A")[1:]]] if is_conversational else [["Q?"], ["A"]]
    assert seen == [*expected, [[9]]]


def test_a_prompt_that_is_formatted_already_stays_as_it_is(chat_model):
    (plain,) = questions_of(chat_model, [{"prompt": "Q?"}])
    text = "".join(nbllm.tokenize(chat_model, [{"prompt": "Q?"}]).pieces)
    assert text.endswith("<|im_start|>assistant\n")
    for record in ({"prompt": text}, {"prompt": text, "answer": "4"}):
        assert questions_of(chat_model, [record])[0].prompt == plain.prompt


@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_all_of_standard_output(chat_model, tmp_path, name):
    data = json_lines(tmp_path / "rows.jsonl", [{"prompt": "Q?", "task": task} for task in ("math", "art")])
    flags = "-m", chat_model, "-f", data, "-n", 3, "--check", f"{FILE}:{name}", "--json"
    assert json.loads(run(*NBLLM, "evaluate", *flags))["count"] == (1 if name == "by_column" else 2)


def test_an_async_function_runs_within_a_notebooks_loop(chat_model):
    (question,) = questions_of(chat_model, [{"prompt": "Q?"}])
    function = RewardFunction(f"{FILE}:awaiting", [question], "--reward")

    async def cell():
        return function(question, ["a", "b"], None)

    assert [asyncio.run(cell()) for _ in range(2)] == [[1, 0]] * 2


def test_a_file_takes_no_modules_place_and_is_read_again_when_it_changes(chat_model, tmp_path):
    (question,) = questions_of(chat_model, [{"prompt": "Q?"}])
    for score in (1, 2):
        (tmp_path / "random.py").write_text(f"def score():\n    return [{score}]\n")
        assert RewardFunction(f"{tmp_path / 'random.py'}:score", [], "--check")(question, ["a"], None) == [
            score
        ]
    assert sys.modules["random"] is random


def test_a_run_leaves_out_the_rows_with_no_reward_and_logs_the_metrics(chat_model, tmp_path):
    def reward(completions, task, log_metric):
        log_metric("calls", 2)
        return [3.0 if each == "math" else None for each in task]

    rows = [{"prompt": f"Q{number}?", "task": ("math", "art")[number % 2]} for number in range(12)]
    log = tmp_path / "log.jsonl"
    settings = nbllm.FinetuneSettings(
        reward=reward, steps=1, generations=2, max_tokens=3, val_file=rows[4:], log=log, general_check=False
    )
    result = nbllm.finetune(chat_model, rows[:4], tmp_path / "out.gguf", settings)
    assert (result.reward.before, result.reward.after, result.reward.count) == (3, 3, 4)
    assert (logged(log, "reward"), logged(log, "logged_calls")) == ([3], [2])
