"""The products of all the experts of a layer, as one stage.

Only a step itself knows how many rows each expert has. So the experts' costs are laid end to end, and a task
is an equal stretch of that line. It chooses each expert's kernel, and packs the weight by itself.
"""

import math
from collections.abc import Sequence

import numpy as np

from nbllm.backends.cpu.compiler import address_of, inline, subroutine
from nbllm.backends.cpu.gemm.choice import micro_kernel_of
from nbllm.backends.cpu.gemm.matmul import TASK_ROWS, multiply_by_strips
from nbllm.backends.cpu.gemm.matvec import MOST_TOKENS, call_dot, call_quantize, dot_for
from nbllm.backends.cpu.gemm.micro_kernels import FLOAT32
from nbllm.backends.cpu.gemm.packing import (
    PACKED_WORDS,
    PANEL,
    PIECE,
    bind_packing_of_a,
    call_pack_a,
    pack_float_a,
    pack_panel,
    staging_for_a,
    staging_for_b,
)
from nbllm.backends.cpu.gemm.thin import (
    MOST_TILE_ROWS,
    THIN,
    accumulator,
    call_accumulate,
    in_lanes,
    write_sums,
)
from nbllm.backends.cpu.gemm.tile import fill_block
from nbllm.backends.cpu.partition import block_size, reshaped, share
from nbllm.backends.cpu.simd.weights import viewed_as, with_shape
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.team import LOTS_PER_THREAD
from nbllm.backends.signatures import Bytes, In, Ints, Out, Scratch
from nbllm.dtypes import BLOCK_TYPES, Array, DType, Shape
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: The rows of A that a task packs at a time, where they are not packed beforehand.
PACKED_ROWS = 24 * TASK_ROWS
#: Packing a weight costs as much as multiplying it by about so many rows.
QUANTIZED_PACKING_ROWS = 96
FLOAT_PACKING_ROWS = 16
#: An expert's rows are cut into bands, so that a panel of a band is at most this part of a worker's share.
#: But each band packs the weight again, so fewer rows are not cut.
LARGEST_PART = 4
LEAST_BAND_ROWS = 2 * QUANTIZED_PACKING_ROWS


@inline
def _bands(bounds: Ints, expert: int, band_rows: int) -> int:
    routes = int(bounds[expert + 1] - bounds[expert])
    return min(routes, 1) if routes <= band_rows else (routes + band_rows - 1) // band_rows


@subroutine
def _thin_product(
    c: Out, addend: In, add: bool, a: In, thin: In, accumulate: int, packed: Out, sums: Out
) -> None:
    if (
        thin.shape[1] < packed.shape[1]
    ):  # leftovers in the idle lanes could be subnormal numbers, which are slow
        fill_block(packed[: len(thin)], 0.0)
    for p in range(0, len(thin), len(packed)):
        depth = slice(p, p + len(packed))
        pack_float_a(packed, sums, thin[depth])
        for i in range(0, len(c), len(sums)):
            rows = slice(i, i + len(sums))
            fill_block(sums[: len(c) - i + MOST_TILE_ROWS], 0.0)
            call_accumulate(accumulate, sums, a[rows, depth], packed)
            earlier: In = c[rows] if p > 0 else addend[rows]
            write_sums(c[rows], earlier, add or p > 0, False, sums, sums)


