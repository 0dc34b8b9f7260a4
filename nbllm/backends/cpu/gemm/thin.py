"""Products with one thin side: an adapter's rank, or the few rows of a batch that is being generated.

The large operand is used so little that packing it would cost more than multiplying it. So it is read where
it lies, an element at a time, and the thin side lies across the lanes. The sums have the GEMM's order.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types

from nbllm.backends.cpu.compiler import address_of, by_address, kernel, subroutine, variant
from nbllm.backends.cpu.gemm.instructions import FMA
from nbllm.backends.cpu.gemm.packing import pack_float_a
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, LINE, fill_block, transpose_block
from nbllm.backends.cpu.partition import block_size, next_task, reshaped
from nbllm.backends.cpu.simd.primitives import FLOAT, INT32, INT64, MatrixValue, primitive
from nbllm.backends.cpu.simd.vector import Builder, Value, load, prefetch_line, store
from nbllm.backends.cpu.simd.weights import PAIR, read_block
from nbllm.backends.cpu.target import INSTRUCTION_SET, WIDTH
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, DType
from nbllm.runtime.backend import Launch

#: The longest side that counts as thin.
THIN = 32
LANES = FMA.lanes
#: The rows of the result in one task, where the large operand's depth lies along its rows or down them.
TASK_ROWS = 64
TRANSPOSED_TASK_ROWS = 256
#: The stored rows that are decoded at a time.
STRIP_ROWS = 16
#: How far ahead a tile asks for the rows of A.
ROWS_AHEAD = 8
#: The sums that fill half of the registers.
TILE_SUMS = {"avx512": 256, "avx2": 64, "neon": 64, "sse": 32}


def _tile_rows(columns: int) -> int:
    return min(8, TILE_SUMS[INSTRUCTION_SET] // columns)


class Layout(enum.Enum):
    """The layout that a loop may assume for a tile's part of A.

    The more it knows, the less an address costs.
    """

    ALONG_ROWS = enum.auto()  # the depth is adjacent in memory
    DOWN_COLUMNS = enum.auto()  # the rows are adjacent, and all of them exist
    ANY = enum.auto()


def _operands(build: Builder, layout: Layout, a: MatrixValue, rows: list[Value], b: MatrixValue) -> Operands:
    last = build.sub(a.shape[0], INT64(1))

    def fetch_next_rows(p: Value) -> None:
        for row in rows:
            prefetch_line(build, a.pointer(build.add(row, INT64(ROWS_AHEAD)), p, FLOAT), cache_level=2)

    def fetch_next_strip(p: Value) -> None:
        ahead = build.add(p, INT64(STRIP_ROWS))
        prefetch_line(build, a.pointer(rows[0], ahead, FLOAT, a.strides[1]), cache_level=2)

    if layout is Layout.DOWN_COLUMNS:
        a.strides[0] = INT64(4)
        return Operands(a, rows, b, INT64(0), fetch_next_strip)
    # At the bottom edge the last row stands in for the missing ones.
    existing = [build.select(build.icmp_signed("<", row, last), row, last) for row in rows]
    if layout is Layout.ALONG_ROWS:
        a.strides[1] = INT64(4)
        return Operands(a, existing, b, INT64(0), fetch_next_rows, own_registers=True)
    return Operands(a, existing, b, INT64(0))


def _tile_adder(layout: Layout, columns: int) -> Callable[..., None]:
    tile = RegisterTile(FMA, _tile_rows(columns), columns, unroll=LINE if layout is Layout.ALONG_ROWS else 1)

    @primitive(types.void)
    def add_tile(
        build: Builder, sums: MatrixValue, a: MatrixValue, b: MatrixValue, i: Value, start: Value, stop: Value
    ) -> None:
        b.strides[0] = INT64(4 * columns)
        words = ir.VectorType(INT32, columns)
        rows = [build.add(i, INT64(r)) for r in range(tile.rows)]
        places = [sums.pointer(row, INT64(0), words) for row in rows]
        initial = [build.load(place, align=4) for place in places]
        totals = tile.multiply(build, initial, _operands(build, layout, a, rows, b), start, stop)
        for place, total in zip(places, totals, strict=True):
            build.store(total, place, align=4)

    return add_tile


# Each variant of `_accumulate` has its own values of these.
ROWS = 0
add_along_rows: Any = None
add_down_columns: Any = None
add_any: Any = None


def _accumulate(sums: Out, a: In, b: In) -> None:
    """sums += a · b. `sums` has whole tiles, `b` has the tile's columns, and `a` may be a transpose."""
    m, depth = a.shape
    for i in range(0, m, ROWS):
        done = 0
        if a.strides[1] == 4:
            done = depth & -LINE
            add_along_rows(sums, a, b, i, 0, done)
        elif i + ROWS <= m:
            done = depth
            add_down_columns(sums, a, b, i, 0, done)
        if done < depth:
            add_any(sums, a, b, i, done, depth)


