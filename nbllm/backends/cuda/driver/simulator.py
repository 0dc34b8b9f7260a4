"""Numba's CUDA simulator as a card, under NUMBA_ENABLE_CUDASIM=1. Its memory is the host's.

It has no tensor cores.
"""

import ctypes
import threading
import types
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

from nbllm import host
from nbllm.backends.cuda.arguments import VIEW
from nbllm.backends.cuda.driver.card import OLDEST_CAPABILITY, WARP, Card, Kernel
from nbllm.backends.cuda.driver.memory import CardArray, host_bytes, view_of
from nbllm.backends.cuda.toolkit import cuda, simulator
from nbllm.dtypes import Array
from nbllm.runtime.backend import CPU, Launch


@dataclass
class Meeting:
    """A place where `size` threads wait for each other. The last to arrive runs `action`."""

    size: int
    action: Callable[[], None] = lambda: None
    arrived: list[threading.Thread] = field(default_factory=list)


class Turns:
    """Runs a block's threads one at a time, each until it must wait for others.

    Two threads that declared a shared array together could each get their own. Waking just the next thread is
    also far cheaper than a `threading.Barrier`, which wakes them all to compete for the GIL.
    """

    def __init__(self) -> None:
        self._ready: deque[threading.Thread] = deque()
        #: A thread sleeps on its own lock until the one before it releases that.
        self._alarms: dict[threading.Thread, threading.Lock] = {}
        self._errors: list[Exception] = []

    def taking(self, work: Callable[[], None]) -> Callable[[], None]:
        """Makes the target for a thread that does `work` in its turns."""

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
            # They go on in the opposite order, so that a kernel cannot come to depend on one.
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


class Warp:
    """The place where the 32 threads of a warp exchange values."""

    def __init__(self) -> None:
        self.offered: list[Any] = [None] * WARP
        self.exchanged: list[Any] = []
        self.meeting = Meeting(WARP, self._exchange)

    def _exchange(self) -> None:
        self.exchanged = list(self.offered)


def _as_argument(kind: Any, value: Any) -> Any:
    if kind == VIEW:
        return view_of(value)
    if not isinstance(value, CardArray):
        return np.float32(value) if kind.name == "float32" else value
    array: Array = np.ndarray(
        value.shape, value.element, host_bytes(value.address, len(value.span)), strides=value.strides
    )
    array.flags.writeable = kind.mutable
    return array


def _trampoline(call: Any) -> None:
    call()


class _Block:
    """Runs a block's threads. The simulator's own runner polls them in a busy loop, many times slower."""

    def __init__(self, function: Any, grid: Any, block: tuple[int, ...], debug: bool) -> None:
        self._function = function
        self._block_dim = block

    def run(self, place: tuple[int, ...], *arguments: Any) -> None:
        count = self._block_dim[0]
        turns = Turns()
        barrier = Meeting(count)
        warps = [Warp() for _ in range(count // WARP)]

        def work() -> None:
            with np.errstate(all="ignore"):  # a card makes infinities and NaN without complaint
                self._function(*arguments)

        threads = [
            simulator.BlockThread(turns.taking(work), self, place, (at, 0, 0), False) for at in range(count)
        ]
        for at, thread in enumerate(threads):
            thread.wait_at = turns.wait_at
            thread.warp = warps[at // WARP]
            thread.syncthreads = lambda: turns.wait_at(barrier)
        turns.run(threads)


class SimulatedCard(Card):
    def __init__(self) -> None:
        # Every CUDA thread is an OS thread, so the card is made as small as still exercises the kernels.
        memory = host.available_memory()
        super().__init__("CUDA0", "simulator", memory, OLDEST_CAPABILITY, 2, 2, identity="simulator")

    def allocate(self, size: int) -> tuple[int, object]:
        memory = CPU.allocate(size)
        return memory.ctypes.data, memory

    def allocate_page_locked(self, size: int) -> Array:
        return CPU.allocate(size)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def bind(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> Launch:
        values = [_as_argument(*pair) for pair in zip(function.signature, arguments, strict=True)]
        # The simulator would copy arrays and wrap them in slow proxies, so it is handed a closure. It
        # replaces `cuda` in the globals of the function that it launches, which must be the kernel's.
        simulated = cuda.jit(types.FunctionType(_trampoline.__code__, function.function.__globals__))

        def launch() -> None:
            simulated[grid, function.threads](lambda: function.function(*values))

        return launch

    def run(self, launches: Sequence[Launch]) -> None:
        with mock.patch.object(simulator, "BlockManager", _Block):
            for launch in launches:
                launch()