@subroutine
def _packed_product(
    c: Out,
    addend: In,
    add: bool,
    a: In,
    b: Bytes,
    dtype: int,
    transposed: bool,
    left: int,
    pack_a: int,
    pack_b: int,
    multiply: int,
    depth: int,
    piece_words: int,
    packed_a: Scratch,
    panel: Out,
    staging_a: Out,
    staging_b: Out,
) -> None:
    """Computes c from the column `left` on. Without `pack_a`, `packed_a` has every block of the depth."""
    nothing = panel[:0]
    for i in range(0, len(a), packed_a.shape[1]):
        rows = slice(i, i + packed_a.shape[1])
        for p in range(0, a.shape[1], depth):
            given = a[rows, p : p + depth]
            end = p + given.shape[1]
            space = packed_a[0 if pack_a else p // depth]
            if pack_a:
                call_pack_a(pack_a, space, staging_a, given)
            packed = with_shape(space, len(given), given.shape[1], PACKED_WORDS)
            earlier: In = c[rows] if p > 0 else addend[rows]
            for j in range(left, c.shape[1], PANEL):
                target = c[rows, j : j + PANEL]
                width = target.shape[1]
                pack_panel(pack_b, piece_words, panel, staging_b, b, dtype, p, end, j, width, transposed)
                sums = earlier[:, j:]
                multiply_by_strips(
                    multiply, target, packed, panel, sums, add or p > 0, nothing, nothing, panel, nothing
                )


@kernel
def expert_products(
    tasks: range,
    worker: int,
    all_c: Out,
    all_addends: In,
    add: bool,
    all_a: In,
    all_b: Bytes,
    dtype: int,
    transposed: bool,
    bounds: Ints,
    sums_routes: bool,
    band_rows: int,
    packing_rows: int,
    task_count: int,
    accumulate: int,
    quantize: int,
    dot: int,
    pack_a: int,
    pack_b: int,
    multiply: int,
    depth: int,
    piece_words: int,
    packed_a: Scratch,
    packed_b: Scratch,
    staging_a: Scratch,
    staging_b: Scratch,
) -> None:
    """c = a · B, plus the addend if `add`, for each expert that has routes.

    The routes are rows of c and a, and the expert has its own rows of b. With `sums_routes`, they are the
    depth, and the expert has its own rows of c. An address of zero rules out its kernel.
    """
    panel = packed_b[worker]
    staging = staging_b[worker]
    experts = len(bounds) - 1
    total = int(bounds[experts])
    for expert in range(experts):
        total += packing_rows * _bands(bounds, expert, band_rows)
    passed = 0
    for expert in range(experts):
        bands = _bands(bounds, expert, band_rows)
        for band in range(bands):
            start = 0
            stop = int(bounds[expert + 1] - bounds[expert])
            if bands > 1:  # every task comes by here for every expert, and a division is slow
                start, stop = share(stop, 1, band, bands)
            cost = (stop - start + packing_rows) * task_count
            begin = max(0, total * tasks.start - passed)
            end = min(cost, total * tasks.stop - passed)
            passed += cost
            if begin >= end:
                continue
            routes = slice(bounds[expert] + start, bounds[expert] + stop)
            top, bottom = share(len(all_c) if sums_routes else len(all_b), 1, expert, experts)
            own = slice(top, bottom) if sums_routes else routes
            c = all_c[own]
            addend = all_addends[own]
            a = all_a[:, routes] if sums_routes else all_a[routes]
            b = all_b[routes] if sums_routes else all_b[top:bottom]
            size, unit = (len(c), MOST_TILE_ROWS) if accumulate else (c.shape[1], PANEL)
            left = share(size, unit, begin, cost)[0]
            right = share(size, unit, end, cost)[0]
            if left == right:
                continue
            part = slice(left, right)
            if accumulate:
                thin: In = viewed_as(b, np.float32).T if transposed else viewed_as(b, np.float32)
                _thin_product(c[part], addend[part], add, a[part], thin, accumulate, panel, staging_a[worker])
            elif dot and len(a) <= MOST_TOKENS:
                x: In = a
                if quantize:
                    codes = with_shape(panel, len(a), a.shape[1], a.shape[1])
                    call_quantize(quantize, codes, a)
                    x = codes
                call_dot(dot, c[:, part], addend[:, part], add, x, b[part], dtype, staging)
            else:
                packed = packed_a[worker : worker + 1] if pack_a else packed_a[:, routes.start :]
                _packed_product(
                    c[:, :right],
                    addend,
                    add,
                    a,
                    b,
                    dtype,
                    transposed,
                    left,
                    pack_a,
                    pack_b,
                    multiply,
                    depth,
                    piece_words,
                    packed,
                    panel,
                    staging_a[worker],
                    staging,
                )


def experts_scratch(
    rows: int, sides: Shape, dtype: DType, products: Products, workers: int, sums_routes: bool = False
) -> list[Shape]:
    """`sides` are the depth and the columns of the product, and `rows` are those of A."""
    depth, columns = sides
    if sums_routes:
        packed_a = workers, PACKED_ROWS, PACKED_WORDS
    elif columns <= THIN and dtype is DType.F32:
        packed_a = 1, 1, 1
    else:
        blocks = len(micro_kernel_of(sides, dtype, products).depth_blocks(depth))
        packed_a = blocks, rows + TASK_ROWS, PACKED_WORDS  # the last tile reads past the last row
    return [packed_a, (workers, PACKED_WORDS, PANEL), (workers, THIN, PACKED_WORDS)]


def bind_experts(
    c: Array,
    a: Array,
    b: Array,
    bounds: Array,
    scratch: Sequence[Array],
    dtype: DType,
    transpose_b: bool,
    addend: Array | None,
    products: Products,
    sums_routes: bool = False,
) -> Launch:
    packed_a, packed_b, staging = scratch
    experts = len(bounds) - 1
    workers = len(staging)
    n = c.shape[1]
    k = a.shape[1]
    routes = k if sums_routes else len(a)
    micro = micro_kernel_of((n, len(c) // experts if sums_routes else k), dtype, products)
    launches = []
    band_rows = max(LEAST_BAND_ROWS, routes * math.ceil(n / PANEL) // (LARGEST_PART * workers))
    staging_a = staging_for_a(staging)
    if n <= THIN and dtype is DType.F32:
        addresses = [address_of(accumulator(in_lanes(n))), 0, 0, 0, 0, 0]
        packed_b = reshaped(packed_b, FLOAT32.most_depth, in_lanes(n))
        staging_a = reshaped(staging, PACKED_ROWS, in_lanes(n))
    else:
        has_dot = transpose_b and MOST_TOKENS * k <= packed_b[0].size
        for_few = dot_for(dtype, k, products) if has_dot else (0, 0)
        pack_a = address_of(micro.pack_a) if sums_routes else 0
        addresses = [0, *for_few, pack_a, address_of(micro.pack_b), address_of(micro.multiply)]
        for packed, block in () if sums_routes else zip(packed_a, micro.depth_blocks(k), strict=True):
            launches.append(bind_packing_of_a(packed, a[:, block.start : block.stop], micro.pack_a, staging))
    if sums_routes:  # bands would add to the same rows
        band_rows = routes
    tasks = LOTS_PER_THREAD * workers
    product = expert_products.bind(
        c,
        c if addend is None else addend,
        addend is not None,
        a,
        b.view(np.uint8),
        int(dtype),
        transpose_b,
        bounds,
        sums_routes,
        band_rows,
        QUANTIZED_PACKING_ROWS if dtype in BLOCK_TYPES else FLOAT_PACKING_ROWS,
        tasks,
        *addresses,
        micro.most_depth if sums_routes else block_size(k, micro.depth_unit, micro.most_depth),
        micro.words(PIECE),
        packed_a,
        packed_b,
        staging_a,
        staging_for_b(staging, transpose_b),
        tasks=tasks,
    )
    return in_turn([*launches, product])
