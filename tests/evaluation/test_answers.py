"""`evaluate`, its checks, and the right answers, advice and check for forgetting of a run."""

import json
import shlex

import pytest
from click.testing import CliRunner

import nbllm
from nbllm import NbllmError
from nbllm.datasets.chat.questions import Question
from nbllm.evaluation.checks import field_scores, scoring_for
from nbllm.reports.command_line import command_line
from nbllm_cli.main import main
from tests.datasets.templates import TEMPLATES
from tests.support import LIGHTHOUSE, chat, holding_out_what_trains, json_lines, logged

LEARNT = {"a": "red", "b": "green", "c": '{"n": 1, "ok": true}', "d": "It is 1,200."}
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in LEARNT.items()]
#: The model has the first three right.
TEST = [
    *ROWS[:2],
    {"prompt": "c", "completion": '{"n": 1, "ok": true}'},
    {"prompt": "a", "completion": "blue"},
]
TRAINING = {"learning_rate": 0.02, "schedule": "linear", "context": 160, "replay": 0}


@pytest.fixture(scope="module")
def run(chat_model):
    report, log = chat_model.with_name("run.html"), chat_model.with_name("run.jsonl")
    settings = nbllm.FinetuneSettings(
        **TRAINING, steps=400, val_file=TEST, report=report, log=log, eval_every=100
    )
    with holding_out_what_trains():
        return nbllm.finetune(chat_model, ROWS, chat_model.with_name("learnt.gguf"), settings)


def question(expected, **record):
    return Question(
        origin="a.jsonl, line 7", record=record, messages=chat("Q?"), prompt=[1], expected=expected
    )


@pytest.mark.parametrize(
    ("check", "expected", "reply", "score"),
    [
        ("exact", "red", "red", 1),
        ("exact", "red", "Red", 0),
        ("exact", '{"a": 1, "b": [2]}', '{"b":[2.0],\n"a":1}', 1),
        ("exact", '{"a": 1}', '{"a": true}', 0),
        ("exact", '{"a": 1}', '{"a": 1, "b": 2}', 0),
        ("contains", "Elm", "It is Elm.", 1),
        ("contains", "Elm", "It is Ash.", 0),
        ("number", "3 + 4 = <<3+4=7>>7\n#### 1200", "So she pays $1,200.00.", 1),
        ("number", "#### -5", "It falls to −5", 1),
        ("number", "#### -5", "From 10-5", 0),
        ("number", "0.5", "About .50", 1),
        ("number", "4", "four", 0),
        ("json", None, "[1]", 1),
        ("json", None, "NaN", 0),
        ("regex:^[A-D]$", None, "B", 1),
        ("regex:^[A-D]$", None, "B.", 0),
    ],
)
def test_a_check(check, expected, reply, score):
    assert scoring_for(check, [question(expected)])(question(expected), reply, []) == score


def test_each_field_has_a_score():
    assert field_scores('{"a": 1, "b": null, "c": 3}', '{"a": 1, "c": 4}') == {
        "a": True,
        "b": False,
        "c": False,
    }


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "line 7: .* raised ZeroDivisionError"),
        ("return 1.0", r"line 7: .* returned 1\.0"),
        ("return [1, 0]", "one finite number"),
        ("return [float('nan')]", "one finite number"),
        ("return (", "loading .* raised SyntaxError"),
    ],
)
def test_a_bad_function_is_named_with_its_row_before_any_reply_is_written(tmp_path, body, message):
    (tmp_path / "check.py").write_text(f"def score(completions):\n    {body}\n")
    with pytest.raises(NbllmError, match=message):
        scoring_for(f"{tmp_path / 'check.py'}:score", [question("a")])


def test_a_run_counts_the_answers_that_evaluate_finds_right(run, chat_model):
    answers, scored = run.answers, nbllm.evaluate(run.output, TEST)
    assert (answers.exact_before, answers.exact, answers.count) == (0, 0.75, 4)
    assert (scored.score, scored.interval, scored.fields) == (0.75, answers.interval, {"n": 1, "ok": 1})
    assert [(x.prompt, x.expected, x.reply) for x in answers.wrong] == [("a", "blue", "red")]
    assert scored.wrong == answers.wrong
    assert run.summary.verdict_reason.startswith("Right answers: 0.0% before, 75.0% after")
    assert logged(chat_model.with_name("run.jsonl"), "val_exact")[::4] == [0, 0.75]
    page = chat_model.with_name("run.html").read_text("utf-8")
    assert all(text in page for text in ("blue", "nbllm finetune -m", "--steps 400"))
    assert "im_start" not in page


def test_a_run_that_forgot_is_told_the_cure(run):
    assert run.general.verdict == "worse"
    assert run.forgot
    assert "train with --replay 0.1" in run.summary.advice


def test_a_runs_check_scores_written_replies(run, tmp_path):
    rows = [{"prompt": "d", "completion": "1200"}, {"prompt": "c", "completion": "2"}]
    settings = nbllm.FinetuneSettings(
        steps=1, val_file=rows, check="number", max_tokens=30, general_check=False
    )
    result = nbllm.finetune(run.output, ROWS[:2], tmp_path / "out.gguf", settings)
    assert (result.answers.check, result.answers.exact, result.general) == ("number", 0.5, None)


def test_exact_match_does_not_apply_to_prose_or_to_a_text(chat_model, tmp_path):
    rows = [{"prompt": "Go on.", "completion": line[:80]} for line in LIGHTHOUSE.read_text().split(". ")[:8]]
    settings = nbllm.FinetuneSettings(steps=1, val_split=0.5, general_check=False)
    prose, text = (nbllm.finetune(chat_model, x, tmp_path / "out.gguf", settings) for x in (rows, LIGHTHOUSE))
    assert (prose.answers.applies, text.answers) == (False, None)
    assert any("exact match does not apply" in line for line in prose.findings[1:])


