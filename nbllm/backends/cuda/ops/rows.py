"""Moving rows about: zeroing, copying, adding, casting, and the embedding."""

from numpy import int32

from nbllm.backends.cuda.access import (
    bind_copy,
    load_value,
    store_value,
)
from nbllm.backends.cuda.arguments import Matrix, OutMatrix
from nbllm.backends.cuda.compiler import THREADS, hardware, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.sweep import Entry, Sweep
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import read_one
from nbllm.backends.registry import every_tensor
from nbllm.backends.signatures import Bytes, In, Ints, Out, Table
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def zero(table: Table) -> None:
    """Zeroes every tensor of a sweep, in whole words."""
    words = table[cuda.blockIdx.y, 0]
    target = hardware.at_address(table[cuda.blockIdx.y, 1], words, int32)
    for j in range(cuda.blockIdx.x * THREADS + cuda.threadIdx.x, words, cuda.gridDim.x * THREADS):
        target[j] = 0


@kernel
def get_rows(y: OutMatrix, table: Bytes, dtype: int, rows: Ints) -> None:
    """y (T, C) = table (V, C) at rows (T)."""
    for t in range(cuda.blockIdx.x, y.rows, cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.columns, THREADS):
            store_value(y, t, j, read_one(table, dtype, rows[t], j, y.columns))


@kernel
def get_rows_backward(dtable: Out, dy: Matrix, rows: Ints, first: int) -> None:
    """dtable[rows] += dy. A row that is named several times is summed in no fixed order."""
    for t in range(cuda.blockIdx.x, dy.rows, cuda.gridDim.x):
        row = rows[t] - first
        if 0 <= row < len(dtable):
            for j in range(cuda.threadIdx.x, dy.columns, THREADS):
                cuda.atomic.add(dtable, (row, j), load_value(dy, t, j))


@kernel
def set_rows(table: Out, x: In, places: Ints) -> None:
    for t in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, x.shape[1], THREADS):
            table[places[t], j] = x[t, j]


def bind_zero(y: CardArray) -> Launch:
    return Sweep(zero, [Entry([], [y.as_words()])])


@implements(ops.Zero, narrow=every_tensor)
def _zero(node: Node, y: CardArray) -> Launch:
    return bind_zero(y)


@implements(ops.Copy, narrow=every_tensor)
def _copy(node: Node[ops.Copy], y: CardArray, x: CardArray) -> Launch:
    return bind_copy(y, x, y if node.accumulate else None, node.op.factor)


@implements(ops.Add, narrow=every_tensor)
def _add(node: Node, y: CardArray, x: CardArray, addend: CardArray) -> Launch:
    return bind_copy(y, x, addend.broadcast(y.rows))


@implements(ops.Reshape)
def _reshape(node: Node, y: CardArray, x: CardArray) -> Launch:
    return bind_copy(y.reshape(x.shape), x)


@implements(ops.ReshapeBackward)
def _reshape_backward(node: Node, dx: CardArray, dy: CardArray) -> Launch:
    return bind_copy(dx, dy.reshape(dx.shape), dx if node.accumulate else None)


@implements(ops.Narrow, writes_weight=True)
@implements(ops.Widen, weight=0)
def _cast(node: Node, y: CardArray, x: CardArray) -> Launch:
    return bind_copy(y, x)


@implements(ops.GetRows, weight=0, narrow=every_tensor)
def _get_rows(node: Node, y: CardArray, table: CardArray, rows: CardArray) -> Launch:
    return get_rows.bind_rows(y.rows, y, table.as_bytes(), int(table.dtype), rows)


@implements(ops.GetRowsBackward, narrow=lambda _: [1])
def _get_rows_backward(
    node: Node[ops.GetRowsBackward], dtable: CardArray, dy: CardArray, rows: CardArray
) -> Launch:
    return get_rows_backward.bind_rows(dy.rows, dtable, dy, rows, node.op.first)


@implements(ops.SetRows)
def _set_rows(node: Node, table: CardArray, x: CardArray, places: CardArray) -> Launch:
    return set_rows.bind_rows(x.rows, table, x, places)
