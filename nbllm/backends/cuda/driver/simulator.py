"""Numba's CUDA simulator as a card, under NUMBA_ENABLE_CUDASIM=1. Its memory is the host's.

It has no tensor cores.
"""

import ctypes
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

from nbllm import host
from nbllm.backends.cuda import twins
from nbllm.backends.cuda.arguments import VIEW, view_of
from nbllm.backends.cuda.driver.card import OLDEST_CAPABILITY, Card, Kernel
from nbllm.backends.cuda.driver.memory import CardArray, host_bytes
from nbllm.backends.cuda.toolkit import cuda, simulator
from nbllm.backends.cuda.twins import Meeting, Turns
from nbllm.dtypes import Array
from nbllm.runtime.backend import CPU, Launch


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
        warps = [twins.Warp() for _ in range(count // twins.WARP)]

        def work() -> None:
            with np.errstate(all="ignore"):  # a card makes infinities and NaN without complaint
                self._function(*arguments)

        threads = [
            simulator.BlockThread(turns.taking(work), self, place, (at, 0, 0), False) for at in range(count)
        ]
        for at, thread in enumerate(threads):
            thread.wait_at = turns.wait_at
            thread.warp = warps[at // twins.WARP]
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
