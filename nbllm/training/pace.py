"""When things are due, by steps or by the clock, and how many steps --max-time leaves."""

import math
import time

from nbllm import cluster
from nbllm.settings import FinetuneSettings
from nbllm.settings.stepping import Interval
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.data import TrainingData
from nbllm.units import parse_duration

#: A cautious guess, for the time to set aside for writing the result.
WRITTEN_BYTES_PER_S = 200e6
LONGEST_WITHOUT_EVALUATION = "30m"
#: The share of --max-time that one pass over the held-out data may take.
EVALUATION_SHARE = 0.1
#: A curve has up to so many scores, within this share of the run. Scoring costs so much of training.
CURVE_POINTS = 10
CURVE_SHARE = 0.1
SCORING_COST = 0.5
GENERAL_CHECK_SECONDS = 20
GENERAL_CHECK_SHARE = 0.1


def _curve_interval(data: TrainingData) -> list[int]:
    """The steps between scores that draw a curve, if that is cheap and the epochs alone would not."""
    scored = sum(int(windows.lengths.sum()) for windows in data.scored.values())
    trained = data.steps * data.windows_per_step * data.replies_per_window * data.training.lengths.mean()
    points = min(CURVE_POINTS, data.steps // 4, int(CURVE_SHARE * trained / max(1, SCORING_COST * scored)))
    interval = math.ceil(data.steps / max(1, points))
    return [interval] if points > 2 and 2 * interval <= data.steps_per_epoch else []


def evaluation_intervals(settings: FinetuneSettings, data: TrainingData) -> list[Interval]:
    if settings.eval_every is not None:
        return [settings.eval_every]
    # --patience counts scores, so more of them would stop the run sooner.
    return [
        data.steps_per_epoch,
        LONGEST_WITHOUT_EVALUATION,
        *([] if settings.patience else _curve_interval(data)),
    ]


def general_check_seconds(settings: FinetuneSettings, training_seconds: float) -> float:
    """What the check for forgetting may take. --max-time has set that much aside."""
    if settings.max_seconds < math.inf:
        return min(GENERAL_CHECK_SECONDS, GENERAL_CHECK_SHARE * settings.max_seconds)
    return max(GENERAL_CHECK_SECONDS, GENERAL_CHECK_SHARE * training_seconds)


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
            return cluster.current().agreed(time.monotonic() - self._since >= self._seconds)
        return self._steps > 0 and steps_done % self._steps == 0


class Pace:
    def __init__(
        self,
        steps: int,
        limit: float,
        started: float,
        closing_passes: int,
        closing_seconds: float,
        saved: Checkpoint | None,
    ) -> None:
        """The run ends with so many held-out passes and seconds. Time before a resumption counts too."""
        self._started = started - (saved.seconds if saved else 0)
        #: The most steps. A method lowers it if its preparation has time for only a part of the data.
        self.planned = steps
        self._limit = limit
        self._closing_passes = closing_passes
        self._closing_seconds = closing_seconds
        self.evaluation_seconds = saved.evaluation_seconds if saved else 0.0
        self._first_step: tuple[float, int] | None = None

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return self._limit - self.elapsed

    @property
    def evaluation_allowance(self) -> float:
        return self._limit * EVALUATION_SHARE

    def begin_step(self, steps_done: int) -> None:
        self._first_step = self._first_step or (time.monotonic(), steps_done)

    def total_steps(self, done: int) -> int:
        """Estimates the length again before each step, from a pace that includes scores and checkpoints."""
        if done == 0 or self._limit == math.inf:
            return self.planned
        closing = self._closing_passes * self.evaluation_seconds + self._closing_seconds
        since, steps_then = self._first_step or (self._started, 0)
        more = (self.seconds_left - closing) * (done - steps_then) / (time.monotonic() - since)
        return cluster.current().agreed(min(self.planned, done + max(0, int(more))))
