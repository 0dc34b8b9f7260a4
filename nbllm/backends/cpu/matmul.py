"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

A worker packs a panel of B's columns, transposing and decoding as needed, and that panel stays in the L2
cache while the rows of A pass by it. Each sum is made in one order, whichever worker makes it.
"""

from collections.abc import Sequence

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import kernel, subroutine
from nbllm.backends.cpu.integer_tile import GROUP, multiply_integers, round_activations, round_weights
from nbllm.backends.cpu.partition import CLAIMS, block_size, next_task, padded, share
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.tile import LINE, TILE_ROWS, copy_block, fill_block, multiply, transpose_block
from nbllm.backends.cpu.weights import F32, PAIR, read_block
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import BLOCK_TYPES, Array, DType, Shape
from nbllm.runtime.backend import Launch

BLOCK_ROWS = 172 * TILE_ROWS  # rows of A that share one packing of B
BLOCK_DEPTH = 576  # TILE_ROWS rows of A fill under half of a 32 KiB L1 cache
PANEL = padded(96)  # columns of B, which fill about half of a 512 KiB L2 cache
TASK_ROWS = 8 * TILE_ROWS
STRIP_ROWS = 8  # rows of B that are decoded at a time, into the L1 cache


@subroutine
def _pack_a(packed: Out, a: In, integers: bool) -> None:
    if integers:
        round_activations(packed, a)
    elif a.strides[1] == 4:
        copy_block(packed, a)
    else:
        transpose_block(packed, a.T)


@subroutine
def _pack_b(packed: Out, staging: Out, b: Bytes, dtype: int, p: int, j: int, transposed: bool) -> None:
    """Fills `packed` with B from row p and column j on."""
    depth, width = packed.shape
    stored, first, count = (b[j : j + width], p, depth) if transposed else (b[p : p + depth], j, width)
    rows = len(stored) if dtype == F32 else STRIP_ROWS
    for row in range(0, len(stored), rows):
        strip = read_block(staging, stored[row : row + rows], dtype, first, count)
        if transposed:
            transpose_block(packed[:, row:], strip)
        else:
            copy_block(packed[row:], strip)


@subroutine
def _multiply_panels(
    c: Out,
    addend: In,
    add: bool,
    a: In,
    b: Bytes,
    dtype: int,
    p: int,
    transpose_b: bool,
    integers: bool,
    packed: Out,
    staging: Out,
    claims: Out,
    worker: int,
) -> None:
    """One worker's part of c = a (m, k) · B[p : p + k]. A task is a few rows of one panel."""
    (m, k), panels = a.shape, (c.shape[1] + PANEL - 1) // PANEL
    rows = block_size(m, TILE_ROWS, max(TILE_ROWS, min(TASK_ROWS, m * panels // (8 * len(claims)))))
    strips, held = (m + rows - 1) // rows, -1
    while True:
        task = next_task(claims, worker, panels * strips)
        if task < 0:
            break
        i, j = task % strips * rows, task // strips * PANEL
        target, sums = c[i : i + rows, j : j + PANEL], addend[i:, j : j + PANEL]
        if j != held:
            held, width = j, target.shape[1]
            if width % WIDTH:  # leftovers in the idle lanes could be subnormal numbers, which are slow
                fill_block(packed[:k, width // WIDTH * WIDTH :][:, :WIDTH], 0.0)
            _pack_b(packed[:k, :width], staging, b, dtype, p, j, transpose_b)
            if integers:
                round_weights(packed[:k, :width])
        if integers:
            multiply_integers(target, a[i : i + rows], packed, sums, add)
        else:
            multiply(target, a[i : i + rows], packed, sums, add)


@kernel
def matmul(
    c: Out,
    addend: In,
    add: bool,
    a: In,
    b: Bytes,
    dtype: int,
    transpose_b: bool,
    integers: bool,
    packed_a: Out,
    claims: Out,
    packed_b: Scratch,
    staging: Scratch,
) -> None:
    """c (m, n) = a (m, k) · B (k, n), plus addend if `add`. `a` may be a transpose."""
    (m, k), workers = a.shape, len(claims)
    # Rows that are a multiple of 2 KiB apart compete for the same cache sets.
    packs_a = integers or a.strides[1] != 4 or (a.strides[0] % 2048 == 0 and c.shape[1] > 8 * PANEL)
    rows, depth = block_size(m, TILE_ROWS, BLOCK_ROWS), block_size(k, PAIR, BLOCK_DEPTH)
    for i in range(0, m, rows):
        for p in range(0, k, depth):
            c_block, given = c[i : i + rows], a[i : i + rows, p : p + depth]
            if packs_a:
                for part in prange(workers):
                    top, bottom = share(len(given), LINE, np.int64(part), workers)
                    _pack_a(packed_a[top:], given[top:bottom], integers)
            a_block: In = packed_a[: len(given), : given.shape[1]] if packs_a else given
            sums: In = c_block if p > 0 else addend[i : i + rows]
            fill_block(claims, 0.0)
            for worker in prange(workers):
                _multiply_panels(
                    c_block,
                    sums,
                    add or p > 0,
                    a_block,
                    b,
                    dtype,
                    p,
                    transpose_b,
                    integers,
                    packed_b[worker],
                    staging[worker],
                    claims,
                    worker,
                )


def matmul_scratch(_: object, workers: int) -> list[Shape]:
    return [
        (BLOCK_ROWS, BLOCK_DEPTH + LINE),  # an odd number of cache lines spreads rows over the sets
        (workers, CLAIMS),
        (workers, BLOCK_DEPTH, PANEL),
        (workers, STRIP_ROWS, BLOCK_DEPTH),
    ]


def bind_matmul(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType = DType.F32,
    transpose_b: bool = False,
    addend: Array | None = None,
    integers: bool = False,
) -> Launch:
    """`integers` allows them, where `b` is quantized and the depth is whole groups."""
    integers = integers and dtype in BLOCK_TYPES and a.shape[1] % GROUP == 0
    sums = (c, False) if addend is None else (addend, True)
    return matmul.bind(c, *sums, a, b.view(np.uint8), int(dtype), transpose_b, integers, *scratch)
