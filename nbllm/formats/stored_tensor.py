"""A tensor that is read, or computed, only when it is loaded, and can be had a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import FLOAT_TYPES, Array, DType, Shape, byte_size, from_float32, to_float32, view_as
from nbllm.errors import NbllmError
from nbllm.formats.grid import LAYOUTS, decoded, rounded_to_nearest

#: Small enough that the temporaries of a conversion cost little memory and stay in the cache.
PIECE_ELEMENTS = 2**18
#: The gguf package writes these as llama-quantize does.
_SIMPLE_TYPES = (DType.Q4_0, DType.Q4_1, DType.Q5_0, DType.Q5_1, DType.Q8_0)
_EXPONENT_BITS = {DType.F16: 0x7C00, DType.BF16: 0x7F80}


def piece_rows(shape: Shape) -> Iterator[range]:
    """Yields the rows of each piece. They depend on the shape alone, so two tensors' pieces pair up."""
    rows = math.prod(shape[:-1])
    step = max(1, PIECE_ELEMENTS // shape[-1])
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


class NotFiniteTensorError(NbllmError):
    pass


def require_finite(piece: Array, dtype: DType) -> None:
    """Refuses infinities and NaN in a float type. `encode` checks block types as it makes them."""
    if dtype in _EXPONENT_BITS:
        finite = (piece & _EXPONENT_BITS[dtype]).max() < _EXPONENT_BITS[dtype]
    else:
        finite = dtype is not DType.F32 or np.isfinite(piece).all()
    if not finite:
        raise NotFiniteTensorError


def fits_a_block(values: Array) -> bool:
    """Tells whether values are within the range of float16, which a block's scales have."""
    return bool(np.abs(values).max() <= np.finfo(np.float16).max)


def encode(values: Array, dtype: DType) -> Array:
    if dtype in FLOAT_TYPES:
        return from_float32(values, dtype)
    if not fits_a_block(values):
        raise NotFiniteTensorError
    with np.errstate(all="ignore"):  # the reciprocal of a scale that rounds to zero may overflow
        if dtype in LAYOUTS and dtype not in _SIMPLE_TYPES:
            return rounded_to_nearest(values, dtype, None, CpuBackend())
        return from_float32(values, dtype).reshape(len(values), -1)


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: DType
    load: Callable[[], Array]
    #: Yields the rows that `piece_rows` names, where that takes less memory than slicing the whole.
    stream: Callable[[], Iterator[Array]] | None = None

    @classmethod
    def of(cls, values: Array) -> StoredTensor:
        @np.errstate(over="ignore")  # an infinity is refused wherever it is run or written
        def load() -> Array:
            return values.astype(np.float32, copy=False)

        return cls(values.shape, DType.F32, load)

    @classmethod
    def placeholder(cls, shape: Shape, dtype: DType = DType.F32) -> StoredTensor:
        """Makes a tensor of ones, which pass any check, in place of one that is not downloaded."""
        return cls(shape, dtype, lambda: from_float32(np.ones(shape, np.float32), dtype))

    @classmethod
    def streamed(cls, shape: Shape, dtype: DType, stream: Callable[[], Iterator[Array]]) -> StoredTensor:
        def load() -> Array:
            whole = view_as(np.empty(byte_size(shape, dtype), np.uint8), shape, dtype)
            for rows, piece in zip(piece_rows(shape), stream(), strict=True):
                whole.reshape(-1, whole.shape[-1])[rows.start : rows.stop] = piece
            return whole

        return cls(shape, dtype, load, stream)

    @property
    def nbytes(self) -> int:
        return byte_size(self.shape, self.dtype)

    @property
    def companions(self) -> dict[str, StoredTensor]:
        """Other tensors that a file must hold for this one's bytes to mean what they do."""
        return {}

    def pieces(self) -> Iterator[Array]:
        if self.stream:
            return self.stream()
        whole = self.load()
        return (whole.reshape(-1, whole.shape[-1])[rows.start : rows.stop] for rows in piece_rows(self.shape))

    def float_pieces(self) -> Iterator[Array]:
        if self.dtype in LAYOUTS:
            backend = CpuBackend()
            return (decoded(piece, self.dtype, backend) for piece in self.pieces())
        return (to_float32(piece, self.dtype) for piece in self.pieces())

    def floats(self) -> Array:
        return self.as_type(DType.F32).load()

    def reshaped(self, shape: Shape) -> StoredTensor:
        """Groups the same rows in another way."""
        return StoredTensor(shape, self.dtype, lambda: self.load().reshape(*shape[:-1], -1), self.stream)

    def refolded(self, shape: Shape) -> StoredTensor:
        """Gives the same values in a shape whose rows may have another length."""
        return replace(self.reshaped(shape), stream=None)

    def as_type(self, dtype: DType) -> StoredTensor:
        if dtype is self.dtype:
            return self
        return self.streamed(self.shape, dtype, lambda: (encode(each, dtype) for each in self.float_pieces()))


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """An NVFP4 weight with its second level of scales, which a GGUF keeps as a `.scale` tensor beside it.

    The scales count as part of the weight's type. A weight that is changed or converted has its true values,
    and is written with no scale.
    """

    #: One factor, or one for each expert.
    scale: StoredTensor | None = None
    #: The scale by its name, and the `.input_scale` which only matters where activations are quantized too.
    beside: dict[str, StoredTensor] = field(default_factory=dict)

    @property
    def companions(self) -> dict[str, StoredTensor]:
        return self.beside

    def float_pieces(self) -> Iterator[Array]:
        factors = self.scale.floats() if self.scale else np.ones(1, np.float32)
        height = np.prod(self.shape[:-1]) // len(factors)
        for rows, piece in zip(piece_rows(self.shape), super().float_pieces(), strict=True):
            yield piece * factors[np.array(rows) // height, None]


def element_count(tensors: Iterable[StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)
