"""Read-only memory maps whose pages count as resident only while a tensor is in use."""

import mmap
import weakref
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType, Shape, byte_size, view_as
from nbllm.errors import NbllmError
from nbllm.formats.model_file import StoredTensor


class MappedFile:
    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValueError:
            raise NbllmError(f"{path} is empty.") from None
        except OSError as error:
            raise NbllmError(f"Cannot read {path}: {error.strerror}.") from None

    def tensor(self, offset: int, shape: Shape, dtype: DType) -> StoredTensor:
        size = byte_size(shape, dtype)

        def load() -> Array:
            raw = np.frombuffer(self.bytes, np.uint8, size, offset)
            if hasattr(mmap, "MADV_DONTNEED"):
                start = offset - offset % mmap.PAGESIZE
                weakref.finalize(raw, self.bytes.madvise, mmap.MADV_DONTNEED, start, offset + size - start)
            return np.require(view_as(raw, shape, dtype), requirements="A")

        return StoredTensor(shape, dtype, load)
