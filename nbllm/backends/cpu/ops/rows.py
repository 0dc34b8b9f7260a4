"""Moving rows about: zeroing, copying, adding, casting, and the embedding."""

import numpy as np

from nbllm.backends.cpu.compiler import implements
from nbllm.backends.cpu.gemm.tile import LINE, copy_block, transpose_block, zero
from nbllm.backends.cpu.partition import vectors_in_a_row
from nbllm.backends.cpu.simd.integers import bits_of, bitwise, from_bits, load_narrow, store_narrow
from nbllm.backends.cpu.simd.vector import load, store
from nbllm.backends.cpu.simd.weights import read_block
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Bytes, Halves, In, Ints, Out, OutHalves
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def copy(tasks: range, y: Out, x: In, addend: In, factor: float, add: bool) -> None:
    for i in tasks:
        for j in range(0, y.shape[1], WIDTH):
            scaled = load(x, i, j) * factor
            store(y, i, j, load(addend, i, j) + scaled if add else scaled)


@kernel
def transpose(tasks: range, y: Out, x: In) -> None:
    """y = xᵀ. A task is LINE rows of y."""
    rows = slice(tasks.start * LINE, tasks.stop * LINE)
    transpose_block(y[rows], x[:, rows])


def bind_transpose(y: Array, x: Array) -> Launch:
    return transpose.bind(y, x, tasks=-(-x.shape[1] // LINE))


@kernel
def narrow(tasks: range, y: OutHalves, x: In) -> None:
    for i in tasks:
        for j in range(0, x.shape[1], WIDTH):
            store_narrow(y, i, j, bitwise.nearest_bf16(bits_of(load(x, i, j))))


@kernel
def widen(tasks: range, y: Out, x: Halves) -> None:
    for i in tasks:
        for j in range(0, y.shape[1], WIDTH):
            store(y, i, j, from_bits(load_narrow(x, i, j) << 16))


@kernel
def get_rows(tasks: range, y: Out, table: Bytes, dtype: int, rows: Ints) -> None:
    """y (T, C) = table (V, C) at rows (T)."""
    for t in tasks:
        copy_block(y[t:], read_block(y[t:], table[rows[t] : rows[t] + 1], dtype, 0, y.shape[1]))


@kernel
def get_rows_backward(tasks: range, dtable: Out, dy: In, rows: Ints, first: int) -> None:
    """dtable[rows] += dy.

    Tasks divide the columns, so a row that is named twice is summed in the same order every time.
    """
    for vector in tasks:
        j = vector * WIDTH
        for t in range(dy.shape[0]):
            row = rows[t] - first
            if 0 <= row < len(dtable):
                store(dtable, row, j, load(dtable, row, j) + load(dy, t, j))


@kernel
def set_rows(tasks: range, table: Out, x: In, places: Ints) -> None:
    """table[places] = x. Tasks take columns, since padding rows share a place."""
    for vector in tasks:
        j = vector * WIDTH
        for t in range(len(x)):
            store(table, places[t], j, load(x, t, j))


@implements(ops.Zero)
def _zero(node: Node, y: Array) -> Launch:
    return zero.bind(np.atleast_2d(y))


@implements(ops.Copy)
def _copy(node: Node[ops.Copy], y: Array, x: Array) -> Launch:
    y, x = np.atleast_2d(y, x)
    return copy.bind(y, x, y, node.op.factor, node.accumulate)


@implements(ops.Add)
def _add(node: Node, y: Array, x: Array, addend: Array) -> Launch:
    return copy.bind(y, x, np.broadcast_to(addend, y.shape), 1.0, True)


@implements(ops.Reshape)
def _reshape(node: Node, y: Array, x: Array) -> Launch:
    return copy.bind(y.reshape(x.shape), x, x, 1.0, False)


@implements(ops.ReshapeBackward)
def _reshape_backward(node: Node, dx: Array, dy: Array) -> Launch:
    return copy.bind(dx, dy.reshape(dx.shape), dx, 1.0, node.accumulate)


@implements(ops.Narrow, writes_weight=True)
def _narrow(node: Node, y: Array, x: Array) -> Launch:
    return narrow.bind(y, x)


@implements(ops.Widen, weight=0)
def _widen(node: Node, y: Array, x: Array) -> Launch:
    return widen.bind(y, x)


@implements(ops.GetRows, weight=0)
def _get_rows(node: Node, y: Array, table: Array, rows: Array) -> Launch:
    return get_rows.bind(y, table.view(np.uint8), int(node.inputs[0].dtype), rows)


@implements(ops.GetRowsBackward)
def _get_rows_backward(node: Node[ops.GetRowsBackward], dtable: Array, dy: Array, rows: Array) -> Launch:
    return get_rows_backward.bind(dtable, dy, rows, node.op.first, tasks=vectors_in_a_row(dy))


@implements(ops.SetRows)
def _set_rows(node: Node, table: Array, x: Array, places: Array) -> Launch:
    return set_rows.bind(table, x, places, tasks=vectors_in_a_row(x))
