"""A teacher's hidden states on disk, found by the tokens that they are of.

Its head turns them into logits again, and they take a small fraction of the room that the logits would.
"""

import functools
import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.output import writing
from nbllm.formats.snapshot import TEACHER_CACHE, Snapshot, digest, write_snapshot
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.text.batches import Batch, Segment

log = logging.getLogger(__name__)

PATTERN = "teacher-*.cache"
#: A file is written once it has so many bytes or segments, so a run that is killed loses little.
FILE_BYTES = 2**26
FILE_SEGMENTS = 256
OPEN_FILES = 32


class _Description(Struct):
    teacher: str


def _key(segment: Segment) -> str:
    return hashlib.sha256(segment.tokens.astype("<i4").tobytes() + segment.scored.tobytes()).hexdigest()[:32]


class TeacherCache:
    def __init__(self, folder: Path, teacher: str, width: int) -> None:
        """Takes over the folder's sound files that have this `teacher`'s digest, and removes the others."""
        self.folder = folder
        self._teacher = teacher
        self._width = width
        self._paths: dict[str, Path] = {}
        self._unwritten: dict[str, Array] = {}
        self._open = functools.lru_cache(OPEN_FILES)(lambda path: Snapshot(path, _Description, TEACHER_CACHE))
        for path in sorted(folder.glob(PATTERN)):
            if keys := self._checked_keys(path):
                self._paths |= dict.fromkeys(keys, path)
            else:
                with writing(path):
                    path.unlink()

    def _checked_keys(self, path: Path) -> list[str]:
        try:
            snapshot = Snapshot(path, _Description, TEACHER_CACHE)
            if snapshot.description.teacher != self._teacher:
                return []
            for name in snapshot.names:
                tensor = snapshot.tensor(name)
                if (tensor.shape[1:], tensor.dtype) != ((self._width,), DType.F32):
                    raise NbllmError(f"{path}: it is damaged: its states are not of the teacher's width.")
            return snapshot.names
        except NbllmError as error:
            log.warning("%s The teacher computes those states again.", str(error))
            return []

    def holds(self, segments: Sequence[Segment]) -> bool:
        keys = (_key(segment) for segment in segments if segment.scored.any())
        return all(key in self._paths or key in self._unwritten for key in keys)

    def add(self, segments: Sequence[Segment], states: Array) -> None:
        """`states` has a row for each scored token of each segment."""
        ends = np.cumsum([segment.scored.sum() for segment in segments])
        for segment, own in zip(segments, np.split(states, ends[:-1]), strict=True):
            if not self.holds([segment]):
                self._unwritten[_key(segment)] = own
        size = sum(each.nbytes for each in self._unwritten.values())
        if size >= FILE_BYTES or len(self._unwritten) >= FILE_SEGMENTS:
            self.flush()

    def flush(self) -> None:
        if self._unwritten:
            path = self.folder / PATTERN.replace("*", digest(*self._unwritten)[:16])
            tensors = {key: StoredTensor.of(states) for key, states in self._unwritten.items()}
            write_snapshot(path, tensors, {"teacher": self._teacher}, TEACHER_CACHE)
            self._paths |= dict.fromkeys(tensors, path)
            self._unwritten = {}

    def states_of(self, batch: Batch) -> Array:
        """A row for each target, and then zeros up to the batch's capacity."""
        states = np.zeros((len(batch.targets), self._width), np.float32)
        row = 0
        for segment in batch.segments:
            if count := int(segment.scored.sum()):
                key = _key(segment)
                like = StoredTensor.placeholder((count, self._width))
                states[row : row + count] = self._open(self._paths[key]).load(key, like)
                row += count
        return states

    def remove(self) -> None:
        self._open.cache_clear()  # Windows removes no file that is still mapped
        with suppress(OSError):  # one that stays only takes space
            for path in self.folder.glob(PATTERN):
                path.unlink()
