"""A tensor is a name, a shape and a type. Memory comes later, from the runtime."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

from nbllm.dtypes import Array, DType, Shape, byte_size


class Role(enum.Enum):
    TEMPORARY = "activations"  # lives from its first write to its last read, within one run
    INPUT = "inputs"  # the host writes it before a run
    RESULT = "results"  # the host reads it after a run
    EXCHANGED = "exchange"  # lies in host memory, where other ranks' values arrive
    WEIGHT = "weights"  # loaded once
    STATE = "state"  # starts at zero and lasts from run to run


@dataclass(eq=False, repr=False)
class Tensor:
    name: str
    shape: Shape
    dtype: DType = DType.F32
    role: Role = Role.TEMPORARY
    #: A weight's first values, in its own type.
    load: Callable[[], Array] | None = None
    #: For a view: the tensor that owns the memory, and the part of it that is meant.
    base: Tensor | None = None
    index: tuple[slice, ...] = ()
    #: For a weight's gradient or optimizer state: that weight, beside which it is placed.
    beside: Tensor | None = None

    def __repr__(self) -> str:
        return f"{self.name}{list(self.shape)}"

    @property
    def root(self) -> Tensor:
        return self.base or self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self.shape, self.dtype)

    def expect(self, shape: Shape, dtype: DType = DType.F32) -> None:
        if (self.shape, self.dtype) != (shape, dtype):
            raise ValueError(f"{self} of {self.dtype.name} should be {list(shape)} of {dtype.name}")

    def like(self, name: str, role: Role = Role.TEMPORARY) -> Tensor:
        """A new float32 tensor of the same shape."""
        return Tensor(name, self.shape, role=role, beside=self.root if self.role is Role.WEIGHT else None)

    def rows(self, start: int, stop: int) -> Tensor:
        return self._slice(0, start, stop)

    def columns(self, start: int, stop: int) -> Tensor:
        return self._slice(1, start, stop)

    def within(self, other: Tensor) -> Tensor:
        """Returns the matching part of `other`, which is shaped like this tensor's root and may be a view."""
        if self.base is None:
            return other
        if other.base is None:
            return other._view(self.index)
        for axis, part in enumerate(self.index):
            if (part.start, part.stop) != (0, other.shape[axis]):
                other = other._slice(axis, part.start, part.stop)
        return other

    def is_same(self, other: Tensor) -> bool:
        """Says whether both are the same part of the same tensor."""
        return self.root is other.root and self.index == other.index

    def _slice(self, axis: int, start: int, stop: int) -> Tensor:
        if not 0 <= start < stop <= self.shape[axis]:
            raise ValueError(f"{start}:{stop} lies outside axis {axis} of {self}")
        index = list(self.index or (slice(0, size) for size in self.shape))
        offset = index[axis].start
        index[axis] = slice(offset + start, offset + stop)
        return self.root._view(tuple(index))

    def _view(self, index: tuple[slice, ...]) -> Tensor:
        # An axis that is kept whole keeps its own size, which may be marked as `Rows`.
        shape = tuple(part.stop - part.start if part.start else part.stop for part in index)
        return Tensor(self.name, shape, self.dtype, self.role, base=self, index=index)
