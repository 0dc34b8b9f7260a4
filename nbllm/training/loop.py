"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from nbllm.errors import Cancel, NotFiniteError, RewardError
from nbllm.evaluation.scoring import Score
from nbllm.progress import OnProgress
from nbllm.runtime.program import Program
from nbllm.training.checkpoints.checkpointer import Checkpointer
from nbllm.training.data import TrainingData
from nbllm.training.history import History
from nbllm.training.optimizers.base import OptimizerStoppedError
from nbllm.training.pace import Pace
from nbllm.training.step import Step
from nbllm.training.validation import DivergedError, Validator


@dataclass(frozen=True)
class Loop:
    step: Step
    program: Program
    data: TrainingData
    history: History
    pace: Pace
    validator: Validator
    checkpointer: Checkpointer
    on_progress: OnProgress
    #: Anything that must come before the first step, and may be cancelled too.
    prepare: Callable[[], None]

    def run(self) -> str:
        """Gives the run's status. The weights are then sound, and a cancelled run has its checkpoint."""
        try:
            self.prepare()
            status = self._until_stopped()
        except Cancel:
            status = "cancelled"
        except RewardError:  # it comes before a step changes anything, so the run can go on once it is mended
            if self.history.steps > self.checkpointer.saved_step:
                self.validator.require_sound_weights()
                self.checkpointer.save_if_possible()
            raise
        self.validator.require_sound_weights()
        if status == "cancelled" and self.history.steps:
            self.checkpointer.save()
        return status

    def _until_stopped(self) -> str:
        while True:
            done = self.history.steps
            total = self.pace.total_steps(done)
            if done in (0, total) or self.validator.is_due():
                self.validator.validate()
            if done == total:
                return "iteration_limit" if self.step.optimizer.is_full_batch else "completed"
            if self.validator.has_lost_patience():
                return "early_stopped"
            if self.checkpointer.is_due():
                self.validator.require_sound_weights()
                self.checkpointer.save_if_possible()
            try:
                self._take_step(done, total)
            except OptimizerStoppedError as stop:
                self.validator.validate()
                return str(stop)

    def _take_step(self, done: int, total: int) -> None:
        def on_batch(score: Score) -> None:
            windows = self.data.windows_per_step
            seen = math.ceil(windows * score.tokens / self.data.training.targets.sum())
            self.on_progress(score.progress("search", seen, windows))

        self.pace.begin_step(done)
        started = time.perf_counter()
        try:
            outcome = self.step.take(self.program, done, total, on_batch)
        except NotFiniteError:  # while it wrote replies
            raise DivergedError("loss") from None
        if not math.isfinite(outcome.loss + outcome.gradient_norm):
            raise DivergedError("gradient" if math.isfinite(outcome.loss) else "loss")
        self.history.add_step(done // self.data.steps_per_epoch + 1, outcome, time.perf_counter() - started)
        try:
            self.on_progress(self.history.progress(total))
        finally:
            self.history.write_log()
