"""A card's memory: arrays within it, the CUDA buffer types, and the scratch space of an op."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np

from nbllm.backends.cuda.arguments import View
from nbllm.backends.cuda.driver.card import Card
from nbllm.dtypes import Array, DType, Shape, byte_size, element_of
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import HostBuffer, InTurn, Launch, aligned
from nbllm.runtime.precision import Products

#: The most that one instruction loads or stores.
CHUNK_BYTES = 16


@dataclass(frozen=True, eq=False)
class CardArray:
    """A vector, or a matrix whose rows are `stride` bytes apart. The host only does arithmetic on it."""

    card: Card
    owner: object
    address: int
    shape: Shape
    element: np.dtype[np.generic]
    stride: int = 0
    dtype: DType = DType.I8

    @property
    def strides(self) -> Shape:
        return (self.stride, self.element.itemsize)[-len(self.shape) :]

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 1

    @property
    def columns(self) -> int:
        """The values in a row. For a block type, `shape` counts bytes."""
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[self.dtype]
        return self.shape[-1] * self.element.itemsize // block_bytes * block_values

    @property
    def is_aligned(self) -> bool:
        """Says whether every row begins at a chunk."""
        return not (self.address | self.stride) % CHUNK_BYTES

    @property
    def is_chunked(self) -> bool:
        """Says whether every row both begins and ends at a chunk."""
        return self.is_aligned and not self.shape[-1] * self.element.itemsize % CHUNK_BYTES

    @property
    def nbytes(self) -> int:
        return self.rows * self.shape[-1] * self.element.itemsize

    @property
    def span(self) -> range:
        """The addresses from the array's first byte to its last."""
        size = (self.rows - 1) * self.stride + self.nbytes // self.rows if self.nbytes else 0
        return range(self.address, self.address + size)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> CardArray:
        parts = (*(index if isinstance(index, tuple) else [index]), slice(None))
        ranges = [range(size)[part] for size, part in zip(self.shape, parts, strict=False)]
        offset = sum(kept.start * stride for kept, stride in zip(ranges, self.strides, strict=True))
        return replace(self, address=self.address + offset, shape=tuple(map(len, ranges)))

    def as_matrix(self) -> CardArray:
        return replace(self, shape=(self.rows, self.shape[-1]))

    def reshape(self, shape: Shape) -> CardArray:
        """Views a whole tensor, whose rows have no gaps, in another shape."""
        return replace(self, shape=shape, stride=shape[-1] * self.element.itemsize)

    def flat(self) -> CardArray:
        return self.reshape((1, self.rows * self.shape[-1]))

    def as_bytes(self) -> CardArray:
        return replace(
            self, shape=(self.rows, self.shape[-1] * self.element.itemsize), element=np.dtype(np.uint8)
        )

    def tensor_map(self, box_rows: int) -> Array:
        return self.card.tensor_map(self.address, self.shape, self.stride, self.element.itemsize, box_rows)

    def as_words(self) -> CardArray:
        """Views a whole tensor, whose rows have no gaps, as a vector of int32."""
        return replace(self, shape=(self.nbytes // 4,), element=np.dtype(np.int32), dtype=DType.I32)

    def broadcast(self, rows: int) -> CardArray:
        """Repeats a vector as each of `rows` rows. A matrix stays as it is."""
        return self if len(self.shape) == 2 else replace(self, shape=(rows, *self.shape), stride=0)

    def nothing(self, element: type = np.int32) -> CardArray:
        """An empty vector, for an argument that is optional."""
        return replace(self, shape=(0,), element=np.dtype(element))


def view_of(array: CardArray | None) -> View:
    if array is None:
        return View(0, 0, 0, 0, 0)
    return View(array.address, array.stride, array.rows, array.columns, int(array.dtype))


def address_of(array: CardArray | Array) -> int:
    return array.address if isinstance(array, CardArray) else array.ctypes.data


def host_bytes(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class CardBuffer:
    #: The alignment of CUDA's own allocator. The rows of a GEMM's tiles then straddle no cache line of 128
    #: bytes.
    alignment = 256

    def __init__(self, card: Card) -> None:
        self.card = card
        self.name = card.name

    def allocate(self, size: int) -> CardArray:
        address, owner = self.card.allocate(max(size, 1))
        return CardArray(self.card, owner, address, (size,), np.dtype(np.uint8))

    def view(self, arena: CardArray, offset: int, tensor: Tensor) -> CardArray:
        element = element_of(tensor.dtype)
        stride = byte_size(tensor.shape[-1:], tensor.dtype)
        shape = (*tensor.shape[:-1], stride // element.itemsize)
        return CardArray(self.card, arena.owner, arena.address + offset, shape, element, stride, tensor.dtype)

    def write(self, target: CardArray, values: Array) -> None:
        whole = np.ascontiguousarray(np.broadcast_to(values, target.shape), target.element)
        self.card.run([lambda: self.card.copy(target.address, address_of(whole), whole.nbytes)])

    def holding(self, values: Array) -> CardArray:
        """Allocates a matrix with these values, such as a kernel's table."""
        matrix = replace(self.allocate(values.nbytes), element=values.dtype).reshape(values.shape)
        self.write(matrix, values)
        return matrix

    def read(self, source: CardArray) -> Array:
        values = np.empty(source.shape, source.element)
        self.card.run([lambda: self.card.copy(address_of(values), source.address, values.nbytes)])
        return values


class PageLockedBuffer(HostBuffer):
    """Host memory that cards copy to and from without waiting. The CPU computes in it as in any other."""

    NAME = "CUDA_Host"

    def __init__(self, card: Card) -> None:
        super().__init__(self.NAME)
        self._card = card

    def allocate(self, size: int) -> Array:
        return self._card.allocate_page_locked(max(size, 1))


def takes_workspace(node: Any, workers: int) -> list[Shape]:
    """The scratch rule of a binding function whose last argument is a `Workspace`."""
    raise NotImplementedError


class Workspace:
    """Scratch space that a binding function takes as it goes, and the launches that it has bound so far.

    The back end first runs such a function on a sketch of the card, to learn how much it takes. So what is
    planned and what is bound cannot disagree.
    """

    def __init__(self, scratch: CardArray, products: Products) -> None:
        self.card = scratch.card
        self.products = products
        self.launches = InTurn([])
        #: The most bytes that were taken at once.
        self.peak = 0
        self._scratch = scratch
        self._taken = 0

    def add(self, *launches: Launch) -> Launch:
        """Appends launches, and returns all that have been added so far."""
        self.launches = InTurn([*self.launches.launches, *launches])
        return self.launches

    def take(self, rows: int, columns: int, dtype: DType = DType.F32) -> CardArray:
        """Takes a matrix whose rows are padded to whole chunks."""
        element = element_of(dtype)
        stride = -(-columns * element.itemsize // CHUNK_BYTES) * CHUNK_BYTES
        address = self._scratch.address + self._taken
        self._taken += aligned(rows * stride, CardBuffer.alignment)
        self.peak = max(self.peak, self._taken)
        return replace(
            self._scratch, address=address, shape=(rows, columns), element=element, stride=stride, dtype=dtype
        )

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """Frees the space that is taken within the block, at the block's end."""
        taken = self._taken
        yield
        self._taken = taken


def with_padding(matrix: CardArray) -> CardArray:
    """Widens a matrix from a workspace by the columns that fill its last chunk."""
    return replace(matrix, shape=(matrix.rows, matrix.stride // matrix.element.itemsize))
