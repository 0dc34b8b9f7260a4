"""Sums and maxima over the threads of a warp or a block. Every one of them must make the call."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.arguments import int32
from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware
from nbllm.backends.cuda.driver.card import WARP
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import In, OutFloats

WARPS = THREADS // WARP
# A Python literal would make the arithmetic around it float64, which most cards run 64 times slower.
ZERO = float32(0)
ONE = float32(1)
INFINITY = float32("inf")
#: Where a running maximum starts. It is finite, so that values that are all masked give no ∞ − ∞.
LOWEST = float32(-1e30)
LOG2_E = float32(math.log2(math.e))
LN_2 = float32(math.log(2))


@device
def larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@device
def lanes_sum(value: Any, lanes: int) -> Any:
    """Sums over each aligned group of `lanes` lanes, a power of two. All of them get the result."""
    for distance in (16, 8, 4, 2, 1):
        if distance < lanes:
            value += hardware.shuffle_xor(value, distance)
    return value


@device
def warp_dot(a: In, b: In, row: int, first: int, size: int, lane: int) -> Any:
    """The dot product of a row of a and of b, over the `size` columns from `first` on."""
    total = ZERO
    for j in range(first + lane, first + size, WARP):
        total += a[row, j] * b[row, j]
    return lanes_sum(total, WARP)


@device
def lanes_max(value: Any, lanes: int) -> Any:
    for distance in (16, 8, 4, 2, 1):
        if distance < lanes:
            value = larger(hardware.shuffle_xor(value, distance), value)
    return value


@cooperative
def barrier() -> None:
    cuda.syncthreads()


@cooperative
def _share(value: Any, slots: OutFloats) -> None:
    thread = cuda.threadIdx.x
    cuda.syncthreads()  # the slots may still be being read
    if thread % WARP == 0:
        slots[thread // WARP] = value
    cuda.syncthreads()


@device
def block_sum(value: Any, slots: OutFloats) -> Any:
    """Sums over the block. `slots` is a shared array with one element for each warp."""
    _share(lanes_sum(value, WARP), slots)
    total = ZERO
    for warp in range(len(slots)):
        total += slots[warp]
    return total


@cooperative
def team_sum(value: Any, log_team: int, slots: OutFloats) -> Any:
    """Sums over each aligned run of 2^log_team threads."""
    team = int32(1 << log_team)
    total = lanes_sum(value, team)
    if team > WARP:
        _share(total, slots)
        warps = int32(team >> 5)
        thread = cuda.threadIdx.x
        total = lanes_sum(slots[(thread >> 5 & -warps | thread & warps - 1) & WARPS - 1], warps)
    return total


@device
def block_max(value: Any, slots: OutFloats) -> Any:
    _share(lanes_max(value, WARP), slots)
    peak = -INFINITY
    for warp in range(len(slots)):
        peak = larger(slots[warp], peak)
    return peak
