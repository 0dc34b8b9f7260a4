"""Runs windows through a model's forward graph."""

import math
import time
from collections.abc import Sequence

import numpy as np

from nbllm.datasets.windows import Windows
from nbllm.errors import NbllmError
from nbllm.evaluation.scores import OnProgress, Phase, Progress, Score
from nbllm.graph.tensor import Tensor
from nbllm.models.network import Network
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch, in_groups

#: The name of the forward graph in a program.
SCORE = "score"


class Scoring:
    """The workload of a job that only scores."""

    def __init__(self, network: Network) -> None:
        self.network, self.graphs, self.on_host = network, {SCORE: network.graph}, list[Tensor]()


class NotFiniteError(NbllmError):
    pass


def score_windows(
    network: Network,
    program: Program,
    windows: Windows,
    chosen: Sequence[int],
    phase: Phase,
    on_progress: OnProgress | None = None,
    allowed_seconds: float = math.inf,
) -> tuple[list[Score], float]:
    """The score of each chosen window that there was time for, and the seconds spent in the model."""
    scores: list[Score] = []
    total, tokens_read, seconds = Score(), 0, 0.0
    for group in in_groups(chosen, network.rows // windows.longest):
        start = time.perf_counter()
        losses, hits = network.run(program, SCORE, Batch(windows.segments(group), network.rows))
        seconds += time.perf_counter() - start
        if not math.isfinite(losses.sum()):
            raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
        ends = np.cumsum(windows.targets[group])[:-1]
        scores += map(Score.of, np.split(losses, ends), np.split(hits, ends))
        total += Score.of(losses, hits)
        tokens_read += int((windows.lengths[group] + 1).sum())
        if on_progress:
            left = seconds / len(scores) * (len(chosen) - len(scores))
            on_progress(Progress.of(phase, total, len(scores), len(chosen), tokens_read / seconds, left))
        if seconds > allowed_seconds:
            break
    return scores, seconds
