"""A run's checkpoint folder: the latest state, the best weights that it or the run refers to, and caches."""

import functools
import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from nbllm import custody
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.evaluation import teacher_cache
from nbllm.formats.output import check_output, writing
from nbllm.formats.snapshot import Snapshot, write_snapshot
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.models.parametrization import Reader
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.schema import BestWeights, Description, migrated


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
        #: The tensors as they were rounded, in a run that trains their scales.
        self.rounded = self.folder / "rounded.cache"
        #: The trained model, while it waits to be quantized.
        self.unrounded = self.folder / "unrounded.gguf"
        self._matmul = settings.matmul
        self._is_named = settings.checkpoint_dir is not None
        self._lock = FileLock(self.folder / ".lock", blocking=False)
        self._best_of_latest: int | None = None
        #: Any other is that of a run that began after this one.
        self._knows_latest = False
        self._resumed: Snapshot | None = None

    @property
    def stand_in(self) -> Path:
        """A name in the nearest folder that exists, by which to check access and space."""
        missing = [each for each in (self.folder, *self.folder.parents) if not each.exists()]
        return missing[-1] if missing else self.latest

    def open(self, resume: bool) -> dict[str, Any]:
        """The description of any checkpoint to go on from. An unfinished run's is never overwritten."""
        with writing(self.folder):
            if self.folder.exists() and not self.folder.is_dir():
                raise NbllmError(f"Cannot keep checkpoints in {self.folder}: it is not a folder.")
            check_output(self.stand_in)
        if custody.owns_outputs():
            custody.at_exit(self.release)
            self.claim(create=self._is_named)  # the claim on the result covers the default folder
        if not self.latest.exists():
            return {}
        try:
            snapshot = Snapshot(self.latest, Description)
        except NbllmError as error:
            raise NbllmError(f"{error} To start afresh, delete {self.latest}.") from None
        self._knows_latest = True
        self._best_of_latest = snapshot.description["best_step"]
        if not resume and not snapshot.description["finished"]:
            raise NbllmError(
                f"{self.folder} holds an unfinished run, at step {snapshot.description['steps_done']:,}. "
                f"Add --resume to go on with it; or choose another -o, or delete {self.latest}."
            )
        self._resumed = snapshot if resume else None
        return migrated(snapshot.description, self._matmul) if resume else {}

    def take_resumed(self) -> Snapshot | None:
        """The checkpoint to go on from. It is let go, as a file that stays mapped keeps its disk space."""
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

    def discard_caches(self) -> None:
        """Of a run that has its result. They stay as long as its checkpoint does."""
        if self._lock.is_locked and not self.latest.exists():
            with suppress(OSError):  # one that stays only takes space
                for path in (*self.folder.glob(teacher_cache.PATTERN), self.rounded):
                    path.unlink(missing_ok=True)
            if os.path.lexists(self.rounded):  # Windows keeps it while the job has it mapped
                custody.at_exit(self._discard_rounded)

    def _discard_rounded(self) -> None:
        gc.collect()
        with suppress(OSError):
            self.rounded.unlink()
            self.folder.rmdir()

    def _best(self, step: int) -> Path:
        return self.folder / f"best-{step}.checkpoint"

    def _keep_only_best(self, *steps: int | None) -> None:
        with suppress(OSError):  # one that stays only takes space
            for path in self.folder.glob("best-*.checkpoint"):
                if path not in [self._best(step) for step in steps if step]:
                    path.unlink()

    def save(self, tensors: Sequence[Tensor], read: Reader, description: Mapping[str, Any]) -> None:
        """It reads each tensor once, in order."""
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
