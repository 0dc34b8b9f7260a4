"""Rotary position embedding. A block takes a token at a time, and a thread a pair."""

import math

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ONE, ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Ints, Out
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

# 2π in two parts. CUDA's own sine reduces large angles in float64.
TURN = float32(math.tau)
TURN_REST = float32(math.tau - float(TURN))


@device
def _columns(pair: int, distance: int) -> tuple[int, int]:
    return (pair, pair + distance) if pair < distance else (2 * pair, 2 * pair + 1)


@kernel
def rope_table(table: Out, positions: Ints, frequencies: Floats, distance: int, magnitude: float) -> None:
    """table (T, 2D)."""
    head_size = table.shape[1] // 2
    for t in range(cuda.blockIdx.x, table.shape[0], cuda.gridDim.x):
        for pair in range(cuda.threadIdx.x, head_size // 2, THREADS):
            (first, second), cos, sin = _columns(pair, distance), ONE, ZERO
            if pair < len(frequencies):
                angle = float32(positions[t]) * frequencies[pair]
                turns = hardware.nearest_whole(angle / TURN)
                angle = hardware.fma(-turns, TURN_REST, hardware.fma(-turns, TURN, angle))
                cos, sin = hardware.near_cos(angle) * magnitude, hardware.near_sin(angle) * magnitude
            table[t, first] = table[t, second] = cos
            table[t, head_size + first], table[t, head_size + second] = -sin, sin


@kernel
def rope(y: Out, x: In, table: In, distance: int, direction: float) -> None:
    """y, x (T, H·D)."""
    head_size = table.shape[1] // 2
    for t in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        for j in range(2 * cuda.threadIdx.x, x.shape[1], 2 * THREADS):
            start = j - j % head_size
            first, second = _columns((j - start) // 2, distance)
            cos, sin = table[t, first], table[t, head_size + second] * direction
            a, b = x[t, start + first], x[t, start + second]
            y[t, start + first], y[t, start + second] = a * cos - b * sin, a * sin + b * cos


@implements(ops.RopeTable)
def _rope_table(node: Node[ops.RopeTable], *arrays: CardArray) -> Launch:
    return rope_table.bind_rows(arrays[0].rows, *arrays, node.op.distance, node.op.magnitude)


@implements(ops.Rope)
def _rope(node: Node[ops.Rope], *arrays: CardArray) -> Launch:
    return rope.bind_rows(arrays[0].rows, *arrays, node.op.distance, -1.0 if node.op.inverse else 1.0)
