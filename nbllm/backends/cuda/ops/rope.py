"""Rotary position embedding."""

import math
from collections.abc import Callable
from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import (
    ANY,
    CHUNKED,
    are_chunked,
    bind_pieces,
    for_each_access,
    own_piece,
)
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32
from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.reductions import ONE, ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, Ints, Out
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
    """Fills the table (T, 2D) of cosines and sines."""
    head_size = table.shape[1] // 2
    for t in range(cuda.blockIdx.x, table.shape[0], cuda.gridDim.x):
        for pair in range(cuda.threadIdx.x, head_size // 2, THREADS):
            first, second = _columns(pair, distance)
            cos = ONE
            sin = ZERO
            if pair < len(frequencies):
                angle = float32(positions[t]) * frequencies[pair]
                turns = ptx.nearest_whole(angle / TURN)
                angle = hardware.fma(-turns, TURN_REST, hardware.fma(-turns, TURN, angle))
                cos = ptx.near_cos(angle) * magnitude
                sin = ptx.near_sin(angle) * magnitude
            table[t, first] = table[t, second] = cos
            table[t, head_size + first] = -sin
            table[t, head_size + second] = sin


def _make_rope(access: Any) -> Callable[..., None]:
    width = access.WIDTH

    def rope(
        y: OutMatrix, x: Matrix, table: Matrix, distance: Int32, direction: float, log_team: Int32
    ) -> None:
        """y and x are (T, H·D), and may be one matrix. A thread takes both columns of `width` pairs."""
        t, column = own_piece(2 * width, log_team)
        if t >= y.rows or column >= y.columns:
            return
        values = cuda.local.array((2, width), float32)
        head_size = int32(table.columns >> 1)
        start = int32(ptx.divide(column, head_size) * head_size)
        pair = int32(column - start >> 1)
        are_apart = pair + width <= distance
        first = pair if are_apart else int32(2 * pair)
        second = int32(first + (distance if are_apart else width))
        given = access.load(x, t, start + first) + access.load(x, t, start + second)
        cosines = access.load_floats(table, t, first) + access.load_floats(table, t, second)
        sines = access.load_floats(table, t, head_size + first) + access.load_floats(
            table, t, head_size + second
        )
        for i in range(2 * width):
            partner = given[i ^ width] if are_apart else given[i ^ 1]
            values[i // width, i % width] = given[i] * cosines[i] + partner * sines[i] * direction
        access.store(y, t, start + first, values[0])
        access.store(y, t, start + second, values[1])

    return rope


_ROPE = for_each_access(_make_rope)


@implements(ops.RopeTable)
def _rope_table(node: Node[ops.RopeTable], *arrays: CardArray) -> Launch:
    return rope_table.bind_rows(arrays[0].rows, *arrays, node.op.distance, node.op.magnitude)


@implements(ops.Rope, narrow=lambda _: (0, 1))
def _rope(node: Node[ops.Rope], y: CardArray, x: CardArray, table: CardArray) -> Launch:
    distance = node.op.distance
    pairs_fill_chunks = table.columns // 4 % CHUNKED.WIDTH == 0 and (
        distance == 1 or distance % CHUNKED.WIDTH == 0
    )
    access = CHUNKED if pairs_fill_chunks and are_chunked(y, x) else ANY
    return bind_pieces(
        _ROPE[access], 2 * access.WIDTH, y, x, table, distance, -1.0 if node.op.inverse else 1.0
    )
