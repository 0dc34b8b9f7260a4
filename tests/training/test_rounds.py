"""Suspect rows, the history in a tuned file, and a second round."""

import hashlib
import json
import math
import random

import pytest
from click.testing import CliRunner

import nbllm
from nbllm.datasets.chat.questions import Question
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.rounds import HISTORY_KEY
from nbllm.training.suspects import odds_against_labels
from nbllm_cli.main import main
from tests.support import TINY, edited, json_lines, records_in

LABELS = {"x": "x", "y": "y"}
QUICK = {"replay": 0, "general_check": False, "context": 160}
WRONG = 3, 40, 77


def rows(count, first=0):
    """The letters at the end of a prompt tell its label."""
    drawn = (random.Random(at).choice("xy") for at in range(first, first + count))
    return [{"prompt": f"{at} {key * 12}", "completion": LABELS[key]} for at, key in enumerate(drawn, first)]


@pytest.fixture
def noisy(tmp_path):
    records = rows(100)
    for at in WRONG:
        records[at]["completion"] = "x" if records[at]["completion"] == "y" else "y"
    return json_lines(tmp_path / "noisy.jsonl", records)


def suspects_of(model, data, name, on_progress=None, **more):
    path = data.with_name(f"{name}.jsonl")
    settings = nbllm.FinetuneSettings(
        **QUICK, val_split=0, epochs=12, learning_rate=0.003, suspects=path, resume=True, **more
    )
    nbllm.finetune(model, data, data.with_name(f"{name}.gguf"), settings, on_progress=on_progress)
    return records_in(path) if path.exists() else None


def test_wrong_labels_come_first_with_the_right_one_suggested(chat_model, noisy):
    found = suspects_of(chat_model, noisy, "a", report=noisy.with_name("r.html"))
    assert {x["origin"] for x in found[:3]} == {f"{noisy}, line {at + 1}" for at in WRONG}
    assert all(x["suggested"] == LABELS[x["prompt"][-1]] != x["expected"] for x in found[:3])
    confidences = [x["confidence"] for x in found]
    assert confidences == sorted(confidences, reverse=True)
    assert "Training rows that may be wrong" in noisy.with_name("r.html").read_text()


def test_the_odds_against_a_label_are_those_of_naive_bayes():
    prompts = [([1, 5], "a"), ([1, 5], "a"), ([1, 6], "b"), ([1, 6], "b"), ([1, 6, 7], "a")]
    questions = [Question(origin="", record={}, messages=[], prompt=x, expected=y) for x, y in prompts]
    odds = odds_against_labels(questions)
    # Half of the other rows have the token 6, and neither of the label's other two rows does.
    assert odds[-1] == pytest.approx(-0.5 * math.log((0 + 20 * 0.5) / (2 + 20) / 0.5))
    assert max(odds[:-1]) < 0 < odds[-1]


def test_a_resumed_run_finds_the_same_suspects_and_they_change_no_weight(chat_model, noisy):
    def stop(progress):
        if progress.phase == "train" and progress.done == progress.total // 2:
            raise nbllm.Cancel

    assert suspects_of(chat_model, noisy, "b", stop) is None
    assert suspects_of(chat_model, noisy, "b") == suspects_of(chat_model, noisy, "a")
    settings = nbllm.FinetuneSettings(**QUICK, val_split=0, epochs=12, learning_rate=0.003)
    nbllm.finetune(chat_model, noisy, noisy.with_name("c.gguf"), settings)
    assert noisy.with_name("c.gguf").read_bytes() == noisy.with_name("b.gguf").read_bytes()


@pytest.mark.parametrize(
    ("more", "cause"), [({"epochs": 1}, "two epochs"), ({"train_on_prompts": True}, "--train-on-prompts")]
)
def test_suspects_that_cannot_be_found_are_refused_at_once(chat_model, noisy, more, cause):
    settings = nbllm.FinetuneSettings(**QUICK, suspects=noisy.with_name("s.jsonl"), **more)
    with pytest.raises(nbllm.NbllmError, match=cause):
        nbllm.finetune(chat_model, noisy, noisy.with_name("a.gguf"), settings)


