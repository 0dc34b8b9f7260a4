"""Runs windows through a model's forward graph."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbllm import cluster
from nbllm.datasets.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.evaluation.intervals import UnitLosses
from nbllm.evaluation.profile import OpProfile
from nbllm.evaluation.scores import OnProgress, Phase, Progress, Score
from nbllm.models.network import Network
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch

#: The name of the forward graph in a program.
SCORE = "score"


class NotFiniteError(NbllmError):
    pass


@dataclass(frozen=True)
class Scored:
    #: Those that there was time for.
    windows: Windows
    #: For each of their targets: its loss, and whether it was the top choice.
    losses: Array
    hits: Array
    #: In the model.
    seconds: float
    #: For each target, the row that `on_batch` gave.
    figures: Array
    profile: list[OpProfile] | None = None

    @property
    def score(self) -> Score:
        return Score.of(self.losses, self.hits)

    @property
    def by_unit(self) -> UnitLosses:
        return UnitLosses.of(self.losses, self.windows.units)


def score_windows(
    network: Network,
    program: Program,
    windows: Windows,
    phase: Phase,
    on_progress: OnProgress | None = None,
    allowed_seconds: float = math.inf,
    on_batch: Callable[[Batch], Array | None] = lambda _: None,
) -> Scored:
    """The ranks divide the windows, and each gets all the results.

    `on_batch` is called while the program still holds that batch's results.
    """
    ranks, started, rows = cluster.current(), time.perf_counter(), list[Array]()
    own, score, done, seconds = windows.dealt(ranks.rank, ranks.size), Score(), 0, 0.0
    for group in itertools.chain(own.groups(network.rows), itertools.repeat(None)):
        if group:
            batch, start = Batch(own.segments(group), network.rows), time.perf_counter()
            losses, hits = network.run(program, SCORE, batch)
            score, done, seconds = (
                score + Score.of(losses, hits),
                group.stop,
                seconds + time.perf_counter() - start,
            )
            figures = on_batch(batch) if math.isfinite(score.loss_sum) else None
            rows.append(np.column_stack([losses, hits, *([] if figures is None else [figures])]))
        scores, counts, times = zip(*ranks.gather((score, done, seconds)), strict=True)
        total, seconds = sum(scores, Score()), max(times)
        if not math.isfinite(total.loss_sum):
            raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
        # The windows before the first that is missing.
        count = min(len(windows), *(each * ranks.size + rank for rank, each in enumerate(counts)))
        if on_progress:
            speed = int(windows.lengths[:count].sum() + count) / seconds
            left = (time.perf_counter() - started) / count * (len(windows) - count)
            on_progress(Progress.of(phase, total, count, len(windows), speed, left))
        if count == len(windows) or seconds > allowed_seconds:
            break
    table = _in_order(ranks.gather(rows), windows := windows.first(count))
    return Scored(windows, table[:, 0], table[:, 1] > 0, seconds, table[:, 2:])


def _in_order(rows_by_rank: list[list[Array]], windows: Windows) -> Array:
    table = np.empty((windows.targets.sum(), rows_by_rank[0][0].shape[1]))
    for rank, rows in enumerate(rows_by_rank):
        if len(places := windows.targets_dealt(rank, len(rows_by_rank))):
            table[places] = np.concatenate(rows)[: len(places)]
    return table
