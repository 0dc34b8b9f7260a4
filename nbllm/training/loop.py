"""The training loop, and the run around it from its plan to its result."""

import logging
import math
import time
from dataclasses import dataclass

from nbllm import cluster
from nbllm.errors import Cancel, NbllmError, NotFiniteError, RewardError
from nbllm.inference.scoring import Score
from nbllm.planning.budget import Plan, start
from nbllm.progress import OnProgress
from nbllm.runtime.program import Program
from nbllm.training.checkpointer import Checkpointer, affordable_interval
from nbllm.training.history import History
from nbllm.training.method import Method
from nbllm.training.optimizers.base import OptimizerStoppedError
from nbllm.training.outputs import Outputs, result_bytes, write_result
from nbllm.training.pace import WRITTEN_BYTES_PER_S, Pace, general_check_seconds
from nbllm.training.provenance import round_of
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.training.validation import DivergedError, Validator

log = logging.getLogger(__name__)

_ENDINGS = {
    "early_stopped": "The held-out loss has stopped falling, so the run ends early.",
    "converged": "L-BFGS has converged.",
    "search_failed": "The line search found no lower loss, so the run ends with the last accepted weights.",
}


@dataclass(frozen=True)
class Loop:
    step: Step
    program: Program
    method: Method
    history: History
    pace: Pace
    validator: Validator
    checkpointer: Checkpointer
    on_progress: OnProgress

    def run(self) -> str:
        """Gives the run's status. The weights are then sound, and a cancelled run has its checkpoint."""
        try:
            self.history.stopwatch.switch_to("train")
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
            windows = self.method.data.windows_per_step
            seen = math.ceil(windows * score.tokens / self.method.data.training.targets.sum())
            self.on_progress(score.progress("search", seen, windows))

        self.pace.begin_step(done)
        started = time.perf_counter()
        try:
            outcome = self.step.take(self.program, done, total, on_batch)
        except NotFiniteError:  # while it wrote replies
            raise DivergedError("loss") from None
        if not math.isfinite(outcome.loss + outcome.gradient_norm):
            raise DivergedError("gradient" if math.isfinite(outcome.loss) else "loss")
        self.history.add_step(
            done // self.method.data.steps_per_epoch + 1, outcome, time.perf_counter() - started
        )
        try:
            self.on_progress(self.history.progress(total, self.method.progress_figures))
        finally:
            self.history.write_log()


def train(
    training: Training,
    outputs: Outputs,
    plan: Plan[Step],
    history: History,
    started: float,
    on_progress: OnProgress | None,
) -> str:
    """Writes the result too, and gives the status. On return, only its packed weights still take memory."""
    ranks = cluster.current()
    settings = training.settings
    method = training.method
    data = training.data
    step = plan.work
    store = outputs.checkpoints
    on_progress = ranks.cancellable(on_progress)
    size = result_bytes(training.weights, outputs)
    interval = ranks.on_first(lambda: affordable_interval(step, outputs, size, settings))
    closing_seconds = size / WRITTEN_BYTES_PER_S + training.checks_forgetting * general_check_seconds(
        settings, 0
    )
    pace = Pace(
        data.steps, settings.max_seconds, started, training.closing_passes, closing_seconds, training.saved
    )
    try:
        method.before_loading(plan, store, history, pace, on_progress)
        if data.replay:
            data.replay.write(training.base, pace.planned)
        program = start(plan, timings=history.timings)
        method.before_steps(step.runner(program), history.steps, pace, on_progress)
    except Cancel:
        return "cancelled"
    checkpointer = Checkpointer(training, store, plan, program, history, pace, interval)
    validator = Validator(training, step, program, history, pace, checkpointer.save_if_best, on_progress)
    loop = Loop(step, program, method, history, pace, validator, checkpointer, on_progress)

    def write(kept_step: int | None, is_final: bool = False) -> None:
        """Writes the weights that were kept at a step, or else those in the program."""
        read = program.read if kept_step is None else store.best_weights(kept_step)
        write_result(training.weights, outputs, read, round_of(training, history), is_final)

    with checkpointer.reassuring():
        try:
            status = loop.run()
        except DivergedError as error:
            best = (checkpointer.best_step or None) if settings.keep_best else None
            if best:  # they were good when they were kept
                ranks.on_first(lambda: write(best, is_final=True))
            raise error.explained(history.steps, best, outputs.staged(outputs.result)) from None
        if status == "cancelled":
            return status
        if status == "search_failed" and not history.steps:
            raise NbllmError("The first line search found no lower loss, so nothing was trained or written.")
        kept_step = None if history.written_step == history.steps else history.written_step
        with checkpointer.finishing(outputs.is_quantized_next):
            ranks.on_first(lambda: write(kept_step))
    if status in _ENDINGS:
        log.info("%s", _ENDINGS[status])
    elif history.steps < data.steps:
        log.info("--max-time left room for %d of the %d steps.", history.steps, data.steps)
    return status
