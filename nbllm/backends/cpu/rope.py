"""Rotary position embedding."""

import math

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import load, store, swap_pairs
from nbllm.backends.signatures import Floats, In, Ints, Out
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def rope_table(table: Out, positions: Ints, frequencies: Floats) -> None:
    """table (T, 2D) from positions (T) and frequencies (D/2). Angles are float32, as in PyTorch."""
    head_size = table.shape[1] // 2
    for t in prange(table.shape[0]):
        for j in range(0, head_size, 2):
            angle = np.float32(positions[t]) * frequencies[j // 2]
            table[t, j] = table[t, j + 1] = math.cos(angle)
            table[t, head_size + j], table[t, head_size + j + 1] = -math.sin(angle), math.sin(angle)


@kernel
def rope(y: Out, x: In, cos: In, sin: In, direction: float) -> None:
    """y, x (T, H·D); cos and sin (T, D) are the table's halves."""
    head_size = cos.shape[1]
    for t in prange(x.shape[0]):
        for start in range(0, x.shape[1], head_size):
            head = y[:, start : start + head_size]
            for j in range(0, head_size, WIDTH):
                value = load(x, t, start + j)
                store(head, t, j, value * load(cos, t, j) + swap_pairs(value) * load(sin, t, j) * direction)


@implements(ops.RopeTable)
def _rope_table(node: Node, table: Array, positions: Array, frequencies: Array) -> Launch:
    return rope_table.bind(table, positions, frequencies)


@implements(ops.Rope)
def _rope(node: Node[ops.Rope], y: Array, x: Array, table: Array) -> Launch:
    cos, sin = np.hsplit(table, 2)
    return rope.bind(y, x, cos, sin, -1.0 if node.op.inverse else 1.0)