def test_suspects_never_replace_the_data(chat_model, noisy):
    with pytest.raises(nbllm.NbllmError, match="noisy"):
        nbllm.finetune(chat_model, noisy, noisy.with_name("a.gguf"), nbllm.FinetuneSettings(suspects=noisy))


@pytest.fixture
def first_round(chat_model, tmp_path):
    data = json_lines(tmp_path / "first.jsonl", rows(100))
    settings = nbllm.FinetuneSettings(
        **QUICK, steps=3, lora_rank=4, merged=tmp_path / "one.gguf", system_prompt="Be brief."
    )
    return nbllm.finetune(chat_model, data, tmp_path / "adapter.gguf", settings)


def test_the_history_names_the_data_and_holds_no_path(first_round, chat_model, tmp_path):
    adapter, merged = (nbllm.info(path) for path in (first_round.output, first_round.merged))
    assert (adapter.is_adapter, adapter.rank, merged.is_adapter) == (True, 4, False)
    assert adapter.history == merged.history
    (entry,) = merged.history
    digest = hashlib.sha256((tmp_path / "first.jsonl").read_bytes()).hexdigest()
    assert entry["data"] == [{"name": "first.jsonl", "sha256": digest, "rows": 100}]
    assert (entry["base"], entry["steps"], entry["system_prompt"]) == (chat_model.name, 3, "Be brief.")
    assert entry["held_out"]["loss"][0] == pytest.approx(first_round.val_loss_before, abs=1e-4)
    stored = read_gguf(tmp_path / "one.gguf").get(HISTORY_KEY, str)
    assert not any(text in stored for text in (tmp_path.name, chat_model.parent.name, "completion"))
    shown = CliRunner().invoke(main, ["info", first_round.merged]).stdout
    assert f"Round 1: 3 steps of sft on first.jsonl (100 rows), from {chat_model.name}." in shown


def test_a_model_that_was_never_tuned_has_no_history():
    found = json.loads(CliRunner().invoke(main, ["info", str(TINY), "--json"]).stdout)
    assert (found["history"], found["size_bytes"]) == ([], TINY.stat().st_size)


def test_a_damaged_history_is_named(chat_model, tmp_path):
    with pytest.raises(nbllm.NbllmError, match="history is damaged"):
        nbllm.info(edited(chat_model, tmp_path / "a.gguf", {HISTORY_KEY: '[{"base": 1}]'}))


@pytest.mark.parametrize("start", ["merged", "adapter"])
def test_a_second_round_holds_out_nothing_that_the_first_has_trained_on(
    first_round, chat_model, tmp_path, monkeypatch, start
):
    held_out = []
    among = nbllm.evaluation.measures.HeldOutReplies.among

    def noting(self, windows):
        held_out.append({each.text for each in self.questions})
        return among(self, windows)

    monkeypatch.setattr("nbllm.evaluation.measures.HeldOutReplies.among", noting)
    settings = nbllm.FinetuneSettings(**QUICK, steps=1, system_prompt="Be brief.")
    nbllm.finetune(chat_model, tmp_path / "first.jsonl", tmp_path / "same.gguf", settings)
    trained = {row["prompt"] for row in rows(100)} - held_out[-1]

    model, lora = (first_round.merged, None) if start == "merged" else (chat_model, first_round.output)
    settings = nbllm.FinetuneSettings(**QUICK, steps=2, lora=lora)
    second = nbllm.finetune(model, rows(40, 100) + rows(100), tmp_path / "second.gguf", settings)
    assert (len(held_out[-1]), held_out[-1] & trained) == (28, set())
    assert [entry["steps"] for entry in nbllm.info(second.output).history] == [3, 2]
