"""Keeps a run safe: its checkpoints, its best weights and, at the end, its result."""

import logging

from nbllm.errors import NbllmError
from nbllm.formats.output import check_space
from nbllm.runtime.program import Program
from nbllm.training.endpoints import closing_passes
from nbllm.training.history import History
from nbllm.training.job import Job
from nbllm.training.pace import Pace, Timer
from nbllm.training.result_file import result_bytes, write_result

log = logging.getLogger(__name__)


class RunKeeper:
    def __init__(self, job: Job) -> None:
        """Checks the disk before anything is allocated."""
        self._job, self._folder = job, job.checkpoints
        saved = job.resumed.description if job.resumed else {}
        self.history = History(job.log_path, saved)
        size = result_bytes(job)
        started = job.started - saved.get("seconds", 0)
        self.pace = Pace(job.settings, job.data.steps_per_epoch, started, size, closing_passes(job))
        self.pace.evaluation_seconds = saved.get("evaluation_seconds", 0)
        self._weights = job.step.weights.trained
        self._tensors = self._weights + job.step.optimizer_state
        #: The step of the checkpoint on disk, or 0.
        self.saved_step = self.history.steps
        check_space(job.output, size)
        self._check_room_for_checkpoints(size)

    def _check_room_for_checkpoints(self, output_bytes: int) -> None:
        """A new file is written beside the one that it replaces, and the best weights may be held thrice."""
        settings, folder = self._job.settings, self._folder
        state, weights = (sum(each.nbytes for each in tensors) for tensors in (self._tensors, self._weights))
        needed = 3 * weights * settings.keep_best
        if settings.checkpoint_every != 0:
            needed += state * (2 - folder.latest.exists())
        if folder.stand_in.parent.stat().st_dev == self._job.output.resolve().parent.stat().st_dev:
            needed += output_bytes
        try:
            check_space(folder.stand_in, needed, "With its checkpoints, the run")
        except NbllmError as error:
            way_out = "Give --checkpoint-dir on another disk"
            if settings.asks_for_checkpoints or settings.keep_best:
                raise NbllmError(f"{error} {way_out}, or do without.") from None
            log.warning("%s So it goes on without regular checkpoints. %s to have them.", error, way_out)
            self.pace.checkpoints = Timer(0)

    def attach(self, program: Program) -> None:
        self._program, job = program, self._job
        if job.resumed:
            for tensor in self._tensors:
                program.write(tensor, job.resumed.load(tensor.name, tensor))
            job.step.memory.update(job.resumed.description["optimizer"])
            if self.best_step:
                self._folder.best_weights(self.best_step)  # if they are gone, better to learn it now
            job.resumed = None  # a file that is still mapped would keep its disk space
            self.history.write_log()
            log.info("Resuming after step %d.", self.history.steps)
        elif self._folder.latest.exists():  # a finished run's, which a later --resume must not find
            self._folder.discard()
        self.pace.checkpoints.restart()

    @property
    def best_step(self) -> int | None:
        return self.history.held_out.best_step if self._job.settings.keep_best else None

    def is_checkpoint_due(self) -> bool:
        return self.history.steps > self.saved_step and self.pace.checkpoints.is_due(self.history.steps)

    def checkpoint(self, finished: bool = False) -> None:
        job, history = self._job, self.history
        description = {
            "identity": job.identity,
            "steps": job.data.steps,
            "steps_done": history.steps,
            "finished": finished,
            "best_step": self.best_step,
            **history.description(),
            "optimizer": job.step.memory,
            "seconds": self.pace.elapsed,
            "evaluation_seconds": self.pace.evaluation_seconds,
            "date": job.today.isoformat(),
            "windows_at_once": job.step.windows_at_once,
            "recompute": job.step.recompute,
            "threads": job.budget.machine.cpu.workers,
        }
        self._folder.save(self._tensors, self._program.read, description)
        self.saved_step = history.steps
        self.pace.checkpoints.restart()

    def keep_if_best(self) -> None:
        if self.best_step == self.history.steps > 0:
            self._folder.save_best(self.history.steps, self._weights, self._program.read)

    def finish(self) -> None:
        """Writes the result. If that fails, the work is still in a checkpoint wherever one can be written."""
        job, steps, best = self._job, self.history.steps, self.best_step
        read = self._program.read if best in (None, steps) else self._folder.best_weights(best or 0)
        try:
            write_result(job, read)
        except NbllmError as error:
            if steps > self.saved_step and job.settings.checkpoint_every != 0:
                try:
                    self.checkpoint()
                except NbllmError:
                    raise error from None
            raise
        if job.stops_at_checkpoint:
            return
        if job.settings.asks_for_checkpoints:
            self.checkpoint(finished=True)
        else:
            self._folder.discard()
