"""Choice tasks, scored as llama-perplexity scores them: the choice with the lowest mean loss wins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbllm import cluster
from nbllm.datasets.tasks import Task
from nbllm.dtypes import Array
from nbllm.evaluation.candidates import open_candidates, require_same_work
from nbllm.evaluation.intervals import Interval, Verdict, mean_with_interval, wilson_interval
from nbllm.evaluation.preparation import note_long_context, note_widened_types, sample_limit
from nbllm.evaluation.scorer import Scorer
from nbllm.evaluation.scores import OnProgress
from nbllm.evaluation.scoring import Scored
from nbllm.evaluation.task_set import TaskSet
from nbllm.settings import ChoiceSettings, DataSource, PathLike
from nbllm.text.tokenizer import Tokenizer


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
    """Also whether each task's choice was right."""
    by_choice, ends = scored.by_unit, np.cumsum([len(task.choices) for task in tasks])
    means = np.split(np.divide(by_choice.sums, by_choice.counts), ends[:-1])
    chosen = [int(np.flatnonzero(each == each.min())[-last_wins]) for each in means]
    hits = np.array([choice in task.right for choice, task in zip(chosen, tasks, strict=True)], int)
    interval = wilson_interval(int(hits.sum()), len(tasks))
    return Accuracy(model=name, accuracy=float(hits.mean()), interval=interval, chosen=chosen), hits


def _compared(accuracy: Accuracy, gains: Array) -> ComparedAccuracy:
    difference, interval = mean_with_interval(gains, np.ones(len(gains)))
    low, high = interval or (0, 0)
    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "unclear"
    return ComparedAccuracy(
        **vars(accuracy), difference=difference, difference_interval=interval, verdict=verdict
    )


def choice_accuracy(
    model: PathLike,
    tasks: DataSource,
    settings: ChoiceSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> ChoiceResult:
    """How often the model finds the right ending or answer the likeliest."""
    with cluster.together("choices", settings := settings or ChoiceSettings()):
        return _choice_accuracy(model, tasks, settings, on_progress)


def _choice_accuracy(
    model: PathLike, tasks: DataSource, settings: ChoiceSettings, on_progress: OnProgress | None
) -> ChoiceResult:
    read, candidates = TaskSet(tasks, settings), open_candidates(model, settings)
    file = candidates[0].file
    windows = read.windows(Tokenizer(file), sample_limit(file, settings))
    note_long_context(file, context := int(windows.table["inputs"].max()))
    require_same_work(candidates, windows)
    results = []
    for scorer in [Scorer(each, windows, context, settings) for each in candidates]:
        note_widened_types(scorer.candidate.file)
        scored = scorer.run(on_progress)
        results.append(_accuracy(scorer.candidate.name, read.usable, scored, settings.kind == "winogrande"))
    (reference, reference_hits), *others = results
    return ChoiceResult(
        **vars(reference),
        tasks=len(read.usable),
        chance=float(np.mean([len(task.right) / len(task.choices) for task in read.usable])),
        comparisons=[_compared(accuracy, hits - reference_hits) for accuracy, hits in others],
    )