@functools.cache
def _accumulator(columns: int) -> Callable[..., None]:
    return variant(
        _accumulate,
        str(columns),
        ROWS=_tile_rows(columns),
        add_along_rows=_tile_adder(Layout.ALONG_ROWS, columns),
        add_down_columns=_tile_adder(Layout.DOWN_COLUMNS, columns),
        add_any=_tile_adder(Layout.ANY, columns),
    )


call_accumulate = by_address(_accumulate)


@subroutine
def _write(c: Out, addend: In, add: bool, c_is_transposed: bool, sums: In, spare: Out) -> None:
    """c = sums, plus addend if `add`."""
    if c_is_transposed:
        transpose_block(spare, sums[: len(c), : c.shape[1]])
        c = c.T
        addend = addend.T
        sums = spare
    for i in range(len(c)):
        for j in range(0, c.shape[1], WIDTH):
            store(c, i, j, load(sums, i, j) + load(addend, i, j) if add else load(sums, i, j))


@subroutine
def _do_tasks(
    c: Out,
    addend: In,
    add: bool,
    c_is_transposed: bool,
    large: Bytes,
    dtype: int,
    transposed: bool,
    thin: In,
    accumulate: int,
    sums: Out,
    staging: Out,
    claims: Out,
    worker: int,
) -> None:
    m = len(c)
    k = len(thin)
    limit = min(TRANSPOSED_TASK_ROWS if transposed else TASK_ROWS, m // len(claims) + 1)
    rows = block_size(m, PAIR, limit)
    depth = block_size(k, PAIR, BLOCK_DEPTH)
    while True:
        i = next_task(claims, worker, (m + rows - 1) // rows) * rows
        if i < 0:
            break
        target = c[i : i + rows]
        for p in range(0, k, depth):
            b = thin[p : p + depth]
            stored = large[p : p + depth] if transposed else large[i : i + rows]
            first, count = (i, len(target)) if transposed else (p, len(b))
            fill_block(sums[:rows], 0.0)
            for row in range(0, len(stored), STRIP_ROWS):
                strip = read_block(staging, stored[row : row + STRIP_ROWS], dtype, first, count)
                if transposed:
                    call_accumulate(accumulate, sums, strip.T, b[row:])
                else:
                    call_accumulate(accumulate, sums[row:], strip, b)
            earlier: In = target if p > 0 else addend[i : i + rows]
            _write(target, earlier, add or p > 0, c_is_transposed, sums, staging)


@kernel
def thin_product(
    c: Out,
    addend: In,
    add: bool,
    c_is_transposed: bool,
    large: Bytes,
    dtype: int,
    transposed: bool,
    thin: In,
    accumulate: int,
    packed: Out,
    claims: Out,
    sums: Scratch,
    staging: Scratch,
) -> None:
    """c (m, n) = A (m, k) · thin (k, n), plus addend if `add`. `large` is A, or Aᵀ if `transposed`.

    If `c_is_transposed`, `c` and `addend` are transposes.
    """
    if thin.shape[1] % LANES:  # leftovers in the idle lanes could be subnormal numbers, which are slow
        fill_block(packed, 0.0)
    pack_float_a(packed, thin)
    fill_block(claims, 0.0)
    for worker in prange(len(claims)):
        _do_tasks(
            c,
            addend,
            add,
            c_is_transposed,
            large,
            dtype,
            transposed,
            packed,
            accumulate,
            sums[worker],
            staging[worker],
            claims,
            worker,
        )


def _bind(
    c: Array,
    addend: Array | None,
    c_is_transposed: bool,
    large: Array,
    dtype: DType,
    transposed: bool,
    thin: Array,
    scratch: Sequence[Array],
) -> Launch:
    """Binds a thin product on the GEMM's scratch, whose packed A must hold THIN columns of the depth."""
    packed_a, claims, packed_b, staging = scratch
    columns = -(-thin.shape[1] // LANES) * LANES
    return thin_product.bind(
        c,
        c if addend is None else addend,
        addend is not None,
        c_is_transposed,
        large.view(np.uint8),
        int(dtype),
        transposed,
        thin,
        address_of(_accumulator(columns)),
        reshaped(packed_a[None], len(thin), columns)[0],
        claims,
        reshaped(staging, TRANSPOSED_TASK_ROWS, columns),
        reshaped(packed_b, THIN, BLOCK_DEPTH + LANES),
    )


def bind_few_columns(c: Array, a: Array, b: Array, scratch: Sequence[Array], addend: Array | None) -> Launch:
    """c = a · b + addend, in float32. Either operand may be a transpose."""
    transposed = a.strides[1] != 4
    return _bind(c, addend, False, a.T if transposed else a, DType.F32, transposed, b, scratch)


def bind_few_rows(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType,
    transpose_b: bool,
    addend: Array | None,
) -> Launch:
    """c = a · B + addend, computed as cᵀ = Bᵀ · aᵀ."""
    return _bind(c.T, None if addend is None else addend.T, True, b, dtype, not transpose_b, a.T, scratch)
