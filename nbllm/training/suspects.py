"""Finds the training rows whose replies look wrong.

A model ends up learning a wrong label too, but later than a right one. So a row is judged by its losses in
the steps that trained on it, from the second epoch on. That takes no pass of its own. A label is also
judged by how much its row has in common with its other rows.
"""

import math
import statistics
from collections import Counter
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
from nbllm.evaluation.breakdown import are_labels
from nbllm.evaluation.checks import check_for, score_of, scoring_for, token_limits
from nbllm.evaluation.right_answers import SHORT_REPLY_TOKENS
from nbllm.formats.output import write_json_lines
from nbllm.inference.loaded import LoadedModel
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings

SUSPECTS_VERSION = 1
#: The file lists up to this share of the rows. A report has so many, and a file may have as many in any case.
LISTED_SHARE = 0.15
REPORTED_SUSPECTS = 20
#: The training rows must be read again, which a report alone does not justify for more of them.
MOST_ROWS_FOR_A_REPORT = 20_000
#: Naive Bayes is too sure of itself. So each label gets so many average rows more, its log-odds count by this
#: share, and a longer prompt counts only as much as one of so many tokens.
PRIOR_ROWS = 20
WORDS_WEIGHT = 0.5
MOST_COUNTED_TOKENS = 16


@dataclass(frozen=True)
class Suspect:
    origin: str
    prompt: str
    expected: str | None
    suggested: str
    #: How likely it seems that the expected reply is wrong.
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
    def log_odds(self) -> float:
        """The log-odds that the model gave against the reply."""
        loss = max(1e-9, statistics.fmean(self.losses or [0]))
        return loss + math.log(-math.expm1(-loss))


def odds_against_labels(questions: Sequence[Question]) -> list[float]:
    """Gives the log-odds against each row's label by naive Bayes, from the tokens of all other prompts."""
    labels = [each.expected for each in questions]
    if not are_labels(labels):
        return [0.0] * len(labels)
    rows = [(each.expected, set(each.prompt)) for each in questions]
    label_counts = Counter(labels)
    token_counts = Counter(token for _, tokens in rows for token in tokens)
    pair_counts = Counter((label, token) for label, tokens in rows for token in tokens)
    odds = []
    for label, tokens in rows:
        telling = [token for token in tokens if 1 < token_counts[token] < len(rows)]
        likeness = 0.0
        for token in telling:
            usual_share = (token_counts[token] - 1) / (len(rows) - 1)
            found = pair_counts[label, token] - 1 + PRIOR_ROWS * usual_share
            likeness += math.log(found / (label_counts[label] - 1 + PRIOR_ROWS) / usual_share)
        odds.append(-WORDS_WEIGHT * likeness / max(1, len(telling) / MOST_COUNTED_TOKENS))
    return odds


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
        by_words = dict(
            zip(self._questions, odds_against_labels(list(self._questions.values())), strict=True)
        )
        odds = {row: x.log_odds + by_words[row] for row, x in self._by_row.items() if x.other_start}
        doubts = [self._by_row[row] for row in sorted(odds, key=lambda row: (-odds[row], row))]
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
                confidence = (1 + math.tanh(odds[doubt.row] / 2)) / 2
                suspects.append(Suspect(question.origin, question.text, question.expected, reply, confidence))
        return suspects


def write_suspects(path: Path, suspects: Sequence[Suspect]) -> None:
    write_json_lines(path, (vars(each) | {"version": SUSPECTS_VERSION} for each in suspects))
