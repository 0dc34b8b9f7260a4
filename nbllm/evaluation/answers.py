"""Lets a model answer questions and scores its answers, for `evaluate` and for the end of a run."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbllm.datasets.chat.questions import Question
from nbllm.errors import NbllmError
from nbllm.evaluation.breakdown import (
    ChangedAnswer,
    Labels,
    Threshold,
    changes_between,
    labels_of,
    thresholds_of,
)
from nbllm.evaluation.checks import Answer, Scoring, are_shares, field_scores, score_of
from nbllm.evaluation.intervals import Interval, Verdict, mean_score, paired_difference
from nbllm.evaluation.mistakes import FEW, spread_out
from nbllm.formats.output import write_json_lines
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.sampling import Recorder, greedy_sampler
from nbllm.progress import OnProgress
from nbllm.settings import EvaluateSettings
from nbllm.settings.checks import Check, name_of

log = logging.getLogger(__name__)

ANSWERS_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ModelScore:
    model: str
    #: The mean over the rows, and its 95% interval.
    score: float
    interval: Interval | None
    #: Where the expected replies are JSON objects, the share that has each field right.
    fields: dict[str, float]
    #: The replies that reached the limit of tokens before they ended, or that ended inside their thought.
    cut_short: int
    #: None unless the expected replies are a closed set.
    labels: Labels | None
    thresholds: list[Threshold]


@dataclass(frozen=True, kw_only=True)
class ComparedScore(ModelScore):
    #: Its score less the reference's, and the 95% interval of that difference, paired by row.
    difference: float
    difference_interval: Interval | None
    verdict: Verdict
    #: The rows that only it gets right, and those that only the reference does.
    fixed: list[ChangedAnswer]
    broken: list[ChangedAnswer]


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(ModelScore):
    check: str
    count: int
    #: False if a function gave a score outside 0 to 1.
    is_share: bool
    comparisons: list[ComparedScore]
    failed_gates: list[str]
    #: A few of the answers that score below 1: those of the last model that is compared, if there is one.
    wrong: list[Answer]


@dataclass(frozen=True)
class Answered:
    model: str
    answers: list[Answer]
    cut_short: int

    @property
    def scores(self) -> list[float]:
        return [answer.score for answer in self.answers]

    def summary(self) -> ModelScore:
        by_field = defaultdict(list)
        for answer in self.answers:
            for key, is_right in field_scores(answer.expected, answer.reply).items():
                by_field[key].append(is_right)
        score, interval = mean_score(self.scores)
        fields = {key: statistics.fmean(rights) for key, rights in by_field.items()}
        return ModelScore(
            model=self.model,
            score=score,
            interval=interval,
            fields=fields,
            cut_short=self.cut_short,
            labels=labels_of(self.answers),
            thresholds=thresholds_of(self.answers),
        )


def ask(
    model: LoadedModel,
    questions: Sequence[Question],
    scoring: Scoring,
    limits: Sequence[int],
    on_progress: OnProgress | None,
    kept: KeptReplies | None = None,
) -> Answered:
    """Writes each answer greedily, in at most its limit of tokens."""
    prompts = [question.prompt for question in questions]
    tokenizer = model.tokenizer
    sampler = greedy_sampler(tokenizer)
    recorders = [Recorder(sampler) for _ in prompts]
    written = model.write_replies(prompts, limits, recorders, on_progress, kept=kept)
    answers = []
    cut_short = 0
    for question, tokens, recorder in zip(questions, written, recorders, strict=True):
        reply, score = score_of(question, tokens, tokenizer, scoring)
        confidence = recorder.confidence(question.thought_length(tokens, tokenizer))
        answers.append(Answer(question.origin, question.text, question.expected, reply, score, confidence))
        cut_short += tokens[-1] not in tokenizer.end_ids or question.ends_in_thought(tokens, tokenizer)
    return Answered(model.name, answers, cut_short)


def with_scores(answered: Sequence[Answered], check: Check) -> list[Answered]:
    """Keeps the rows that the check applies to for every model."""
    by_row = zip(*(each.scores for each in answered), strict=True)
    kept = [at for at, scores in enumerate(by_row) if not math.isnan(sum(scores))]
    count = len(answered[0].answers)
    if not kept:
        raise NbllmError(f"{name_of(check)} returned None for every row, so there is no score.")
    if len(kept) < count:
        log.info(
            "%s returned None for %d of %d rows, which do not count.",
            name_of(check),
            count - len(kept),
            count,
        )
    return [replace(each, answers=[each.answers[at] for at in kept]) for each in answered]


def _compared(each: Answered, reference: Answered) -> ComparedScore:
    difference, interval, verdict = paired_difference(reference.scores, each.scores)
    fixed, broken = changes_between(reference.answers, each.answers)
    return ComparedScore(
        **vars(each.summary()),
        difference=difference,
        difference_interval=interval,
        verdict=verdict,
        fixed=fixed,
        broken=broken,
    )


def result_of(answered: Sequence[Answered], check: Check, settings: EvaluateSettings) -> EvaluateResult:
    """The first is the reference. The gate applies to the compared models, or else to that."""
    reference = answered[0].summary()
    comparisons = [_compared(each, answered[0]) for each in answered[1:]]
    last = answered[-1].answers
    gated: Sequence[ModelScore] = comparisons if comparisons else (reference,)
    return EvaluateResult(
        **vars(reference),
        check=name_of(check),
        count=len(last),
        is_share=all(are_shares(each.scores) for each in answered),
        comparisons=comparisons,
        failed_gates=[
            f"{each.model} scores {each.score:.4f}, which is below --min-score {settings.min_score:g}."
            for each in gated
            if settings.min_score is not None and each.score < settings.min_score
        ],
        wrong=[last[at] for at in spread_out([at for at, x in enumerate(last) if x.score < 1], FEW)],
    )


def _stored(answer: Answer) -> dict[str, Any]:
    score = None if math.isnan(answer.score) else answer.score
    return {"reply": answer.reply, "score": score, "confidence": answer.confidence}


def write_answers(path: Path, answered: Sequence[Answered], columns: Sequence[dict[str, Any]] = ()) -> None:
    """`columns` has each row's further fields."""
    reference, *others = answered
    lines = []
    for at, answer in enumerate(reference.answers):
        line = vars(answer) | (columns[at] if columns else {}) | _stored(answer)
        if others:
            line["compared"] = [{"model": each.model} | _stored(each.answers[at]) for each in others]
        lines.append(line | {"version": ANSWERS_VERSION})
    write_json_lines(path, lines)
