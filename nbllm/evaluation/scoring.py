"""Runs windows through a model's forward graph."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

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
    on_batch: Callable[[Batch], object] = lambda _: None,
) -> Scored:
    """`on_batch` is called while the program still holds that batch's results."""
    results, total, seconds, started = [], Score(), 0.0, time.perf_counter()
    for group in windows.groups(network.rows):
        batch, start = Batch(windows.segments(group), network.rows), time.perf_counter()
        results.append(network.run(program, SCORE, batch))
        seconds += time.perf_counter() - start
        if not math.isfinite(results[-1][0].sum()):
            raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
        on_batch(batch)
        total += Score.of(*results[-1])
        if on_progress:
            speed = int(windows.lengths[: group.stop].sum() + group.stop) / seconds
            left = (time.perf_counter() - started) / group.stop * (len(windows) - group.stop)
            on_progress(Progress.of(phase, total, group.stop, len(windows), speed, left))
        if seconds > allowed_seconds:
            break
    losses, hits = map(np.concatenate, zip(*results, strict=True))
    return Scored(windows.first(group.stop), losses, hits, seconds)
