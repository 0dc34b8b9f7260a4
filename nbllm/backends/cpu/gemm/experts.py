"""The products of all the experts of a layer, as one stage.

Only a step itself knows how many rows each expert has. So a task is a part of one expert's product, for which
it chooses the kernel and packs the weight by itself.
"""

import math
from collections.abc import Sequence

import numpy as np

from nbllm.backends.cpu.compiler import address_of, inline, subroutine
from nbllm.backends.cpu.gemm.matmul import TASK_ROWS, micro_kernel_of, multiply_by_strips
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
from nbllm.backends.signatures import Bytes, In, Ints, Out, Scratch
from nbllm.dtypes import Array, DType, Shape
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: The rows of A that a task packs at a time, where they are not packed beforehand.
PACKED_ROWS = 24 * TASK_ROWS
TASKS_PER_WORKER = 16
#: A task takes at most this part of a worker's share. But it has at least so many rows, to repay its packing.
LARGEST_PART = 4
LEAST_ROWS = 8 * TASK_ROWS


@inline
def _find_slot(bounds: Ints, slot: int, most_rows: int) -> tuple[int, int, int]:
    """Gives a slot's expert and routes. An expert has a slot for every `most_rows` of its routes."""
    for expert in range(len(bounds) - 1):
        routes = bounds[expert + 1] - bounds[expert]
        if routes > 0:
            slots = 1 if routes <= most_rows else (routes + most_rows - 1) // most_rows
            if slot < slots:
                start, stop = share(routes, 1, slot, slots)
                return expert, bounds[expert] + start, bounds[expert] + stop
            slot -= slots
    return 0, 0, 0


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
    most_rows: int,
    parts: int,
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
    depth, and the expert has its own rows of c. An address of zero rules out its kernel. Without
    `pack_a`, `packed_a` has every block of the depth already.
    """
    panel = packed_b[worker]
    staging = staging_b[worker]
    nothing = panel[:0]
    for task in tasks:
        slot, part = divmod(task, parts)
        expert, start, stop = _find_slot(bounds, slot, most_rows)
        if start == stop:
            continue
        top, bottom = share(len(all_c) if sums_routes else len(all_b), 1, expert, len(bounds) - 1)
        own = slice(top, bottom) if sums_routes else slice(start, stop)
        c = all_c[own]
        addend = all_addends[own]
        a = all_a[:, start:stop] if sums_routes else all_a[start:stop]
        b = all_b[start:stop] if sums_routes else all_b[top:bottom]
        if accumulate:
            first, last = share(len(c), MOST_TILE_ROWS, part, parts)
            own = slice(first, last)
            thin: In = viewed_as(b, np.float32).T if transposed else viewed_as(b, np.float32)
            if first < last:
                _thin_product(c[own], addend[own], add, a[own], thin, accumulate, panel, staging_a[worker])
            continue
        left, right = share(c.shape[1], PANEL, part, parts)
        if dot and len(a) <= MOST_TOKENS:
            x: In = a
            if quantize:
                codes = with_shape(panel, len(a), a.shape[1], a.shape[1])
                call_quantize(quantize, codes, a)
                x = codes
            call_dot(dot, c[:, left:], addend[:, left:], add, x, b[left:right], dtype, staging)
            continue
        for i in range(0, len(a), packed_a.shape[1]):
            rows = slice(i, i + packed_a.shape[1])
            for p in range(0, a.shape[1], depth):
                given = a[rows, p : p + depth]
                end = p + given.shape[1]
                space = packed_a[worker] if pack_a else packed_a[p // depth, start + i :]
                if pack_a:
                    call_pack_a(pack_a, space, staging_a[worker], given)
                packed = with_shape(space, len(given), given.shape[1], PACKED_WORDS)
                earlier: In = c[rows] if p > 0 else addend[rows]
                for j in range(left, right, PANEL):
                    target = c[rows, j : j + PANEL]
                    n = target.shape[1]
                    pack_panel(pack_b, piece_words, panel, staging, b, dtype, p, end, j, n, transposed)
                    sums = earlier[:, j:]
                    multiply_by_strips(
                        multiply, target, packed, panel, sums, add or p > 0, nothing, nothing, panel, nothing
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
    staging_a = staging_for_a(staging)
    if n <= THIN and dtype is DType.F32:
        addresses = [address_of(accumulator(in_lanes(n))), 0, 0, 0, 0, 0]
        packed_b = reshaped(packed_b, FLOAT32.most_depth, in_lanes(n))
        staging_a = reshaped(staging, PACKED_ROWS, in_lanes(n))
        most_parts = math.ceil(len(c) / experts / THIN)
    else:
        has_dot = transpose_b and MOST_TOKENS * k <= packed_b[0].size
        for_few = dot_for(dtype, k, products) if has_dot else (0, 0)
        pack_a = address_of(micro.pack_a) if sums_routes else 0
        addresses = [0, *for_few, pack_a, address_of(micro.pack_b), address_of(micro.multiply)]
        most_parts = math.ceil(n / PANEL)
        for packed, block in () if sums_routes else zip(packed_a, micro.depth_blocks(k), strict=True):
            launches.append(bind_packing_of_a(packed, a[:, block.start : block.stop], micro.pack_a, staging))
    slots = min(experts, routes)
    parts = min(most_parts, math.ceil(TASKS_PER_WORKER * workers / slots))
    most_rows = routes if sums_routes else max(LEAST_ROWS, routes * parts // (LARGEST_PART * workers))
    slots += (routes - 1) // most_rows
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
        most_rows,
        parts,
        *addresses,
        micro.most_depth if sums_routes else block_size(k, micro.depth_unit, micro.most_depth),
        micro.words(PIECE),
        packed_a,
        packed_b,
        staging_a,
        staging_for_b(staging, transpose_b),
        tasks=slots * parts,
    )
    return in_turn([*launches, product])
