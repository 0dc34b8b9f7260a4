"""A run's checkpoint folder: the latest state, the best weights that it or the run refers to, and caches."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nbllm import file_guards
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.output import check_output, writing
from nbllm.formats.snapshot import Snapshot, write_snapshot
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.models.parametrization import Reader
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.schema import BestWeights, Checkpoint


def _stored(tensors: Sequence[Tensor], read: Reader) -> dict[str, StoredTensor]:
    return {x.name: StoredTensor(x.shape, x.dtype, functools.partial(read, x)) for x in tensors}


def first_values(weight: Tensor) -> Array:
    assert weight.load
    return weight.load()


class CheckpointStore:
    """A folder that stays empty is removed again. Only files of our own naming are ever deleted."""

    def __init__(self, output: Path, settings: FinetuneSettings) -> None:
        self.folder = Path(settings.checkpoint_dir or f"{output}.checkpoints")
        self.latest = self.folder / "latest.checkpoint"
        #: The trained model, while it waits to be quantized.
        self.unrounded = self.folder / "unrounded.gguf"
        self._is_named = settings.checkpoint_dir is not None
        self._lock = FileLock(self.folder / ".lock", blocking=False)
        self._best_of_latest: int | None = None
        #: A checkpoint that this run does not know is that of a run that began after this one.
        self._knows_latest = False
        self._resumed: Snapshot[Checkpoint] | None = None

    @property
    def stand_in(self) -> Path:
        """A name in the nearest folder that exists, by which to check access and space."""
        missing = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        return missing[-1] if missing else self.latest

    def open(self, resume: bool) -> Checkpoint | None:
        """Gives the description of any checkpoint to resume. An unfinished run's is never overwritten."""
        with writing(self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise NbllmError(f"Cannot keep checkpoints in {self.folder}: it is not a folder.")
            check_output(self.stand_in)
        if file_guards.owns_outputs():
            file_guards.at_exit(self.release)
            self.claim(create=self._is_named)  # the claim on the result covers the default folder
        if not self.latest.exists():
            return None
        try:
            snapshot = Snapshot(self.latest, Checkpoint)
        except NbllmError as error:
            raise NbllmError(f"{error} To start afresh, delete {self.latest}.") from None
        self._knows_latest = True
        self._best_of_latest = snapshot.description.best_step
        if not resume and not snapshot.description.finished:
            raise NbllmError(
                f"{self.folder} holds an unfinished run, at step {snapshot.description.steps_done:,}. "
                f"Add --resume to go on with it; or choose another -o, or delete {self.latest}."
            )
        self._resumed = snapshot if resume else None
        return snapshot.description if resume else None

    def take_resumed(self) -> Snapshot[Checkpoint] | None:
        """Hands over the checkpoint to go on from, as a file that stays mapped keeps its disk space."""
        snapshot = self._resumed
        self._resumed = None
        return snapshot

    def claim(self, create: bool = False) -> None:
        """Keeps other runs out, and clears what a killed one left half written."""
        if not (create or self.folder.exists()):
            return
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)  # also if it was removed during the run
            if self._lock.is_locked:
                return
            try:
                self._lock.acquire()
            except Timeout:
                flag = "--checkpoint-dir" if self._is_named else "-o"
                raise NbllmError(f"Another run is using {self.folder}. Choose another {flag}.") from None
            for path in (*self.folder.glob(".*.checkpoint.*.part"), *self.folder.glob(".*.cache.*.part")):
                path.unlink()

    def release(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):  # the folder stays if anything is in it
                self._lock.release()
                Path(self._lock.lock_file).unlink(missing_ok=True)
                self.folder.rmdir()

    def _best(self, step: int) -> Path:
        return self.folder / f"best-{step}.checkpoint"

    def _keep_only_best(self, *steps: int | None) -> None:
        with suppress(OSError):  # one that stays only takes space
            for path in self.folder.glob("best-*.checkpoint"):
                if path not in [self._best(step) for step in steps if step]:
                    path.unlink()

    def save(self, tensors: Sequence[Tensor], read: Reader, description: Mapping[str, Any]) -> None:
        """Reads each tensor once, in order."""
        self.claim(create=True)
        self._knows_latest = True
        write_snapshot(self.latest, _stored(tensors, read), description)
        self._best_of_latest = description["best_step"]
        self._keep_only_best(self._best_of_latest)

    def save_best(self, step: int, weights: Sequence[Tensor], read: Reader) -> None:
        self.claim(create=True)
        write_snapshot(self._best(step), _stored(weights, read), {"steps_done": step})
        self._keep_only_best(step, self._best_of_latest)

    def best_weights(self, step: int) -> Reader:
        if step == 0:
            return first_values
        snapshot = Snapshot(self._best(step), BestWeights)
        return lambda weight: snapshot.load(weight.name, weight)

    def discard(self) -> None:
        if self._lock.is_locked:  # or else the files are those of a run that began after this one
            if self._knows_latest:
                with writing(self.latest):
                    self.latest.unlink(missing_ok=True)
            self._best_of_latest = None
            self._keep_only_best()
