"""Plain Python twins of intrinsics.py, so that kernels run unchanged in the simulator.

They are stricter than a card: an access that is misaligned or outside its matrix raises.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from nbllm.backends.cuda.memory import host_bytes
from nbllm.backends.cuda.turns import Meeting
from nbllm.dtypes import Array, DType, from_float32, to_float32

WARP = 32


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
    """The float32 that begins at matrix[row, column], whatever the matrix's own element type."""
    return _place(matrix, row, column, np.float32, 1)[0]


def load_half(matrix: Array, row: int, column: int) -> Any:
    """The same for the bits of a 16-bit float."""
    return _place(matrix, row, column, np.uint16, 1)[0]


def load_quad(matrix: Array, row: int, column: int) -> tuple[Any, ...]:
    """Four float32 values in one aligned load."""
    return tuple(_place(matrix, row, column, np.float32, 4))


def load_half_quad(matrix: Array, row: int, column: int) -> tuple[Any, ...]:
    return tuple(_place(matrix, row, column, np.uint16, 4))


def row_as(matrix: Array, row: int, element: type) -> Array:
    """A row's bytes as elements of another type."""
    viewed: Array = matrix[row].view(element)
    return viewed


def at_address(address: int, count: int, element: type) -> Array:
    return host_bytes(int(address), int(count) * np.dtype(element).itemsize).view(element)


def store_float(matrix: Array, row: int, column: int, value: Any) -> None:
    _place(matrix, row, column, np.float32, 1)[0] = value


def store_quad(matrix: Array, row: int, column: int, quad: tuple[Any, ...]) -> None:
    _place(matrix, row, column, np.float32, 4)[:] = quad


def near_sin(x: Any) -> Any:
    """The hardware's sine, which is accurate only from −π to π."""
    return np.sin(x) if not abs(x) > 3.2 else np.float32("nan")


def near_cos(x: Any) -> Any:
    return np.cos(x) if not abs(x) > 3.2 else np.float32("nan")


def nearest_whole(x: Any) -> Any:
    return np.rint(x)


def fma(a: Any, b: Any, c: Any) -> Any:
    """a · b + c, rounded once."""
    return np.float32(float(a) * float(b) + float(c))


def pack_bf16(low: Any, high: Any) -> Any:
    """Rounds two values to the nearest bf16, as the halves of one word."""
    return from_float32(np.array([low, high], np.float32), DType.BF16).view(np.uint32)[0]


def store_bf16_quad(matrix: Array, row: int, column: int, quad: tuple[Any, ...]) -> None:
    """Rounds four, and stores them at once."""
    _place(matrix, row, column, np.uint16, 4)[:] = from_float32(np.array(quad, np.float32), DType.BF16)


def _thread() -> Any:
    return threading.current_thread()


def copy_async(
    shared: Array, stage: int, offset: int, source: Array, row: Any, column: Any, wanted: Any
) -> None:
    """Starts to copy 16 bytes to shared memory, or zeros if unwanted. Until a wait they are NaN."""
    target, chunk = _place(shared, stage, offset, np.uint8, 16), _place(source, row, column, np.uint8, 16)
    target[:] = 0xFF
    _thread().copies[-1].append((target, chunk if wanted else 0))


def commit_copies() -> None:
    """Makes a group of the copies that this thread started since the last one."""
    _thread().copies.append([])


def wait_for_older_copies() -> None:
    """Finishes all of this thread's groups but the latest."""
    groups = _thread().copies
    while len(groups) > 2:
        for target, chunk in groups.pop(0):
            target[:] = chunk


class Warp:
    """Where the 32 threads of a warp exchange values."""

    def __init__(self) -> None:
        self.offered: list[Any] = [None] * WARP
        self.combine: Callable[[list[Any]], Any] = list
        self.results: Any = None
        self.meeting = Meeting(WARP, self._exchange)

    def _exchange(self) -> None:
        self.results = self.combine(self.offered)


def _together(combine: Callable[[list[Any]], Any], value: Any) -> Any:
    """This lane's item of what `combine` makes of every lane's value. All 32 must call."""
    thread = _thread()
    warp, lane = thread.warp, thread.thread_id % WARP
    warp.offered[lane], warp.combine = value, combine
    thread.wait_at(warp.meeting)
    return warp.results[lane]


def shuffle_xor(value: Any, distance: int) -> Any:
    """The value offered by the lane whose number differs from ours by `distance` in xor."""
    return _together(lambda values: [values[lane ^ distance] for lane in range(WARP)], value)


def _to_lanes(matrices: Array) -> Array:
    """Deals out 8 × 8 matrices of 16-bit values. Each lane gets two neighbours of each, as one word."""
    words: Array = np.ascontiguousarray(matrices).view(np.uint32).reshape(-1, WARP).T
    return words


def _from_lanes(words: list[Any]) -> Array:
    """The reverse, read as bf16."""
    bits = np.ascontiguousarray(np.array(words, np.uint32).T).view(np.uint16)
    return to_float32(bits, DType.BF16).reshape(-1, 8, 8)


def load_matrices(shared: Array, row: int, column: int) -> tuple[Any, ...]:
    """Four 8 × 8 matrices, dealt out to the warp. Each lane names one row of them, in order."""
    own = _place(shared, row, column, np.uint16, 8)
    return tuple(_together(lambda rows: _to_lanes(np.reshape(rows, (4, 8, 8))), own))


def load_transposed(shared: Array, row: int, column: int) -> tuple[Any, ...]:
    """The same, with each matrix transposed."""
    own = _place(shared, row, column, np.uint16, 8)
    return tuple(_together(lambda rows: _to_lanes(np.reshape(rows, (4, 8, 8)).swapaxes(1, 2)), own))


def _multiply_fragments(offers: list[Any]) -> Array:
    a_words, b_words, sums = map(list, zip(*offers, strict=True))
    a, b = _from_lanes(a_words), _from_lanes(b_words)
    product = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.hstack([b[0], b[1]]).T
    result: Array = np.array(sums, np.float32) + np.hstack(list(product.reshape(2, WARP, 2)))
    return result


def mma(a: tuple[Any, ...], b: tuple[Any, ...], c: tuple[Any, ...]) -> tuple[Any, ...]:
    """a (16, 16) · b (16, 8) + c, each dealt out as 8 × 8 matrices that go down and then across.

    Those of b are transposed. Those of c are float32, so a lane has two values of each.
    """
    return tuple(_together(_multiply_fragments, (a, b, c)))
