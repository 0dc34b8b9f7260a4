"""Scratch space that a binding function takes as it goes.

The back end first runs such a function on a sketch of the card, to learn how much it takes. So what is
planned and what is bound cannot disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nbllm.backends.cuda.driver.memory import CHUNK_BYTES, CardArray, CardBuffer
from nbllm.dtypes import DType, Shape, element_of
from nbllm.runtime.backend import InTurn, Launch, aligned
from nbllm.runtime.precision import Products


def takes_workspace(node: Any, workers: int) -> list[Shape]:
    """The scratch rule of a binding function whose last argument is a `Workspace`."""
    raise NotImplementedError


class Workspace:
    """Also holds what the node's products are rounded to, and the launches that have been bound so far."""

    def __init__(self, scratch: CardArray, products: Products) -> None:
        self.card = scratch.card
        self.products = products
        self.launches = InTurn([])
        #: The most bytes that were taken at once.
        self.peak = 0
        self._scratch = scratch
        self._taken = 0

    def add(self, *launches: Launch) -> Launch:
        """Gives all the launches so far."""
        self.launches = InTurn([*self.launches.launches, *launches])
        return self.launches

    def take(self, rows: int, columns: int, dtype: DType = DType.F32) -> CardArray:
        """A matrix whose rows are padded to whole chunks."""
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
        """What is taken within the block is free again after it."""
        taken = self._taken
        yield
        self._taken = taken


def with_padding(matrix: CardArray) -> CardArray:
    """One that was taken from a workspace, with the columns that fill its last chunk."""
    return replace(matrix, shape=(matrix.rows, matrix.stride // matrix.element.itemsize))
