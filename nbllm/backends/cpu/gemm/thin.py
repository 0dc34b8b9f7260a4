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
from numba import types

from nbllm.backends.cpu.compiler import address_of, by_address, subroutine, variant
from nbllm.backends.cpu.gemm.instructions import FMA
from nbllm.backends.cpu.gemm.packing import bind_packing_of_a, pack_float_a
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, LINE, fill_block, transpose_block, zero
from nbllm.backends.cpu.partition import block_size, reshaped
from nbllm.backends.cpu.simd.primitives import FLOAT, INT32, INT64, MatrixValue, primitive
from nbllm.backends.cpu.simd.vector import Builder, Value, load, prefetch_line, store
from nbllm.backends.cpu.simd.weights import PAIR, read_block
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import INSTRUCTION_SET, WIDTH
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, DType
from nbllm.runtime.backend import Launch

#: The longest side that counts as thin.
THIN = 32
LANES = FMA.lanes
#: The rows of the result that are summed at a time, by how the large operand's depth lies in memory.
ROWS_ALONG_ROWS = 64
ROWS_DOWN_COLUMNS = 256
MOST_TILE_ROWS = 8
#: The stored rows that are decoded at a time.
STRIP_ROWS = 16
#: How far ahead a tile asks for the rows of A.
ROWS_AHEAD = 8
#: The sums that fill half of the registers.
TILE_SUMS = {"avx512": 256, "avx2": 64, "neon": 64, "sse": 32}


def _tile_rows(columns: int) -> int:
    return min(MOST_TILE_ROWS, TILE_SUMS[INSTRUCTION_SET] // columns)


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
def accumulator(columns: int) -> Callable[..., None]:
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
def write_sums(c: Out, addend: In, add: bool, c_is_transposed: bool, sums: In, spare: Out) -> None:
    """c = sums, plus addend if `add`."""
    if c_is_transposed:
        transpose_block(spare, sums[: len(c), : c.shape[1]])
        c = c.T
        addend = addend.T
        sums = spare
    for i in range(len(c)):
        for j in range(0, c.shape[1], WIDTH):
            store(c, i, j, load(sums, i, j) + load(addend, i, j) if add else load(sums, i, j))


@kernel
def thin_product(
    tasks: range,
    worker: int,
    c: Out,
    addend: In,
    add: bool,
    c_is_transposed: bool,
    large: Bytes,
    dtype: int,
    transposed: bool,
    thin: In,
    accumulate: int,
    task_rows: int,
    depth: int,
    all_sums: Scratch,
    all_staging: Scratch,
) -> None:
    """c (m, n) = A (m, k) · thin (k, n), plus addend if `add`. `large` is A, or Aᵀ if `transposed`.

    If `c_is_transposed`, `c` and `addend` are transposes.
    """
    sums = all_sums[worker]
    staging = all_staging[worker]
    end = min(len(c), tasks.stop * task_rows)
    for i in range(tasks.start * task_rows, end, len(sums)):
        rows = slice(i, min(end, i + len(sums)))
        target = c[rows]
        for p in range(0, len(thin), depth):
            b = thin[p : p + depth]
            stored = large[p : p + depth] if transposed else large[rows]
            first, count = (i, len(target)) if transposed else (p, len(b))
            fill_block(sums[: len(target) + MOST_TILE_ROWS], 0.0)
            for row in range(0, len(stored), STRIP_ROWS):
                strip = read_block(staging, stored[row : row + STRIP_ROWS], dtype, first, count)
                if transposed:
                    call_accumulate(accumulate, sums, strip.T, b[row:])
                else:
                    call_accumulate(accumulate, sums[row:], strip, b)
            earlier: In = target if p > 0 else addend[rows]
            write_sums(target, earlier, add or p > 0, c_is_transposed, sums, staging)


def in_lanes(columns: int) -> int:
    return -(-columns // LANES) * LANES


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
    """Binds a thin product on the GEMM's scratch, whose panels must hold THIN columns of the depth."""
    _, panels, staging = scratch
    columns = in_lanes(thin.shape[1])
    launches: list[Launch] = []
    if thin.shape[1] < columns or not thin.flags.c_contiguous:
        packed = reshaped(panels[None], len(thin), columns)[0]
        if thin.shape[1] < columns:  # leftovers in the idle lanes could be subnormal numbers, which are slow
            launches.append(zero.bind(packed))
        launches.append(bind_packing_of_a(packed, thin, pack_float_a, staging))
        thin = packed
    task_rows = PAIR if transposed else MOST_TILE_ROWS
    product = thin_product.bind(
        c,
        c if addend is None else addend,
        addend is not None,
        c_is_transposed,
        large.view(np.uint8),
        int(dtype),
        transposed,
        thin,
        address_of(accumulator(columns)),
        task_rows,
        block_size(len(thin), PAIR, BLOCK_DEPTH),
        reshaped(staging[:, THIN:], ROWS_DOWN_COLUMNS if transposed else ROWS_ALONG_ROWS, columns),
        staging[:, :THIN],
        tasks=-(-len(c) // task_rows),
    )
    return in_turn([*launches, product])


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
