"""Plain Python twins of intrinsics.py, so that kernels run unchanged in the simulator.

They are stricter than a card: an access that is misaligned or outside its matrix raises.
"""

import threading
from typing import Any

import numpy as np

from nbllm.backends.cuda.driver.card import WARP
from nbllm.backends.cuda.driver.memory import host_bytes
from nbllm.dtypes import Array


def is_aligned(matrix: Array, row: int, column: int, size: int) -> bool:
    start: int = matrix.__array_interface__["data"][0]
    return (start + int(row) * matrix.strides[0] + int(column) * matrix.itemsize) % size == 0


def _place(matrix: Array, row: int, column: int, element: type, count: int) -> Array:
    size = count * np.dtype(element).itemsize
    stop = column + size // matrix.itemsize
    if row < 0 or column < 0 or stop > matrix.shape[1] or not is_aligned(matrix, row, column, size):
        raise IndexError(f"{size} bytes at [{row}, {column}] of {matrix.shape} are misaligned or outside")
    return matrix[row, column:stop].view(element)


def load_float(matrix: Array, row: int, column: int) -> Any:
    """Loads the float32 that begins at matrix[row, column], whatever the matrix's own element type."""
    return _place(matrix, row, column, np.float32, 1)[0]


def load_half(matrix: Array, row: int, column: int) -> Any:
    """Loads the bits of the 16-bit float that begins at matrix[row, column]."""
    return _place(matrix, row, column, np.uint16, 1)[0]


def load_quad(matrix: Array, row: int, column: int) -> tuple[Any, ...]:
    """Loads four float32 values in one aligned load."""
    return tuple(_place(matrix, row, column, np.float32, 4))


def load_half_quad(matrix: Array, row: int, column: int) -> tuple[Any, ...]:
    return tuple(_place(matrix, row, column, np.uint16, 4))


def row_as(matrix: Array, row: int, element: type) -> Array:
    """Views a row's bytes as elements of another type."""
    viewed: Array = matrix[row].view(element)
    return viewed


def at_address(address: int, count: int, element: type) -> Array:
    return host_bytes(int(address), int(count) * np.dtype(element).itemsize).view(element)


def table_reader(name: str, words: Array) -> Any:
    """Makes a function that reads a table of 16-bit words from global memory.

    Numba would put an array in constant memory, which serves lanes that ask for different words in turn.
    """
    return lambda index: np.int64(words[index])


def store_float(matrix: Array, row: int, column: int, value: Any) -> None:
    _place(matrix, row, column, np.float32, 1)[0] = value


def store_quad(matrix: Array, row: int, column: int, quad: tuple[Any, ...]) -> None:
    _place(matrix, row, column, np.float32, 4)[:] = quad


def fma(a: Any, b: Any, c: Any) -> Any:
    """a · b + c, rounded once."""
    return np.float32(float(a) * float(b) + float(c))


def shuffle_xor(value: Any, distance: int) -> Any:
    """Returns the value of the lane whose number differs from ours by `distance` in xor.

    All 32 lanes must call it.
    """
    thread: Any = threading.current_thread()
    lane = thread.thread_id % WARP
    thread.warp.offered[lane] = value
    thread.wait_at(thread.warp.meeting)
    return thread.warp.exchanged[lane ^ distance]
