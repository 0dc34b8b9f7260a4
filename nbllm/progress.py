"""What a job tells its caller as it goes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

#: "search" is L-BFGS's line search, and "general" is the check for forgetting.
#: "inputs" is the pass in which a merge measures the layers' inputs.
type Phase = Literal[
    "prepare",
    "train",
    "search",
    "held-out",
    "watched",
    "score",
    "general",
    "answer",
    "inputs",
    "round",
    "teacher",
    "reference",
    "questions",
]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a job stands. A callback gets one after every training step and every batch that is scored."""

    phase: Phase
    #: Steps in training, bytes while a large data set is prepared, replies that are written, sentences that
    #: have their questions, or else windows.
    done: int
    total: int
    #: The mean so far in this epoch or scoring pass, with its standard error and the share of top choices.
    loss: float = 0.0
    stderr: float = 0.0
    accuracy: float = 0.0
    tokens_per_s: float = 0.0
    seconds_left: float = 0.0
    #: In training only. Epochs count from 1.
    epoch: int | None = None
    learning_rate: float | None = None
    #: Of the last step: the share of its pairs that were ranked rightly, or its replies' mean reward.
    ranked: float | None = None
    reward: float | None = None


type OnProgress = Callable[[Progress], object]


class Stopwatch:
    """Divides a run's wall time among its phases. It starts in the first."""

    PHASES = "prepare", "train", "merge", "check"

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(self.PHASES, 0.0)
        self._phase = self.PHASES[0]
        self._since = time.perf_counter()

    def switch_to(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase = phase
        self._since = now

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer = self._phase
        self.switch_to(phase)
        try:
            yield
        finally:
            self.switch_to(outer)

    def read(self) -> dict[str, float]:
        self.switch_to(self._phase)
        return dict(self._seconds)
