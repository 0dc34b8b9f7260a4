"""Scores the held-out and watched data as a run goes."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from nbllm.datasets.pack.windows import Windows
from nbllm.errors import NbllmError, NotFiniteError
from nbllm.evaluation.measures import Measure, describe_text_measure
from nbllm.inference.scoring import score_windows
from nbllm.progress import OnProgress, Phase
from nbllm.runtime.program import Program
from nbllm.training.history import History
from nbllm.training.pace import Pace, Timer, evaluation_intervals
from nbllm.training.setup import Training
from nbllm.training.step import Step

log = logging.getLogger(__name__)


class DivergedError(Exception):
    """The argument names what is not finite."""

    def explained(self, steps: int, written_step: int | None, result: Path) -> NbllmError:
        if steps == 0:
            return NbllmError(
                f"The {self} is not finite before any training: the model's weights are damaged."
            )
        written = "no result was written"
        if written_step is not None:
            written = f"{result} has the best weights, those of step {written_step}"
        return NbllmError(
            f"The {self} is not finite after step {steps}, so the run stopped and {written}. "
            "Try a lower learning rate (-lr), or --grad-clip 1."
        )


class Validator:
    def __init__(
        self,
        training: Training,
        step: Step,
        program: Program,
        history: History,
        pace: Pace,
        on_held_out_score: Callable[[], None],
        on_progress: OnProgress,
    ) -> None:
        self._data = training.data
        self._patience = training.settings.patience
        self._method = training.method
        self._step = step
        self._program = program
        self._history = history
        self._pace = pace
        self._on_held_out_score = on_held_out_score
        self._on_progress = on_progress
        self._timers = list(map(Timer, evaluation_intervals(training.settings, training.data)))

    def is_due(self) -> bool:
        return any(timer.is_due(self._history.steps) for timer in self._timers)

    def has_lost_patience(self) -> bool:
        return self._patience is not None and self._history.held_out.scores_since_best >= self._patience

    def validate(self) -> None:
        """Scores whatever has no score at this step yet."""
        history = self._history
        due = [phase for phase in self._data.scored if history.steps not in history.tracks[phase].losses]
        if due:
            with history.stopwatch.during("check"):
                self._pace.evaluation_seconds = sum(map(self._validate, due))
            for timer in self._timers:
                timer.restart()

    def _measure(self, phase: Phase, windows: Windows, allowed_seconds: float) -> tuple[Measure, str]:
        step = self._step
        if phase == "held-out":
            done = self._history.steps
            measure = self._method.measure_in_training(
                step, self._program, windows, done, allowed_seconds, self._on_progress
            )
            return measure, self._method.describe(measure)
        scored = score_windows(
            step.cross_entropy, self._program, windows, phase, self._on_progress, allowed_seconds
        )
        measure = Measure.of_text(scored)
        return measure, describe_text_measure(measure)

    def _validate(self, phase: Phase) -> float:
        """Gives the seconds that the pass took."""
        track = self._history.tracks[phase]
        windows = self._data.scored[phase].first(track.windows)
        allowed_seconds = (
            math.inf if track.windows else self._pace.evaluation_allowance / len(self._data.scored)
        )
        started = time.perf_counter()
        try:
            measure, figures = self._measure(phase, windows, allowed_seconds)
        except NotFiniteError:
            raise DivergedError(f"{phase} loss") from None
        seconds = time.perf_counter() - started
        if measure.windows < len(windows):
            noun = self._data.window_noun if phase == "held-out" else "windows"
            log.info(
                "--max-time leaves room to score %d of the %d %s %s.",
                measure.windows,
                len(windows),
                phase,
                noun,
            )
        self._history.add_measure(track, measure)
        self._history.write_log()
        log.info("%s, %s: %s", phase.capitalize().replace("-", " "), self._when(), figures)
        if phase == "held-out":
            self._on_held_out_score()
        return seconds

    def _when(self) -> str:
        epochs, rest = divmod(self._history.steps, self._data.steps_per_epoch)
        return f"step {self._history.steps}" if rest else f"epoch {epochs}" if epochs else "before training"

    def require_sound_weights(self) -> None:
        """A step's loss is that before its update, so only another pass shows what the update has done."""
        if self._history.steps and self._history.steps not in self._history.held_out.losses:
            try:
                score_windows(self._step.cross_entropy, self._program, self._data.training.first(1), "score")
            except NotFiniteError:
                raise DivergedError("loss") from None
