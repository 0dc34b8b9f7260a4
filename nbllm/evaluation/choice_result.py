"""What `choice_accuracy` reports. As in llama-perplexity, the choice with the lowest mean loss wins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.datasets.read.tasks import Task
from nbllm.dtypes import Array
from nbllm.evaluation.intervals import Interval, Verdict, paired_difference, wilson_interval
from nbllm.inference.scoring import Scored


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    model: str
    accuracy: float
    #: Wilson's, at 95%.
    interval: Interval
    #: For each task, the index of the choice that the model made.
    chosen: list[int]


@dataclass(frozen=True, kw_only=True)
class ComparedAccuracy(Accuracy):
    #: Its accuracy less the reference's, and the 95% interval of that difference, paired by task.
    difference: float
    difference_interval: Interval | None
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class ChoiceResult(Accuracy):
    tasks: int
    #: The accuracy of guessing.
    chance: float
    comparisons: list[ComparedAccuracy]


def _accuracy(name: str, tasks: Sequence[Task], scored: Scored, last_wins: bool) -> tuple[Accuracy, Array]:
    """Gives the accuracy, and whether each task's choice was right."""
    by_choice = scored.by_unit
    ends = np.cumsum([len(task.choices) for task in tasks])
    means = np.split(np.divide(by_choice.sums, by_choice.counts), ends[:-1])
    chosen = [int(np.flatnonzero(each == each.min())[-last_wins]) for each in means]
    hits = np.array([choice in task.right for choice, task in zip(chosen, tasks, strict=True)], int)
    interval = wilson_interval(int(hits.sum()), len(tasks))
    return Accuracy(model=name, accuracy=float(hits.mean()), interval=interval, chosen=chosen), hits


def _compared(accuracy: Accuracy, reference_hits: Array, hits: Array) -> ComparedAccuracy:
    difference, interval, verdict = paired_difference(reference_hits.tolist(), hits.tolist())
    return ComparedAccuracy(
        **vars(accuracy), difference=difference, difference_interval=interval, verdict=verdict
    )


def result_of(scores: Sequence[tuple[str, Scored]], tasks: Sequence[Task], last_wins: bool) -> ChoiceResult:
    """`scores` has each model's name and losses. The first is the reference."""
    (reference, reference_hits), *others = (_accuracy(name, tasks, x, last_wins) for name, x in scores)
    return ChoiceResult(
        **vars(reference),
        tasks=len(tasks),
        chance=float(np.mean([len(task.right) / len(task.choices) for task in tasks])),
        comparisons=[_compared(accuracy, reference_hits, hits) for accuracy, hits in others],
    )
