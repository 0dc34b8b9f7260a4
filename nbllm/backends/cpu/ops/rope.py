"""Rotary position embedding."""

import math

import numpy as np

from nbllm.backends.cpu.compiler import implements, subroutine
from nbllm.backends.cpu.simd.vector import load, store, swap_pairs
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Floats, In, Ints, Out
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def rope_table(
    tasks: range, table: Out, positions: Ints, frequencies: Floats, distance: int, magnitude: float
) -> None:
    """Fills the table (T, 2D). Angles are float32, as in PyTorch."""
    head_size = table.shape[1] // 2
    for t in tasks:
        for pair in range(head_size // 2):
            first, second = (pair, pair + distance) if pair < distance else (2 * pair, 2 * pair + 1)
            cos = 1.0
            sin = 0.0
            if pair < len(frequencies):
                angle = np.float32(positions[t]) * frequencies[pair]
                cos = math.cos(angle) * magnitude
                sin = math.sin(angle) * magnitude
            table[t, first] = table[t, second] = cos
            table[t, head_size + first] = -sin
            table[t, head_size + second] = sin


@subroutine
def _rotate(y: Out, x: In, cos: In, sin: In, t: int, distance: int, direction: float) -> None:
    """Rotates the pairs of every head of one token. `distance` is 0 where all the pairs are neighbours."""
    head_size = cos.shape[1]
    for start in range(0, x.shape[1], head_size):
        middle = start + distance
        for j in range(0, distance, WIDTH):
            a = load(x, t, start + j)
            b = load(x, t, middle + j)
            c = load(cos, t, j)
            s = load(sin, t, distance + j) * direction
            store(y[:, start:middle], t, j, a * c - b * s)
            store(y[:, middle : middle + distance], t, j, b * c + a * s)
        for j in range(2 * distance, head_size, WIDTH):
            value = load(x, t, start + j)
            turned = value * load(cos, t, j) + swap_pairs(value) * load(sin, t, j) * direction
            store(y[:, start : start + head_size], t, j, turned)


@kernel
def rope(tasks: range, y: Out, x: In, cos: In, sin: In, distance: int, direction: float) -> None:
    """Shapes: y, x (T, H·D); cos and sin (T, D) are the table's halves."""
    for t in tasks:
        _rotate(y, x, cos, sin, t, distance if distance > 1 else 0, direction)


@implements(ops.RopeTable)
def _rope_table(node: Node[ops.RopeTable], *arrays: Array) -> Launch:
    return rope_table.bind(*arrays, node.op.distance, node.op.magnitude)


@implements(ops.Rope)
def _rope(node: Node[ops.Rope], y: Array, x: Array, table: Array) -> Launch:
    return rope.bind(y, x, *np.hsplit(table, 2), node.op.distance, -1.0 if node.op.inverse else 1.0)
