"""What `evaluate` reports, and its file of all answers."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbllm.evaluation.checks import Answer, field_scores
from nbllm.evaluation.intervals import Interval, Verdict, mean_score, paired_difference
from nbllm.formats.output import atomic_write
from nbllm.settings import EvaluateSettings
from nbllm.settings.checks import name_of
from nbllm.summary.mistakes import FEW, spread_out

ANSWERS_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ModelScore:
    model: str
    #: The mean over the rows, and its 95% interval.
    score: float
    interval: Interval | None
    #: Where the expected replies are JSON objects, the share that has each field right.
    fields: dict[str, float]
    #: The replies that reached the limit of tokens before they ended.
    cut_short: int


@dataclass(frozen=True, kw_only=True)
class ComparedScore(ModelScore):
    #: Its score less the reference's, and the 95% interval of that difference, paired by row.
    difference: float
    difference_interval: Interval | None
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(ModelScore):
    check: str
    count: int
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
            model=self.model, score=score, interval=interval, fields=fields, cut_short=self.cut_short
        )


def _compared(each: Answered, reference: Answered) -> ComparedScore:
    difference, interval, verdict = paired_difference(reference.scores, each.scores)
    return ComparedScore(
        **vars(each.summary()), difference=difference, difference_interval=interval, verdict=verdict
    )


def result_of(answered: Sequence[Answered], settings: EvaluateSettings) -> EvaluateResult:
    """The first is the reference. The gate applies to the compared models, or else to that."""
    reference = answered[0].summary()
    comparisons = [_compared(each, answered[0]) for each in answered[1:]]
    last = answered[-1].answers
    gated: Sequence[ModelScore] = comparisons if comparisons else (reference,)
    return EvaluateResult(
        **vars(reference),
        check=name_of(settings.check),
        count=len(last),
        comparisons=comparisons,
        failed_gates=[
            f"{each.model} scores {each.score:.4f}, which is below --min-score {settings.min_score:g}."
            for each in gated
            if settings.min_score is not None and each.score < settings.min_score
        ],
        wrong=[last[at] for at in spread_out([at for at, x in enumerate(last) if x.score < 1], FEW)],
    )


def write_answers(path: Path, answered: Sequence[Answered]) -> None:
    reference, *others = answered
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        for at, answer in enumerate(reference.answers):
            compared = [
                {"model": x.model, "reply": x.answers[at].reply, "score": x.answers[at].score} for x in others
            ]
            line = vars(answer) | ({"compared": compared} if others else {}) | {"version": ANSWERS_VERSION}
            print(json.dumps(line), file=file)


def _share(score: float, interval: Interval | None, sign: str = "") -> list[str]:
    return [f"{score:{sign}.1%}", f"{interval[0]:{sign}.1%} to {interval[1]:{sign}.1%}" if interval else "-"]


def describe_score(result: EvaluateResult) -> list[str]:
    score, interval = _share(result.score, result.interval)
    bounds = f" (95% interval {interval})" if result.interval else ""
    lines = [f"Score: {score} on {result.count:,} rows, by --check {result.check}{bounds}."]
    for each in (result, *result.comparisons):
        name = f" of {each.model}" if result.comparisons else ""
        if each.fields:
            lines.append(
                f"Fields{name}: " + ", ".join(f"{key} {x:.1%}" for key, x in each.fields.items()) + "."
            )
        if each.cut_short:
            lines.append(
                f"{each.cut_short:,} of the replies{name} were cut off. Raise -n to allow more tokens."
            )
    return lines


def scores_table(result: EvaluateResult) -> list[list[str]]:
    header = ["Model", "Score", "95% interval", "Change", "95% interval", "Verdict"]
    rows = [header, [result.model, *_share(result.score, result.interval), "", "", "reference"]]
    for each in result.comparisons:
        change = _share(each.difference, each.difference_interval, "+")
        rows.append([each.model, *_share(each.score, each.interval), *change, each.verdict])
    return rows
