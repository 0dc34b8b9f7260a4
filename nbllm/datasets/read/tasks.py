"""Reads choice tasks: llama.cpp's three formats, and JSON Lines."""

import csv
import itertools
import reprlib
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nbllm.datasets.notices import RecordError
from nbllm.datasets.read.json_records import json_lines, json_values
from nbllm.datasets.read.layouts import looks_like_json_lines
from nbllm.datasets.read.records import Schema
from nbllm.datasets.read.tables import LINES_SEARCHED, split_line
from nbllm.datasets.read.values import plain_name
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings
from nbllm.text.reading import BinaryFileError, TextFile

MOST_CHOICES = 100
_FIELDS = {
    "question": ("question", "prompt", "query", "ctx", "context"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answerkey", "label", "gold"),
}


@dataclass(frozen=True)
class Task:
    """A question with choices. Each candidate text is `before`, a choice and `after`."""

    origin: str
    before: str
    choices: list[str]
    #: The indices of the choices that are right.
    right: list[int]
    after: str = ""


#: A task, or the place and the cause of a bad one.
Read = Task | tuple[str, RecordError]


def _question(origin: str, question: str, choices: list[str], right: list[int]) -> Task:
    if not question.strip():
        raise RecordError("its question is empty")
    if not 2 <= len(choices) <= MOST_CHOICES:
        raise RecordError(f"it needs 2 to {MOST_CHOICES} choices, and has {len(choices)}")
    if not all(map(str.strip, choices)):
        raise RecordError("one of its choices is empty")
    if not right:
        raise RecordError("none of its choices is marked as right")
    return Task(origin, f"{question} ", choices, right)


def _hellaswag(origin: str, lines: list[str]) -> Task:
    if len(lines) < 6:
        raise RecordError(f"a task has six lines, and this last one has {len(lines)}")
    if lines[1].strip() not in ("0", "1", "2", "3"):
        raise RecordError(f"a task's second line is its answer, from 0 to 3, not {reprlib.repr(lines[1])}")
    return _question(origin, lines[0], lines[2:], [int(lines[1])])


def _hellaswag_rows(file: TextFile) -> Iterator[tuple[str, list[str]]]:
    lines = [
        (number, line.rstrip("\n")) for number, line in enumerate(file.lines(), 1) if line.strip(" \t\n\x1a")
    ]
    for start in range(0, len(lines), 6):
        yield f"line {lines[start][0]}", [line for _, line in lines[start : start + 6]]


def _winogrande(origin: str, cells: list[str]) -> Task:
    if len(cells) < 5 or "".join(cells[5:]).strip():
        raise RecordError(f"it has {len(cells)} cells, not an index, a sentence, two choices and the answer")
    _, sentence, *choices, answer = map(str.strip, cells[:5])
    before, blank, after = sentence.partition("_")
    if not blank:
        raise RecordError("its sentence has no _ to fill in")
    if answer.removesuffix(".0") not in ("1", "2"):  # pandas may write whole numbers so
        raise RecordError(f"its answer is {reprlib.repr(answer)}, not 1 or 2")
    if not all(choices):
        raise RecordError("one of its choices is empty")
    return Task(origin, before, choices, [int(answer[0]) - 1], after)


def _winogrande_separator(file: TextFile) -> str:
    for line in itertools.islice(file.lines(), LINES_SEARCHED):
        with suppress(csv.Error):
            separator, cells = split_line(line)
            if len(cells) >= 5:
                return separator
    return ","


def _winogrande_rows(file: TextFile) -> Iterator[tuple[str, list[str] | RecordError]]:
    separator = _winogrande_separator(file)
    has_begun = False
    for number, line in enumerate(file.lines(), 1):
        if not line.strip(" ,;\t\n\x1a"):
            continue
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            yield f"line {number}", RecordError(f"it is not a row of CSV ({error})")
            continue
        is_header = not has_begun and "_" not in "".join(cells[1:2]) and not cells[0].strip().isdecimal()
        if not is_header:
            has_begun = True
            yield f"line {number}", cells


def _right_choice(answer: Any, choices: list[str], labels: list[str]) -> int:
    """Finds the choice that an answer names: by an index from 0, a label, its text or a letter from A."""
    if isinstance(answer, str):
        letters = [chr(ord("A") + at) for at in range(len(choices))]
        for names in (labels, choices, letters, list(map(str, range(len(choices))))):
            if answer in names:
                return names.index(answer)
    elif type(answer) in (int, float) and answer in range(len(choices)):
        return int(answer)
    raise RecordError(f"its answer {reprlib.repr(answer)} is not an index from 0, a letter or a choice")


def _from_json(origin: str, record: Any) -> Task:
    given = {plain_name(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    found = {field: [given[name] for name in names if name in given] for field, names in _FIELDS.items()}
    if missing := [field for field, values in found.items() if not values]:
        raise RecordError(f"it has no {missing[0]}; a task is an object with question, choices and answer")
    question = found["question"][0]
    choices = found["choices"][0]
    answer = found["answer"][0]
    labels = None
    if isinstance(choices, dict):  # as in ARC
        labels = choices.get("label")
        choices = choices.get("text")
    if not isinstance(choices, list) or not all(isinstance(each, str) for each in [question, *choices]):
        raise RecordError("its question must be text, and its choices a list of texts")
    labels = labels if isinstance(labels, list) and len(labels) == len(choices) else []
    right = _right_choice(answer, choices, labels)
    # One space joins them, and many sets have put it on one side or the other.
    return _question(origin, question.strip(" "), [choice.strip(" ") for choice in choices], [right])


def _binary_rows(file: TextFile) -> Iterator[tuple[str, tuple[str, list[str], list[int]]]]:
    """Reads llama.cpp's binary format, which begins with a count and each task's offset.

    A task is a string, a count, that many strings and as many labels.
    """
    content = file.content()
    at = 0
    place = "its table of tasks"

    def take(size: int) -> bytes:
        nonlocal at
        at += size
        if at > len(content):
            raise NbllmError(
                f"{file.name} ends inside {place}: it is truncated, or not in llama.cpp's format."
            )
        return content[at - size : at]

    def numbers(count: int) -> tuple[int, ...]:
        raw = take(4 * count)
        return struct.unpack(f"<{count}I", raw)

    def string() -> str:
        return take(*numbers(1)).decode(errors="surrogateescape")

    for number, offset in enumerate(numbers(*numbers(1)), 1):
        at = offset
        place = f"task {number}"
        question = string()
        (count,) = numbers(1)
        if count > MOST_CHOICES:
            raise NbllmError(f"{file.name}, {place}: it claims {count:,} choices, so the file is damaged.")
        choices = [string() for _ in range(count)]
        right = [index for index, label in enumerate(numbers(count)) if label == 1]
        yield place, (question, choices, right)


def _format(file: TextFile, kind: str) -> tuple[Iterator[tuple[str, Any]], Any]:
    """Returns the file's rows, and the function that makes a task of each."""
    if kind == "hellaswag":
        return _hellaswag_rows(file), _hellaswag
    if kind == "winogrande":
        return _winogrande_rows(file), _winogrande
    try:
        file.require_text()
    except BinaryFileError:
        return _binary_rows(file), lambda origin, row: _question(origin, *row)
    is_array = next(file.chunks()).lstrip().startswith("[") and not looks_like_json_lines(file)
    rows = json_values(file, Schema(TextSettings())) if is_array else json_lines(file)
    return rows, _from_json


def read_tasks(file: TextFile, kind: str) -> Iterator[Read]:
    rows, make = _format(replace(file, verbatim=False), kind)
    for place, row in rows:
        origin = f"{file.name}, {place}"
        try:
            if isinstance(row, RecordError):
                raise row
            task: Task = make(origin, row)
            "".join([task.before, *task.choices, task.after]).encode()  # fails on a lone surrogate
            yield task
        except UnicodeError:
            yield origin, RecordError("it is not valid UTF-8")
        except RecordError as error:
            yield origin, error
