"""Scores replies that were written earlier, with any check and no model."""

import json
import reprlib
from pathlib import Path
from typing import Any

from nbllm import file_guards
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.files import DataFile, data_file
from nbllm.datasets.read.json_records import json_lines
from nbllm.datasets.read.messages import split_reasoning
from nbllm.errors import NbllmError
from nbllm.evaluation.answers import (
    ANSWERS_VERSION,
    Answered,
    EvaluateResult,
    result_of,
    with_scores,
    write_answers,
)
from nbllm.evaluation.calls import calls_in
from nbllm.evaluation.checks import Answer, Scoring, check_for, scoring_for
from nbllm.formats.output import claim_outputs, side_output
from nbllm.printing import shell_words
from nbllm.reports.answers import write_answers_report
from nbllm.settings import EvaluateSettings, PathLike
from nbllm.settings.checks import name_of

#: These are results, so a function does not get them as the row's columns.
_RESULTS = ("reply", "score", "confidence", "compared", "version")


def _text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _has_reply(row: Any) -> bool:
    return isinstance(row, dict) and row.get("reply") is not None


def _models_in(row: dict[str, Any]) -> list[str]:
    return [str(each.get("model")) for each in row.get("compared", [])]


def _rows_of(file: DataFile) -> dict[str, dict[str, Any]]:
    """Gives each row by its file and line."""
    rows: dict[str, dict[str, Any]] = {}
    for place, row in json_lines(file):
        origin = f"{file.name}, {place}"
        if isinstance(row, RecordError):
            raise NbllmError(f"{origin}: {row}.")
        compared = row.get("compared", []) if isinstance(row, dict) else None
        if not (isinstance(compared, list) and all(map(_has_reply, [row, *compared]))):
            raise NbllmError(f"{origin} needs a reply, as --answers writes it, and is {reprlib.repr(row)}.")
        if row.get("version", ANSWERS_VERSION) != ANSWERS_VERSION:
            raise NbllmError(
                f"{origin} has the version {row['version']!r:.20}, and this nbllm reads only the number "
                f"{ANSWERS_VERSION}. A newer nbllm may read it."
            )
        if _models_in(row) != _models_in(next(iter(rows.values()), row)):
            raise NbllmError(f"{origin} compares other models than the first line does.")
        rows[origin] = row
    if not rows:
        raise NbllmError(f"{file.name} is empty.")
    return rows


def _question_of(origin: str, row: dict[str, Any]) -> Question:
    expected = row.get("expected")
    return Question(
        origin=origin,
        messages=[{"role": "user", "content": _text(row.get("prompt", ""))}],
        expected=None if expected is None else _text(expected),
        has_calls=expected is not None and bool(calls_in(_text(expected))),
        record={key: value for key, value in row.items() if key not in _RESULTS},
    )


def _answer(question: Question, written: dict[str, Any], scoring: Scoring) -> Answer:
    reply = split_reasoning(_text(written["reply"]))[1]
    score = 0.0 if reply.startswith("<think>") else scoring(question, reply, None)
    origin = _text(question.record.get("origin", question.origin))
    confidence = written.get("confidence")
    is_known = isinstance(confidence, int | float) and 0 <= confidence <= 1
    return Answer(origin, question.text, question.expected, reply, score, confidence if is_known else None)


@file_guards.job()
def rescore(answers: PathLike, settings: EvaluateSettings | None = None) -> EvaluateResult:
    """Scores a file of JSON Lines whose rows have `expected` and `reply`, as `evaluate` writes them."""
    settings = settings or EvaluateSettings()
    claim_outputs([settings.answers, settings.report], [answers, settings.check_file])
    file = data_file(str(answers), Path(answers), settings)
    by_origin = _rows_of(file)
    rows = list(by_origin.values())
    questions = [_question_of(origin, row) for origin, row in by_origin.items()]
    check = check_for(settings.check, questions)
    scoring = scoring_for(check, questions)

    answered = []
    for number, model in enumerate([file.name, *_models_in(rows[0])]):
        replies = [[row, *row.get("compared", [])][number] for row in rows]
        scored = [_answer(*each, scoring) for each in zip(questions, replies, strict=True)]
        answered.append(Answered(model, scored, cut_short=0))

    applicable = with_scores(answered, check)
    result = result_of(applicable, check, settings)
    if settings.answers is not None:
        with side_output():
            write_answers(Path(settings.answers), answered, [each.record for each in questions])
    if settings.report is not None:
        words = ["nbllm", "evaluate", "--rescore", Path(answers).name, "--check", name_of(check)]
        with side_output():
            write_answers_report(Path(settings.report), result, applicable[-1], shell_words(words))
    return result
