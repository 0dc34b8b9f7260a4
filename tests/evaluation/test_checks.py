"""The checks that look for an answer in a reply, and `evaluate --rescore`."""

import json
import re

import pytest
from click.testing import CliRunner

import nbllm
from nbllm import NbllmError
from nbllm.datasets.chat.questions import Question
from nbllm.evaluation.checks import score_of, scoring_for, token_limits
from nbllm.formats.gguf_reader import read_gguf
from nbllm.text.tokenizer import Tokenizer
from nbllm_cli.main import main
from tests.support import SHAPES, chat, json_lines, public_data

RECORDED = list(map(json.loads, (SHAPES / "checks.jsonl").read_text("utf-8").splitlines()))


def question(expected, **more):
    return Question(origin="line 7", record={}, messages=chat("Q?"), expected=expected, **more)


def is_right(check, expected, reply):
    asked = question(expected if isinstance(expected, str) else json.dumps(expected))
    return scoring_for(check, [asked])(asked, reply, []) == 1


def rescored(tmp_path, rows, check, **more):
    settings = nbllm.EvaluateSettings(check=check, **more)
    return nbllm.rescore(json_lines(tmp_path / "rows.jsonl", rows), settings)


@pytest.mark.parametrize("row", RECORDED, ids=lambda row: row["reply"])
def test_the_recorded_replies(tmp_path, row):
    assert rescored(tmp_path, [row], row["check"]).score == row["right"]


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("It is 6/8.", "0.75"),
        ("1 1/2 cups", "1.5"),
        ("1½ cups", "1.5"),
        (r"$-\dfrac{3}{4}$", "-0.75"),
        (r"2\frac12", "2.5"),
        (r"\boxed{\$1{,}200} after 3 days", "1200"),
        (r"\boxed{12\,500 \text{ m}^{2}}", "12500"),
        ("24 m2", "24"),
        ("24 cm²", "24"),
        ("9.8 m s^-2", "9.8"),
        ("2^{10}", "1024"),
        (r"1.5 \times 10^{-3}", "0.0015"),
        ("3e8", "300000000"),
        ("1.234,56 €", "1234.56"),
        ("1.234.567", "1234567"),
        ("12 500,5", "12500.5"),
        ("0,125", "0.125"),
        ("1,234.5", "1234.5"),
        ("1,23,456", "123456"),
        ("CHF 1'200", "1200"),
        ("1,2,3", "3"),
        ("On 1/2/2024", "2024"),
        ("5/0", "0"),
        ("-$5", "-5"),
        ("COVID-19", "19"),
        ("pages 10–12", "12"),
        ("答えは－５です", "-5"),
        ("٤٢", "42"),
        ("7" * 5000, "7" * 5000),
    ],
    ids=lambda text: text[:20],
)
def test_a_number_however_it_is_written(reply, number):
    assert is_right("number", number, reply)
    assert not is_right("number", "99", reply)


@pytest.mark.parametrize(
    ("expected", "reply", "right"),
    [
        ("4", "It is 4.5.", False),
        ("4", "It is -4.", False),
        ("400", "It is 1,400.", False),
        ("4", "It weighs 4kg.", True),
        ("4", "From 3-4.", True),
        ("card", "card_arrival", False),
        ("C++", "Use C++20.", True),
        ("北京", "它在北京市", True),
        ("Oslo", "它在Oslo市", True),
        ({"text": ["Oslo", "Christiania"], "answer_start": [0, 9]}, "Christiania", True),
        (["Oslo", "Christiania"], "Bergen", False),
    ],
)
def test_a_phrase_stands_by_itself(expected, reply, right):
    assert is_right("contains", expected, reply) == right


@pytest.mark.parametrize(
    ("expected", "reply", "right"),
    [
        (r"\frac{\sqrt{2}}{2}", r"So it is \boxed{1/\sqrt{2}}.", True),
        ("x^2+2x+1", "It is $(x+1)^2$.", True),
        ("(1, 2]", r"\boxed{(1, 2)}", False),
        ("She sells 9 eggs.\n#### 18", "The answer is 18.", True),
    ],
)
def test_a_formula(expected, reply, right):
    pytest.importorskip("math_verify", reason="pip install '.[math]'")
    assert is_right("math", expected, reply) == right


def test_gsm8ks_solutions(tmp_path):
    lines = public_data("gsm8k/test-200.jsonl").read_text("utf-8").splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    for change in (0, 1):
        rows = [
            {"expected": int(re.sub(r"(?s).*#### |,", "", each)) + change, "reply": each}
            for each in solutions
        ]
        result = rescored(tmp_path, rows, "number")
        assert (result.count, result.score) == (200, 1 - change)


