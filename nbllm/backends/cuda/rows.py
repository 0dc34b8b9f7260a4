"""Moving rows about: zeroing, copying, adding, rounding, and the embedding. A block takes a row at a time."""

from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import bits_of, bitwise, decode, read_one
from nbllm.backends.signatures import Bytes, Halves, In, Ints, Out, OutHalves
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def zero(y: Out) -> None:
    for i in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            y[i, j] = ZERO


@kernel
def copy(y: Out, x: In, addend: In, factor: float, add: bool) -> None:
    for i in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            y[i, j] = x[i, j] * factor + (addend[i, j] if add else ZERO)


@kernel
def narrow(y: OutHalves, x: In) -> None:
    for i in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, x.shape[1], THREADS):
            y[i, j] = bitwise.nearest_bf16(bits_of(x[i, j]))


@kernel
def widen(y: Out, x: Halves) -> None:
    for i in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            y[i, j] = decode.decode_bf16(x[i, j])


@kernel
def get_rows(y: Out, table: Bytes, dtype: int, rows: Ints) -> None:
    """y (T, C) = table (V, C) at rows (T)."""
    for t in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            y[t, j] = read_one(table, dtype, rows[t], j, y.shape[1])


@kernel
def get_rows_backward(dtable: Out, dy: In, rows: Ints, first: int) -> None:
    """A row that is named several times is summed in no fixed order."""
    for t in range(cuda.blockIdx.x, dy.shape[0], cuda.gridDim.x):
        row = rows[t] - first
        if 0 <= row < len(dtable):
            for j in range(cuda.threadIdx.x, dy.shape[1], THREADS):
                cuda.atomic.add(dtable, (row, j), dy[t, j])


@kernel
def set_rows(table: Out, x: In, places: Ints) -> None:
    for t in range(cuda.blockIdx.x, x.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, x.shape[1], THREADS):
            table[places[t], j] = x[t, j]


@implements(ops.Zero)
def _zero(node: Node, y: CardArray) -> Launch:
    return zero.bind_rows(y.rows, y.as_matrix())


@implements(ops.Copy)
def _copy(node: Node[ops.Copy], y: CardArray, x: CardArray) -> Launch:
    return copy.bind_rows(
        y.rows, y.as_matrix(), x.as_matrix(), y.as_matrix(), node.op.factor, node.accumulate
    )


@implements(ops.Add)
def _add(node: Node, y: CardArray, x: CardArray, addend: CardArray) -> Launch:
    return copy.bind_rows(y.rows, y, x, addend.broadcast(y.rows), 1.0, True)


@implements(ops.Reshape)
def _reshape(node: Node, y: CardArray, x: CardArray) -> Launch:
    return copy.bind_rows(x.rows, y.reshape(x.shape), x, x, 1.0, False)


@implements(ops.ReshapeBackward)
def _reshape_backward(node: Node, dx: CardArray, dy: CardArray) -> Launch:
    return copy.bind_rows(dx.rows, dx, dy.reshape(dx.shape), dx, 1.0, node.accumulate)


@implements(ops.Narrow, writes_weight=True)
def _narrow(node: Node, y: CardArray, x: CardArray) -> Launch:
    return narrow.bind_rows(x.rows, y, x)


@implements(ops.Widen, weight=0)
def _widen(node: Node, y: CardArray, x: CardArray) -> Launch:
    return widen.bind_rows(y.rows, y, x)


@implements(ops.GetRows, weight=0)
def _get_rows(node: Node, y: CardArray, table: CardArray, rows: CardArray) -> Launch:
    return get_rows.bind_rows(y.rows, y, table.as_bytes(), int(node.inputs[0].dtype), rows)


@implements(ops.GetRowsBackward)
def _get_rows_backward(
    node: Node[ops.GetRowsBackward], dtable: CardArray, dy: CardArray, rows: CardArray
) -> Launch:
    return get_rows_backward.bind_rows(dy.rows, dtable, dy, rows, node.op.first)


@implements(ops.SetRows)
def _set_rows(node: Node, table: CardArray, x: CardArray, places: CardArray) -> Launch:
    return set_rows.bind_rows(x.rows, table, x, places)
