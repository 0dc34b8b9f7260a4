"""Rotary position embedding. A block takes a token at a time, and a thread a pair."""

import math

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, hardware, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Ints, Out
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

# 2π in two parts. CUDA's own sine reduces large angles in float64.
TURN = float32(math.tau)
TURN_REST = float32(math.tau - float(TURN))


@kernel
def rope_table(table: Out, positions: Ints, frequencies: Floats) -> None:
    """table (T, 2D) from positions (T) and frequencies (D/2)."""
    head_size = table.shape[1] // 2
    for t in range(cuda.blockIdx.x, table.shape[0], cuda.gridDim.x):
        for j in range(2 * cuda.threadIdx.x, head_size, 2 * THREADS):
            angle = float32(positions[t]) * frequencies[j // 2]
            turns = hardware.nearest_whole(angle / TURN)
            angle = hardware.fma(-turns, TURN_REST, hardware.fma(-turns, TURN, angle))
            table[t, j] = table[t, j + 1] = hardware.near_cos(angle)
            sin = hardware.near_sin(angle)
            table[t, head_size + j], table[t, head_size + j + 1] = -sin, sin


@kernel
def rope(y: Out, x: In, table: In, direction: float) -> None:
    """y, x (T, H·D)."""
    head_size = table.shape[1] // 2
    for t in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        for j in range(2 * cuda.threadIdx.x, x.shape[1], 2 * THREADS):
            place = j % head_size
            cos, sin = table[t, place], table[t, head_size + place + 1] * direction
            even, odd = x[t, j], x[t, j + 1]
            y[t, j], y[t, j + 1] = even * cos - odd * sin, even * sin + odd * cos


@implements(ops.RopeTable)
def _rope_table(node: Node, *arrays: CardArray) -> Launch:
    return rope_table.bind_rows(arrays[0].rows, *arrays)


@implements(ops.Rope)
def _rope(node: Node[ops.Rope], *arrays: CardArray) -> Launch:
    return rope.bind_rows(arrays[0].rows, *arrays, -1.0 if node.op.inverse else 1.0)