@pytest.mark.parametrize(
    ("written", "tags", "score"),
    [
        ("<think>It is 4", {}, 0),
        ("<think>Is it 5?</think> It is 4", {}, 1),
        ("It is 4", {"thought_start": "", "thought_end": "</think>"}, 0),
        ("Is it 5?</think> It is 4", {"thought_start": "", "thought_end": "</think>"}, 1),
        ("[THINK]It is 4", {"thought_start": "[THINK]", "thought_end": "[/THINK]"}, 0),
        ("It is 4", {"thought_start": "[THINK]", "thought_end": "[/THINK]"}, 1),
    ],
)
def test_a_thought_is_no_answer(chat_model, written, tags, score):
    tokenizer = Tokenizer(read_gguf(chat_model))
    asked = question("4", **tags)
    assert (
        score_of(asked, tokenizer.encode(written).tolist(), tokenizer, scoring_for("number", []))[1] == score
    )


def test_a_long_reply_lengthens_only_its_own_row(chat_model):
    questions = [question("a", reply_tokens=count) for count in [2] * 20 + [500]]
    assert token_limits("exact", questions, None) == [12] * 20 + [1008]
    prompts = [[1, 2, number] for number in range(3, 6)]
    written = nbllm.load(chat_model).write_replies(prompts, [2, 5, 3])
    assert list(map(len, written)) == [2, 5, 3]


class TestRescoring:
    ROWS = (
        {"expected": "4", "reply": "It is 4.", "note": "kept", "compared": [{"model": "b", "reply": "4"}]},
        {"expected": 5, "reply": "<think>5", "note": "", "compared": [{"model": "b", "reply": "5"}]},
    )

    def test_it_scores_each_model_and_writes_the_rows(self, tmp_path):
        outputs = {"answers": tmp_path / "new.jsonl", "report": tmp_path / "page.html"}
        result = rescored(tmp_path, self.ROWS, "number", **outputs)
        assert (result.score, result.comparisons[0].model, result.comparisons[0].score) == (0.5, "b", 1)
        first = json.loads(outputs["answers"].read_text().splitlines()[0])
        assert (first["score"], first["note"], first["compared"][0]["score"]) == (1, "kept", 1)
        assert nbllm.rescore(outputs["answers"]).score == 0
        assert "--rescore rows.jsonl" in outputs["report"].read_text("utf-8")

    def test_it_agrees_with_evaluate(self, chat_model, tmp_path):
        rows = [{"prompt": f"Q{number}", "completion": "a"} for number in range(6)]
        settings = {"check": "regex:^[a-m]", "max_tokens": 4}
        first = nbllm.evaluate(chat_model, rows, nbllm.EvaluateSettings(**settings, answers=tmp_path / "a"))
        nbllm.rescore(tmp_path / "a", nbllm.EvaluateSettings(**settings, answers=tmp_path / "b"))
        assert first.count == 6
        assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()

    def test_the_command_needs_no_model_and_has_a_gate(self, tmp_path):
        path = json_lines(tmp_path / "rows.jsonl", [{"expected": "a", "reply": "b"}])
        done = CliRunner().invoke(main, ["evaluate", "--rescore", str(path), "--min-score", "1", "--json"])
        assert (done.exit_code, json.loads(done.stdout)["score"]) == (3, 0)

    def test_scores_beyond_1_are_no_shares_and_none_does_not_count(self, tmp_path):
        (tmp_path / "check.py").write_text(
            "def size(completions):\n    return [len(each) or None for each in completions]\n"
        )
        path = json_lines(tmp_path / "rows.jsonl", [{"reply": each} for each in ("abc", "", "abcd")])
        flags = ["--check", f"{tmp_path / 'check.py'}:size", "--answers", str(tmp_path / "new.jsonl")]
        done = CliRunner().invoke(main, ["evaluate", "--rescore", str(path), *flags])
        assert "Score: 3.5 on 2 rows" in done.stdout
        lines = (tmp_path / "new.jsonl").read_text().splitlines()
        assert [json.loads(line)["score"] for line in lines] == [3, None, 4]

    @pytest.mark.parametrize(
        ("rows", "message"),
        [
            ([], "is empty"),
            ([{"expected": "a"}], "line 1 needs a reply"),
            ([{"reply": "a"}], "line 1 has no reply for --check"),
            ([{"expected": "a", "reply": "a", "version": 2}], "newer nbllm"),
            ([ROWS[0], {"expected": "a", "reply": "a"}], "line 2 compares other models"),
        ],
    )
    def test_a_bad_row_is_named(self, tmp_path, rows, message):
        with pytest.raises(NbllmError, match=message):
            rescored(tmp_path, rows, "exact")
