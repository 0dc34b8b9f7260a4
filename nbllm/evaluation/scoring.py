"""Runs windows through a model's forward graph."""

import math
import time
from collections.abc import Sequence
from typing import Literal

import numpy as np

from nbllm.errors import NbllmError
from nbllm.evaluation.scores import OnProgress, Progress, Score
from nbllm.graph.tensor import Tensor
from nbllm.models.network import Network
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch, Window, in_groups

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
    windows: Sequence[Window],
    phase: Literal["held-out", "score"],
    on_progress: OnProgress | None,
) -> tuple[list[Score], float]:
    """Each window's score, and the seconds spent in the model."""
    scores: list[Score] = []
    total, tokens_read, seconds = Score(), 0, 0.0
    for group in in_groups(windows, network.rows // max(window.length for window in windows)):
        start = time.perf_counter()
        losses, hits = network.run(program, SCORE, Batch(group, network.rows))
        seconds += time.perf_counter() - start
        if not math.isfinite(losses.sum()):
            raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
        ends = np.cumsum([window.scored for window in group])[:-1]
        scores += map(Score.of, np.split(losses, ends), np.split(hits, ends))
        total += Score.of(losses, hits)
        tokens_read += sum(len(window.tokens) for window in group)
        if on_progress:
            on_progress(
                Progress(
                    phase=phase,
                    done=len(scores),
                    total=len(windows),
                    loss=total.loss,
                    stderr=total.stderr,
                    accuracy=total.accuracy,
                    tokens_per_s=tokens_read / seconds,
                    seconds_left=seconds / len(scores) * (len(windows) - len(scores)),
                )
            )
    return scores, seconds
