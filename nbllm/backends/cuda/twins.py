"""Plain Python twins of intrinsics.py, so that kernels run unchanged in the simulator.

They are stricter than a card: an access that is misaligned or outside its matrix raises.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbllm.backends.cuda.driver.memory import host_bytes
from nbllm.dtypes import Array

# Runs a simulated block's threads one at a time, each until it must wait for others.
#
# Two that declared a shared array together could each get their own. Waking just the next thread is also far
# cheaper than a `threading.Barrier`, which wakes them all to compete for the GIL.


@dataclass
class Meeting:
    """A place where `size` threads wait for each other. The last to arrive runs `action`."""

    size: int
    action: Callable[[], None] = lambda: None
    arrived: list[threading.Thread] = field(default_factory=list)


class Turns:
    def __init__(self) -> None:
        self._ready: deque[threading.Thread] = deque()
        #: A thread sleeps on its own lock until the one before it releases that.
        self._alarms: dict[threading.Thread, threading.Lock] = {}
        self._errors: list[Exception] = []

    def taking(self, work: Callable[[], None]) -> Callable[[], None]:
        """The target for a thread that does `work` in its turns."""

        def target() -> None:
            try:
                self._sleep()
                work()
            except Exception as error:
                self._errors.append(error)
            del self._alarms[threading.current_thread()]
            self._wake_next()

        return target

    def wait_at(self, meeting: Meeting) -> None:
        meeting.arrived.append(threading.current_thread())
        if len(meeting.arrived) == meeting.size:
            meeting.action()
            # In the opposite order, so that a kernel cannot come to depend on one.
            self._ready.extend(reversed(meeting.arrived))
            meeting.arrived.clear()
        self._wake_next()
        self._sleep()

    def run(self, threads: Sequence[threading.Thread]) -> None:
        for thread in threads:
            self._alarms[thread] = threading.Lock()
            self._alarms[thread].acquire()
            thread.start()
        self._ready.extend(threads)
        self._wake_next()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _sleep(self) -> None:
        self._alarms[threading.current_thread()].acquire()
        if self._errors:
            raise threading.BrokenBarrierError

    def _wake_next(self) -> None:
        if self._alarms and not self._ready:
            self._errors.append(RuntimeError("Threads wait at a barrier that the others never reach"))
            self._ready.extend(self._alarms)
        if self._ready:
            self._alarms[self._ready.popleft()].release()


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


def fma(a: Any, b: Any, c: Any) -> Any:
    """a · b + c, rounded once."""
    return np.float32(float(a) * float(b) + float(c))


class Warp:
    """Where the 32 threads of a warp exchange values."""

    def __init__(self) -> None:
        self.offered: list[Any] = [None] * WARP
        self.exchanged: list[Any] = []
        self.meeting = Meeting(WARP, self._exchange)

    def _exchange(self) -> None:
        self.exchanged = list(self.offered)


def shuffle_xor(value: Any, distance: int) -> Any:
    """The value offered by the lane whose number differs from ours by `distance` in xor. All 32 must call."""
    thread: Any = threading.current_thread()
    lane = thread.thread_id % WARP
    thread.warp.offered[lane] = value
    thread.wait_at(thread.warp.meeting)
    return thread.warp.exchanged[lane ^ distance]
