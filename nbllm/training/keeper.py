"""Keeps a run safe: its checkpoints, its best weights and its result. Only the first rank uses the disk."""

import logging
from collections import deque
from typing import Any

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
        self._job, self._folder, self._ranks, saved = job, job.checkpoints, job.ranks, job.saved
        self.history = History(job.log_path, saved)
        size = result_bytes(job)
        started = job.started - saved.get("seconds", 0)
        self.pace = Pace(job.settings, job.data.steps_per_epoch, started, size, closing_passes(job))
        self.pace.evaluation_seconds = saved.get("evaluation_seconds", 0)
        self._weights = job.step.weights.trained
        self._tensors = self._weights + job.step.optimizer_state
        #: The step of the checkpoint on disk, or 0.
        self.saved_step = self.history.steps
        self._ranks.on_first(lambda: self._check_room(size))

    def _check_room(self, output_bytes: int) -> None:
        """A new file is written beside the one that it replaces, and the best weights may be held thrice."""
        settings, folder = self._job.settings, self._folder
        check_space(self._job.output, output_bytes)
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
        if job.saved:
            self._restore()
            log.info("Resuming after step %d.", self.history.steps)
        elif self._folder.latest.exists():  # a finished run's, which a later --resume must not find
            self._folder.discard()
        self.pace.checkpoints.restart()

    def _restore(self) -> None:
        # A file that stayed mapped would keep its disk space.
        snapshot, self._folder.resumed, step = self._folder.resumed, None, self._job.step
        for tensor in self._tensors:
            step.restore(self._program, tensor, snapshot.load(tensor.name, tensor) if snapshot else None)
        memory, slots = self._job.saved["optimizer"], self._job.settings.lbfgs_history
        if memory.keys() != step.memory.keys() or len(memory.get("pairs", ())) > slots:
            raise NbllmError(f"{self._folder.latest} is damaged: it has the state of another optimizer.")
        step.memory.update(memory)
        if self.best_step and snapshot:
            self._folder.best_weights(self.best_step)  # if they are gone, better to learn it now
        self.history.write_log()

    @property
    def best_step(self) -> int | None:
        return self.history.held_out.best_step if self._job.settings.keep_best else None

    def is_checkpoint_due(self) -> bool:
        steps = self.history.steps
        return self._ranks.agreed(steps > self.saved_step and self.pace.checkpoints.is_due(steps))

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
        self._save(description)
        self.saved_step = history.steps
        self.pace.checkpoints.restart()

    def _save(self, description: dict[str, Any]) -> None:
        """Every rank offers its part of each tensor in turn, whether or not the first can write it."""
        offers = (self._job.step.read(self._program, tensor) for tensor in self._tensors)

        def write() -> None:
            try:
                self._folder.save(self._tensors, lambda _: next(offers), description)
            except NbllmError:
                deque(offers, maxlen=0)
                raise

        if not self._ranks.is_first:
            deque(offers, maxlen=0)
        self._ranks.on_first(write)

    def keep_if_best(self) -> None:
        if self.best_step == self.history.steps > 0:
            self._ranks.on_first(
                lambda: self._folder.save_best(self.history.steps, self._weights, self._program.read)
            )

    def write_weights_of(self, step: int, is_sound: bool = True) -> None:
        """The latest step's are in the program while they are sound, and the best one's are on disk."""
        is_held = is_sound and step == self.history.steps
        self._ranks.on_first(
            lambda: write_result(
                self._job, self._program.read if is_held else self._folder.best_weights(step)
            )
        )

    def finish(self) -> None:
        """Writes the result. If that fails, the work is still in a checkpoint wherever one can be written."""
        job, steps = self._job, self.history.steps
        try:
            self.write_weights_of(steps if self.best_step is None else self.best_step)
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
