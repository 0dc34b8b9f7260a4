"""When things are due, by steps or by the clock, and how many steps --max-time leaves."""

import time

from nbllm.settings import FinetuneSettings
from nbllm.settings.training import Interval
from nbllm.units import parse_duration

#: A cautious guess, for the time to set aside for writing the result.
WRITTEN_BYTES_PER_S = 200e6
LONGEST_WITHOUT_EVALUATION, DEFAULT_CHECKPOINT_INTERVAL = "30m", "10m"
#: The share of --max-time that one pass over the held-out data may take.
EVALUATION_SHARE = 0.1


def evaluation_intervals(settings: FinetuneSettings, steps_per_epoch: int) -> list[Interval]:
    every = settings.eval_every
    return [steps_per_epoch, LONGEST_WITHOUT_EVALUATION] if every is None else [every]


class Timer:
    def __init__(self, interval: Interval) -> None:
        """A number counts steps, 0 means never, and a string is a duration."""
        self._steps = 0 if isinstance(interval, str) else interval
        self._seconds = parse_duration(interval) if isinstance(interval, str) else None
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def is_due(self, steps_done: int) -> bool:
        if self._seconds:
            return time.monotonic() - self._since >= self._seconds
        return self._steps > 0 and steps_done % self._steps == 0


class Pace:
    def __init__(
        self,
        settings: FinetuneSettings,
        steps_per_epoch: int,
        started: float,
        output_bytes: int,
        closing_passes: int,
    ) -> None:
        """`started` lies so far back that it counts the time before any resumption."""
        self.evaluations = list(map(Timer, evaluation_intervals(settings, steps_per_epoch)))
        every = settings.checkpoint_every
        self.checkpoints = Timer(DEFAULT_CHECKPOINT_INTERVAL if every is None else every)
        self._started, self._limit = started, settings.max_seconds
        self._saving_seconds, self.evaluation_seconds = output_bytes / WRITTEN_BYTES_PER_S, 0.0
        self._closing_passes = closing_passes
        self._first_step: tuple[float, int] | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def evaluation_allowance(self) -> float:
        return self._limit * EVALUATION_SHARE

    def begin_step(self, steps_done: int) -> None:
        self._first_step = self._first_step or (time.monotonic(), steps_done)

    def total_steps(self, planned: int, done: int) -> int:
        """It is estimated again before each step, from a pace that includes evaluations and checkpoints."""
        left = (
            self._limit - self.elapsed - self._closing_passes * self.evaluation_seconds - self._saving_seconds
        )
        if done == 0 or left == float("inf"):
            return planned
        since, steps_then = self._first_step or (self._started, 0)
        return min(planned, done + max(0, int(left * (done - steps_then) / (time.monotonic() - since))))
