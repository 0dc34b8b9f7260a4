"""Confidence, figures by label, and the rows that a comparison has fixed and broken."""

import json
import math

import pytest
from click.testing import CliRunner

import nbllm
from nbllm.evaluation.breakdown import Confusion, LabelScore, Threshold, labels_of, thresholds_of
from nbllm.evaluation.checks import Answer
from nbllm_cli.main import main
from tests.support import holding_out_what_trains, json_lines, records_in

LEARNT = {"a": "red", "b": "green", "c": "red", "d": "blue"}
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in LEARNT.items()]


def answers(*rows):
    return [
        Answer("o", "p", expected, reply, float(expected == reply), *more) for expected, reply, *more in rows
    ]


@pytest.fixture(scope="module")
def tuned(chat_model):
    settings = nbllm.FinetuneSettings(
        learning_rate=0.02, schedule="linear", context=160, replay=0, steps=200, val_file=ROWS
    )
    with holding_out_what_trains():
        return nbllm.finetune(chat_model, ROWS, chat_model.with_name("colours.gguf"), settings).output


def test_precision_recall_and_confusions():
    labels = labels_of(answers(("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), ("c", "Sorry")))
    assert labels.by_label == {
        "a": LabelScore(count=3, precision=1, recall=1 / 3),
        "b": LabelScore(count=1, precision=1 / 3, recall=1),
        "c": LabelScore(count=1, precision=None, recall=0),
    }
    assert labels.confusions == [Confusion("a", "b", 2), Confusion("c", "Sorry", 1)]


@pytest.mark.parametrize("expected", [["a", "b"], ['{"a": 1}'] * 2, ["long " * 20] * 2, [None, None]])
def test_other_replies_are_no_labels(expected):
    assert labels_of(answers(*((each, "a") for each in expected))) is None


def test_the_score_rises_as_the_least_sure_answers_are_passed_on():
    ranked = answers(*(("a", "b" if at < 4 else "a", at / 20) for at in reversed(range(20))))
    assert thresholds_of(ranked)[0] == Threshold(0.05, pytest.approx(0.05), 16 / 19)
    assert [each.score for each in thresholds_of(ranked)[1:]] == [16 / 18, 1, 1, 1]
    assert thresholds_of(answers(*[("a", "a", 1.0)] * 30)) == []
    assert thresholds_of(ranked + answers(("a", "a"))) == []


def test_confidence_is_the_probability_that_scoring_gives_the_reply(tuned, tmp_path):
    nbllm.evaluate(tuned, ROWS, nbllm.EvaluateSettings(answers=tmp_path / "a.jsonl"))
    for row, line in zip(ROWS, records_in(tmp_path / "a.jsonl"), strict=True):
        scored = nbllm.perplexity(tuned, [row])
        wanted = pytest.approx(scored.tokens_scored * math.log(scored.perplexity), rel=0.01, abs=1e-5)
        assert (line["reply"], -math.log(line["confidence"])) == (row["completion"], wanted)
        settings = nbllm.GenerateSettings(chat=True, temperature=0)
        one = nbllm.generate(tuned, row["prompt"], settings)
        (among_many,) = nbllm.generate(tuned, [row["prompt"]], settings)
        assert [-math.log(each.confidence) for each in (one, among_many)] == [wanted, wanted]


def test_a_stopped_run_keeps_its_confidences_and_so_does_rescoring(tuned, tmp_path):
    def stop(progress):
        if progress.done == 2:
            raise KeyboardInterrupt

    whole, resumed, again = (nbllm.EvaluateSettings(answers=tmp_path / f"{x}.jsonl") for x in "abc")
    nbllm.evaluate(tuned, ROWS, whole)
    with pytest.raises(KeyboardInterrupt):
        nbllm.evaluate(tuned, ROWS, resumed, on_progress=stop)
    nbllm.evaluate(tuned, ROWS, resumed)
    nbllm.rescore(resumed.answers, again)
    first, *others = ([line["confidence"] for line in records_in(x.answers)] for x in (whole, resumed, again))
    assert others == [pytest.approx(first, rel=1e-4)] * 2


def test_a_comparison_lists_what_was_fixed_and_broken(tmp_path):
    replies = [("a", "a", "a"), ("a", "b", "a"), ("b", "b", "<i>a</i>"), ("b", "a", "a")]
    rows = [
        {"prompt": f"Q{at}", "expected": expected, "reply": old, "compared": [{"model": "new", "reply": new}]}
        for at, (expected, old, new) in enumerate(replies)
    ]
    line = ["evaluate", "--rescore", str(json_lines(tmp_path / "a.jsonl", rows))]
    (compared,) = json.loads(CliRunner().invoke(main, [*line, "--json"]).stdout)["comparisons"]
    assert [(x["prompt"], x["before"], x["after"]) for x in compared["fixed"]] == [("Q1", "b", "a")]
    assert [x["prompt"] for x in compared["broken"]] == ["Q2"]
    shown = CliRunner().invoke(main, [*line, "--report", str(tmp_path / "r.html")]).stdout
    assert "Rows that new fixes: 1. It breaks 1.\n  Q2\n    was: b\n    now: <i>a</i>" in shown
    page = (tmp_path / "r.html").read_text()
    assert ("Commonest confusions" in page, "Rows that new breaks: 1" in page, "<i>" in page) == (
        True,
        True,
        False,
    )


def test_a_file_of_prompts_is_answered_by_both_models(tuned, chat_model, tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\n")
    flags = f"generate -m {tuned} --compare {chat_model} --prompts {tmp_path}/p.txt --temp 0 -n 8"
    shown = CliRunner().invoke(main, [*flags.split(), "-o", str(tmp_path / "o.jsonl")]).stdout
    assert [line.split()[:2] for line in shown.splitlines() if line[:2] in ("a ", "b ")] == [
        ["a", "red"],
        ["b", "green"],
    ]
    theirs = nbllm.generate(
        chat_model, ["a", "b"], nbllm.GenerateSettings(chat=True, temperature=0, max_tokens=8)
    )
    assert [x["compared"][0]["reply"] for x in records_in(tmp_path / "o.jsonl")] == [
        x.text.strip() for x in theirs
    ]
