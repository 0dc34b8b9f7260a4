"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

Each worker owns a rectangle of the result. It packs a block of B, transposing and decoding as needed, and
that block stays in the L2 cache while the rows of A pass by it.
"""

from collections.abc import Sequence

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, inline, kernel, subroutine
from nbllm.backends.cpu.matvec import bind_matvec
from nbllm.backends.cpu.partition import block_size, padded, share
from nbllm.backends.cpu.tile import TILE_ROWS, copy_block, multiply, transpose_block
from nbllm.backends.cpu.weights import PAIR, read_block
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, DType, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

BLOCK_ROWS = 86 * TILE_ROWS  # a window of 512 tokens is one block, so its weights are packed once
BLOCK_DEPTH = 576  # TILE_ROWS rows of A fill under half of a 32 KiB L1 cache
BLOCK_COLUMNS = padded(96)  # a block of B fills about half of a 512 KiB L2 cache
COLUMN_UNIT = padded(PAIR)  # whole vectors, and whole pairs of runs of a block type
STRIP_ROWS = 16  # rows of B that are decoded at a time


@subroutine
def _pack_b(packed: Out, staging: Out, b: Bytes, dtype: int, first: int, count: int, transpose: bool) -> None:
    for row in range(0, b.shape[0], STRIP_ROWS):
        strip = read_block(staging, b[row : row + STRIP_ROWS], dtype, first, count)
        if transpose:
            transpose_block(packed[:, row:], strip)
        else:
            copy_block(packed[row:], strip)


@inline
def _row_parts(m: int, n: int, workers: int) -> int:
    """The rows in the grid of workers that gives the squarest rectangles, and so the least packing."""
    best = 1
    for parts in range(2, workers + 1):
        if workers % parts == 0 and m / parts + n * parts / workers < m / best + n * best / workers:
            best = parts
    return best


@kernel
def matmul(
    c: Out,
    addend: In,
    a: In,
    b: Bytes,
    dtype: int,
    transpose_a: bool,
    transpose_b: bool,
    add: bool,
    packed_a: Scratch,
    packed_b: Scratch,
    staging: Scratch,
) -> None:
    """c (m, n) = a (m, k) · b (k, n), plus addend if `add`. A transposed operand is stored the other way."""
    m, n = c.shape
    k = a.shape[0] if transpose_a else a.shape[1]
    workers = packed_a.shape[0]
    row_parts = _row_parts(m, n, workers)
    column_parts = workers // row_parts
    for index in prange(workers):
        worker = np.int64(index)
        top, bottom = share(m, TILE_ROWS, worker // column_parts, row_parts)
        left, right = share(n, COLUMN_UNIT, worker % column_parts, column_parts)
        rows, depth = block_size(bottom - top, TILE_ROWS, BLOCK_ROWS), block_size(k, PAIR, BLOCK_DEPTH)
        for i in range(top, bottom, rows):
            i_end = min(i + rows, bottom)
            for p in range(0, k, depth):
                p_end = min(p + depth, k)
                a_block: In = packed_a[worker, : i_end - i, : p_end - p]
                if transpose_a:
                    transpose_block(packed_a[worker], a[p:p_end, i:i_end])
                elif a.strides[0] % 2048 == 0 and right - left > 4 * BLOCK_COLUMNS:
                    # Rows at such a stride compete for the same cache sets.
                    copy_block(packed_a[worker], a[i:i_end, p:p_end])
                else:
                    a_block = a[i:i_end, p:p_end]
                for j in range(left, right, BLOCK_COLUMNS):
                    j_end = min(j + BLOCK_COLUMNS, right)
                    if transpose_b:
                        _pack_b(packed_b[worker], staging[worker], b[j:j_end], dtype, p, p_end - p, True)
                    else:
                        _pack_b(packed_b[worker], staging[worker], b[p:p_end], dtype, j, j_end - j, False)
                    c_block = c[i:i_end, j:j_end]
                    sums: In = c_block if p > 0 else addend[i:i_end, j:j_end]
                    multiply(c_block, a_block, packed_b[worker], sums, add or p > 0)


def matmul_scratch(_: object, workers: int) -> list[Shape]:
    return [
        (workers, BLOCK_ROWS, BLOCK_DEPTH + 16),  # an odd number of cache lines spreads rows over the sets
        (workers, BLOCK_DEPTH, BLOCK_COLUMNS),
        (workers, STRIP_ROWS, BLOCK_DEPTH),
    ]


def bind_matmul(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType = DType.F32,
    transpose_a: bool = False,
    transpose_b: bool = False,
    addend: Array | None = None,
) -> Launch:
    add = addend is not None
    return matmul.bind(
        c,
        c if addend is None else addend,
        a,
        b.view(np.uint8),
        int(dtype),
        transpose_a,
        transpose_b,
        add,
        *scratch,
    )


def bind_linear(
    y: Array, x: Array, weight: Array, scratch: Sequence[Array], dtype: DType, addend: Array | None
) -> Launch:
    return bind_matmul(y, x, weight, scratch, dtype, transpose_b=True, addend=addend)


@implements(ops.Linear, matmul_scratch, weight=1)
def _linear(node: Node, y: Array, x: Array, weight: Array, *rest: Array) -> Launch:
    addend, scratch = (np.broadcast_to(rest[0], y.shape), rest[1:]) if node.inputs[2:] else (None, rest)
    return (bind_matvec if len(y) == 1 else bind_linear)(y, x, weight, scratch, node.inputs[1].dtype, addend)


@implements(ops.LinearBackwardInput, matmul_scratch, weight=1)
def _linear_backward_input(node: Node, dx: Array, dy: Array, weight: Array, *scratch: Array) -> Launch:
    return bind_matmul(dx, dy, weight, scratch, node.inputs[1].dtype, addend=dx if node.accumulate else None)


@implements(ops.LinearBackwardWeight, matmul_scratch)
def _linear_backward_weight(node: Node, dweight: Array, dy: Array, x: Array, *scratch: Array) -> Launch:
    return bind_matmul(dweight, dy, x, scratch, transpose_a=True, addend=dweight if node.accumulate else None)
