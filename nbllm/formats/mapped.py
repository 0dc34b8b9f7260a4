"""Read-only memory maps whose pages count as resident only while a tensor is in use."""

import math
import mmap
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from nbllm import file_guards
from nbllm.dtypes import Array, DType, Shape, byte_size, view_as
from nbllm.errors import NbllmError
from nbllm.formats.stored_tensor import StoredTensor, piece_rows

#: Reading one byte can make Linux map this much around it, so a view releases its surroundings too.
_LARGEST_FAULT = 2**21


class MappedFile:
    def __init__(self, file: IO[bytes]) -> None:
        self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self.bytes)

    @classmethod
    def at(cls, path: Path) -> "MappedFile":
        """The job fails if anything writes to the file while it is mapped."""
        try:
            with path.open("rb") as file:
                mapped = cls(file)
                file_guards.watch_mapping(path, file.fileno(), mapped.bytes)
                return mapped
        except ValueError:
            raise NbllmError(f"{path} is empty.") from None
        except OSError as error:
            raise NbllmError(f"Cannot read {path}: {error.strerror}.") from None

    def reach(self, end: int) -> None:
        """A map has every byte already."""

    def view(self, offset: int, shape: Shape, dtype: DType) -> Array:
        size = byte_size(shape, dtype)
        raw = np.frombuffer(self.bytes, np.uint8, size, offset)
        if hasattr(mmap, "MADV_DONTNEED"):
            start = offset - offset % _LARGEST_FAULT
            length = math.ceil((offset + size - start) / _LARGEST_FAULT) * _LARGEST_FAULT
            weakref.finalize(raw, self.bytes.madvise, mmap.MADV_DONTNEED, start, length)
        return np.require(view_as(raw, shape, dtype), requirements="A")

    def tensor(self, offset: int, shape: Shape, dtype: DType) -> StoredTensor:
        def stream() -> Iterator[Array]:
            for rows in piece_rows(shape):
                start = offset + byte_size((rows.start, shape[-1]), dtype)
                yield self.view(start, (len(rows), shape[-1]), dtype)

        return StoredTensor(shape, dtype, lambda: self.view(offset, shape, dtype), stream)
