"""Saves a run's state when that is due, and restores it. Only the first rank uses the disk."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nbllm import cluster
from nbllm.errors import NbllmError, WriteError
from nbllm.formats.output import check_space
from nbllm.planning.budget import Plan
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.settings.stepping import Interval
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.history import History
from nbllm.training.outputs import Outputs
from nbllm.training.pace import Pace, Timer
from nbllm.training.setup import Training
from nbllm.training.step import Step

log = logging.getLogger(__name__)

DEFAULT_INTERVAL = "10m"


def affordable_interval(
    step: Step, outputs: Outputs, result_bytes: int, settings: FinetuneSettings
) -> Interval:
    """Checks the disk. A new file is written beside the old one, and the best weights may exist thrice."""
    store = outputs.checkpoints
    check_space(outputs.result, result_bytes)
    weights = sum(tensor.nbytes for tensor in step.weights.trained)
    needed = 3 * weights if settings.keep_best else 0
    if settings.checkpoint_every != 0:
        checkpoint = weights + sum(tensor.nbytes for tensor in step.optimizer_state)
        needed += checkpoint if store.latest.exists() else 2 * checkpoint
    if store.stand_in.parent.stat().st_dev == outputs.result.resolve().parent.stat().st_dev:
        needed += result_bytes
    try:
        check_space(store.stand_in, needed, "With its checkpoints, the run")
    except NbllmError as error:
        suggestion = "Give --checkpoint-dir on another disk"
        if settings.asks_for_checkpoints or settings.keep_best:
            raise NbllmError(f"{error} {suggestion}, or do without.") from None
        log.warning("%s So it goes on without regular checkpoints. %s to have them.", str(error), suggestion)
        return 0
    return DEFAULT_INTERVAL if settings.checkpoint_every is None else settings.checkpoint_every


class Checkpointer:
    def __init__(
        self,
        training: Training,
        store: CheckpointStore,
        plan: Plan[Step],
        program: Program,
        history: History,
        pace: Pace,
        interval: Interval,
    ) -> None:
        """If the run goes on from a checkpoint, this loads it into the program."""
        self._training = training
        self._store = store
        self._ranks = cluster.current()
        self._step = plan.work
        self._threads = plan.threads
        self._program = program
        self._history = history
        self._pace = pace
        self._tensors = training.weights.trained + self._step.optimizer_state
        #: The step of the checkpoint on disk, or 0.
        self.saved_step = history.steps
        if training.saved:
            self._restore(training.saved)
        elif store.latest.exists():  # a finished run's, which a later --resume must not find
            store.discard()
        self._timer = Timer(interval)

    def _restore(self, saved: Checkpoint) -> None:
        snapshot = self._store.take_resumed()
        optimizer = self._step.optimizer
        for tensor in self._tensors:
            self._step.restore(
                self._program, tensor, snapshot.load(tensor.name, tensor) if snapshot else None
            )
        if not optimizer.restore(saved.optimizer):
            raise NbllmError(f"{self._store.latest} is damaged: it has the state of another optimizer.")
        if saved.best_step is None:  # the run may only now be asked to keep the best
            self.save_if_best()
        elif self.best_step and snapshot:
            self._store.best_weights(self.best_step)  # if they are gone, better to learn it now
        self._history.write_log()
        log.info("Resuming after step %d.", self._history.steps)

    @property
    def best_step(self) -> int | None:
        return self._history.held_out.best_step if self._training.settings.keep_best is not False else None

    def is_due(self) -> bool:
        return self._history.steps > self.saved_step and self._timer.is_due(self._history.steps)

    def save_if_possible(self) -> None:
        """The run may yet reach its result, so a failure does not end it."""
        try:
            self.save()
        except WriteError as error:
            log.warning("%s The run goes on, and tries again when the next checkpoint is due.", str(error))
            self._timer.restart()

    def save(self, finished: bool = False) -> None:
        description = {
            "run": self._training.identity,
            "steps": self._training.data.steps,
            "steps_done": self._history.steps,
            "finished": finished,
            "best_step": self.best_step,
            **self._history.description(),
            "optimizer": self._step.optimizer.memory,
            "method": self._training.method.state(),
            "seconds": self._pace.elapsed,
            "evaluation_seconds": self._pace.evaluation_seconds,
            "windows_at_once": self._step.windows_at_once,
            "recompute": self._step.recompute,
            "threads": self._threads,
        }
        data = self._training.data
        if data.replay:
            description |= {"replay": data.replay.pairs, "replay_losses": data.replay.base_losses}
        elif data.mixed_replies:
            description["replay"] = data.mixed_replies.pairs
        self._write(description)
        self.saved_step = self._history.steps
        self._timer.restart()

    def _write(self, description: dict[str, Any]) -> None:
        """Every rank offers its part of each tensor in turn, whether or not the first can write it."""
        offers = (self._step.read(self._program, tensor) for tensor in self._tensors)

        def write() -> None:
            try:
                self._store.save(self._tensors, lambda _: next(offers), description)
            except NbllmError:
                deque(offers, maxlen=0)
                raise

        if not self._ranks.is_first:
            deque(offers, maxlen=0)
        self._ranks.on_first(write)

    def save_if_best(self) -> None:
        step = self._history.steps
        weights = self._training.weights.trained
        if not self.best_step == step > 0:
            return
        try:
            self._ranks.on_first(lambda: self._store.save_best(step, weights, self._program.read))
        except WriteError as error:
            if self._training.settings.keep_best:
                raise
            log.warning("%s The run goes on, but cannot come back to this step if it gets worse.", str(error))
            self._history.held_out.first_kept = step + 1

    @contextmanager
    def reassuring(self) -> Iterator[None]:
        """A failure within says which checkpoint is left."""
        try:
            yield
        except NbllmError as error:
            if not self.saved_step:
                with suppress(WriteError):
                    self._store.discard()  # best weights are of no use without a checkpoint
                raise
            intact = f"The checkpoint of step {self.saved_step:,} in {self._store.folder} is intact."
            raise error.followed_by(intact) from None

    @contextmanager
    def finishing(self, is_quantized_next: bool) -> Iterator[None]:
        """The result is written within. If that fails, the work goes into a checkpoint wherever it can.

        Quantizing takes long, so a checkpoint stays until it is done.
        """
        settings = self._training.settings
        try:
            yield
        except NbllmError:
            if self._history.steps > self.saved_step and settings.checkpoint_every != 0:
                with suppress(NbllmError):
                    self.save()
            raise
        if self._training.is_cut_short:
            return
        try:
            if settings.asks_for_checkpoints or (is_quantized_next and settings.checkpoint_every != 0):
                self.save(finished=True)
            else:
                self._store.discard()
        except WriteError as error:
            log.warning("%s The result itself is written.", str(error))
