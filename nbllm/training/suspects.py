"""Finds the training rows whose replies look wrong.

A model ends up learning a wrong label too, but later than a right one. So a row is judged by its losses in
the steps that trained on it, from the second epoch on. That takes no pass of its own.
"""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.checks import check_for, score_of, scoring_for, token_limits
from nbllm.evaluation.right_answers import SHORT_REPLY_TOKENS
from nbllm.formats.output import atomic_write
from nbllm.inference.loaded import LoadedModel
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings

SUSPECTS_VERSION = 1
#: The file lists up to this share of the rows. A report has so many, and a file may have as many in any case.
LISTED_SHARE = 0.15
REPORTED_SUSPECTS = 20
#: The training rows must be read again, which a report alone does not justify for more of them.
MOST_ROWS_FOR_A_REPORT = 20_000


@dataclass(frozen=True)
class Suspect:
    origin: str
    prompt: str
    expected: str | None
    suggested: str
    #: The probability that the model gave to other replies than the expected one, as it trained.
    confidence: float


class Visit(NamedTuple):
    """What one step has shown of a row's last reply."""

    #: The row in the table of the training windows.
    row: int
    loss: float
    #: The top choices, up to the first that was wrong. It is empty if none was.
    other_start: list[int]


class _Doubt(msgspec.Struct, array_like=True):
    """A row's visits so far. It has the start of the latest wrong reply."""

    row: int
    losses: list[float]
    other_start: list[int]

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses or [0])


class Doubts:
    def __init__(self, windows: Windows, questions: Mapping[int, Question], saved: object) -> None:
        """`questions` are by the start of their last sequence, and `saved` is what `state` gave."""
        self._windows = windows
        starts = enumerate(windows.table["start"].tolist())
        self._questions = {row: questions[start] for row, start in starts if start in questions}
        self._by_row: dict[int, _Doubt] = {}
        with suppress(msgspec.ValidationError):  # the later steps may still find the suspects
            self._by_row = {
                x.row: x for x in msgspec.convert(saved, list[_Doubt]) if x.row in self._questions
            }

    def state(self) -> list[object]:
        return list(msgspec.to_builtins(list(self._by_row.values())))

    def visits(self, rows: Sequence[int], targets: Array, losses: Array, top: Array) -> list[Visit]:
        """The arrays have the targets of those rows of the table, in order."""
        found = []
        for row, stop in zip(rows, np.cumsum(self._windows.table["targets"][rows]).tolist(), strict=True):
            if question := self._questions.get(row):
                reply = slice(stop - question.reply_tokens, stop)
                wrong = np.flatnonzero(top[reply] != targets[reply])
                other_start = top[reply][: wrong[0] + 1].tolist() if len(wrong) else []
                # A long reply would be a suspect for its length alone.
                loss = losses[reply].sum() / max(1, question.reply_tokens / SHORT_REPLY_TOKENS)
                found.append(Visit(row, float(loss), other_start))
        return found

    def add(self, visit: Visit) -> None:
        doubt = self._by_row.setdefault(visit.row, _Doubt(visit.row, [], []))
        doubt.losses.append(visit.loss)
        doubt.other_start = visit.other_start or doubt.other_start

    def suspects(
        self, tuned: LoadedModel, settings: FinetuneSettings, on_progress: OnProgress | None
    ) -> list[Suspect]:
        """The tuned model finishes the other reply that a step began. By itself it might repeat the row's."""
        share = 0 if settings.suspects is None else LISTED_SHARE
        doubts = sorted((x for x in self._by_row.values() if x.other_start), key=lambda x: (-x.loss, x.row))
        doubts = doubts[: max(REPORTED_SUSPECTS, math.ceil(share * len(self._questions)))]
        questions = [self._questions[each.row] for each in doubts]
        if not questions:
            return []
        check = check_for(None, questions)
        scoring = scoring_for(check, questions)
        prompts = [question.prompt + x.other_start for question, x in zip(questions, doubts, strict=True)]
        limits = token_limits(check, questions, settings.max_tokens)
        endings = tuned.write_replies(prompts, limits, on_progress=on_progress)
        suspects = []
        for question, doubt, ending in zip(questions, doubts, endings, strict=True):
            has_ended = doubt.other_start[-1] in tuned.tokenizer.end_ids
            tokens = doubt.other_start + ([] if has_ended else ending)
            reply, score = score_of(question, tokens, tuned.tokenizer, scoring)
            if score < 1:
                confidence = -math.expm1(-doubt.loss)
                suspects.append(Suspect(question.origin, question.text, question.expected, reply, confidence))
        return suspects


def write_suspects(path: Path, suspects: Sequence[Suspect]) -> None:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for each in suspects:
            print(json.dumps(vars(each) | {"version": SUSPECTS_VERSION}), file=file)