def test_held_out_rows_are_found_again_past_those_that_were_left_out(run, tmp_path):
    rows = [x for row in ROWS * 3 for x in (row, {"prompt": "empty", "completion": ""})]
    settings = nbllm.FinetuneSettings(steps=1, val_split=0.5, train_on_prompts=True, general_check=False)
    answers = nbllm.finetune(run.output, rows, tmp_path / "out.gguf", settings).answers
    assert (answers.exact_before, answers.count) == (1, 2)  # the copies of a row count once


def test_a_comparison_its_gate_and_its_files(run, chat_model, tmp_path):
    data, answers = json_lines(tmp_path / "test.jsonl", TEST * 3), tmp_path / "answers.jsonl"
    line = f"evaluate -m {chat_model} -f {data} --compare {run.output} --answers {answers} --min-score 0.8"
    done = CliRunner().invoke(main, [*line.split(), "--report", str(tmp_path / "page.html"), "--json"])
    result = json.loads(done.stdout)
    assert (done.exit_code, result["score"], result["count"]) == (3, 0, 12)
    assert [result["comparisons"][0][key] for key in ("score", "difference", "verdict")] == [
        0.75,
        0.75,
        "better",
    ]
    assert "below --min-score 0.8" in result["failed_gates"][0]
    assert [each[0]["reply"] for each in logged(answers, "compared")][:2] == ["red", "green"]
    assert "blue: 3 of 3 wrong" in (tmp_path / "page.html").read_text("utf-8")


def test_rows_without_a_reply_need_a_check_that_compares_nothing(run):
    with pytest.raises(NbllmError, match="record 1 has no reply for --check exact"):
        nbllm.evaluate(run.output, [{"prompt": "c"}])
    assert (
        nbllm.evaluate(
            run.output, [{"prompt": "c"}, {"prompt": "a"}], nbllm.EvaluateSettings(check="json")
        ).score
        == 0.5
    )


def test_a_thought_block_is_no_part_of_the_answer(chat_model, tmp_path):
    rows = [{"messages": [*chat("a"), {"role": "assistant", "content": "red", "reasoning": "hm"}]}]
    settings = nbllm.FinetuneSettings(
        **TRAINING, steps=150, val_split=0, chat_template=TEMPLATES["r1"], general_check=False
    )
    tuned = nbllm.finetune(chat_model, rows, tmp_path / "out.gguf", settings).output
    assert (
        nbllm.generate(tuned, chat("a"), nbllm.GenerateSettings(temperature=0)).text == "hm\n</think>\n\nred"
    )
    assert nbllm.evaluate(tuned, ROWS[:1]).score == 1


def test_a_file_of_prompts_becomes_records_that_train(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\n\nb\n")
    settings = nbllm.GenerateSettings(temperature=0)
    for prompts in (tmp_path / "prompts.txt", [{"question": "a"}, {"messages": chat("b", "old")}]):
        assert nbllm.generate_replies(run.output, prompts, tmp_path / "out.jsonl", settings).count == 2
        assert logged(tmp_path / "out.jsonl", "messages") == [chat("a", "red"), chat("b", "green")]


def test_the_command_answers_a_table_of_prompts(run, tmp_path):
    (tmp_path / "in.csv").write_text("id,query\n1,a\n")
    line = f"generate -m {run.output} --prompts {tmp_path / 'in.csv'} --field prompt=query --temp 0"
    assert CliRunner().invoke(main, [*line.split(), "-o", str(tmp_path / "out.jsonl")]).exit_code == 0
    assert logged(tmp_path / "out.jsonl", "messages") == [chat("a", "red")]


def test_lists_of_prompts_and_a_compared_model(run, chat_model):
    settings = nbllm.GenerateSettings(temperature=0, chat=True, max_tokens=30, compare=run.output)
    results = nbllm.generate(chat_model, ["a", chat("b")], settings)
    assert [(x.comparisons[0].text, x.comparisons[0].ending) for x in results] == [
        ("red", "end"),
        ("green", "end"),
    ]
    assert results[0].tokens == nbllm.generate(chat_model, "a", settings).tokens


def test_a_chat_in_the_terminal(run):
    done = CliRunner().invoke(main, ["generate", "-m", run.output, "-cnv", "--temp", "0"], input="a\nb\n")
    first = nbllm.generate(run.output, chat("a", "red", "b"), nbllm.GenerateSettings(temperature=0))
    assert (done.exit_code, done.stdout) == (0, f"red\n{first.text}\n")


def test_the_reports_command_gives_the_same_settings(monkeypatch):
    settings = nbllm.FinetuneSettings(
        learning_rate=0.25,
        fields={"prompt": "a b"},
        mix=(("m.txt", 0.25),),
        shuffle=False,
        recompute=False,
        devices=(),
        val_file=["v.csv"],
        chat_template_kwargs={"a": True},
        system_prompt="It's",
        max_memory=2**30,
    )
    given = []
    monkeypatch.setattr(nbllm, "finetune", lambda *arguments, **_: given.append(arguments), raising=False)
    CliRunner().invoke(
        main, shlex.split(command_line("finetune", "m.gguf", ["a b.txt"], settings, "o.gguf"))[1:]
    )
    assert given == [("m.gguf", ["a b.txt"], "o.gguf", settings)]
