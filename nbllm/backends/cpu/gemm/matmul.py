"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type and with every micro-kernel.

A worker packs a panel of B's columns, and that panel stays in the L2 cache while the rows of A pass by it.
Each sum is made in one order, whichever worker makes it.
"""

from collections.abc import Sequence

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import address_of, by_address, kernel, subroutine
from nbllm.backends.cpu.gemm.kept import KeptWeights
from nbllm.backends.cpu.gemm.matvec import MOST_TOKENS, bind_matvec
from nbllm.backends.cpu.gemm.micro_kernels import FLOAT32, MicroKernel, has_products, micro_kernel_for
from nbllm.backends.cpu.gemm.packing import PACKED_A_COLUMNS, PANEL, pack_panel
from nbllm.backends.cpu.gemm.thin import THIN, bind_few_columns, bind_few_rows
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, LINE, TILE_ROWS, fill_block
from nbllm.backends.cpu.partition import CLAIMS, block_size, next_task, reshaped, share
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import BLOCK_TYPES, Array, DType, Shape
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

BLOCK_ROWS = 172 * TILE_ROWS  # rows of A that share one packing of B
#: The columns of B where the depth is thin. Writing C is then most of the work, and goes best in long rows.
SHALLOW_PANEL = 1536
TASK_ROWS = 8 * TILE_ROWS
#: A worker's staging matrix holds the rows that are being decoded, and the thin kernel's sums.
STAGING_ROWS = 16
#: On fewer rows, float32 products that decode the weights into registers are faster.
LEAST_INT8_ROWS = 3

call_pack_a = by_address(FLOAT32.pack_a)
call_multiply = by_address(FLOAT32.multiply)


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
    pack_b: int,
    multiply: int,
    tile_rows: int,
    packed: Scratch,
    first_word: int,
    staging: Out,
    claims: Out,
    worker: int,
) -> None:
    """Computes one worker's part of c = a (m, k) · B[p : p + k]. A task is a few rows of one panel."""
    m, k = a.shape
    panel = packed.shape[2]
    panels = (c.shape[1] + panel - 1) // panel
    rows = block_size(m, tile_rows, max(tile_rows, min(TASK_ROWS, m * panels // (8 * len(claims)))))
    strips = (m + rows - 1) // rows
    held = -1
    while True:
        task = next_task(claims, worker, panels * strips)
        if task < 0:
            break
        i = task % strips * rows
        j = task // strips * panel
        target = c[i : i + rows, j : j + panel]
        if pack_b and j != held:
            held = j
            pack_panel(pack_b, packed[worker], staging, b, dtype, p, k, j, target.shape[1], transpose_b)
        words: In = packed[worker] if pack_b else packed[j // panel, first_word:]
        call_multiply(multiply, target, a[i : i + rows], words, addend[i:, j : j + panel], add)


@kernel
def matmul(
    c: Out,
    addend: In,
    add: bool,
    a: In,
    b: Bytes,
    dtype: int,
    transpose_b: bool,
    pack_a: int,
    pack_b: int,
    multiply: int,
    tile_rows: int,
    depth_unit: int,
    unit_words: int,
    packed_a: Out,
    claims: Out,
    packed_b: Scratch,
    staging: Scratch,
) -> None:
    """c (m, n) = a (m, k) · B (k, n), plus addend if `add`. `a` may be a transpose.

    The micro-kernel's subroutines come as addresses. Where `pack_a` is zero, `a` is read in place.
    Where `pack_b` is, `packed_b` has all of B's panels already, with `unit_words` for each unit of depth.
    """
    m, k = a.shape
    workers = len(claims)
    rows = block_size(m, tile_rows, BLOCK_ROWS)
    depth = block_size(k, depth_unit, BLOCK_DEPTH)
    for i in range(0, m, rows):
        for p in range(0, k, depth):
            c_block = c[i : i + rows]
            given = a[i : i + rows, p : p + depth]
            if pack_a:
                for part in prange(workers):
                    top, bottom = share(len(given), LINE, np.int64(part), workers)
                    call_pack_a(pack_a, packed_a[top:], given[top:bottom])
            a_block: In = packed_a[: len(given), : given.shape[1]] if pack_a else given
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
                    pack_b,
                    multiply,
                    tile_rows,
                    packed_b,
                    p // depth_unit * unit_words,
                    staging[worker],
                    claims,
                    worker,
                )


def matmul_scratch(_: object, workers: int) -> list[Shape]:
    return [
        (BLOCK_ROWS, PACKED_A_COLUMNS),
        (workers, CLAIMS),
        (workers, BLOCK_DEPTH, PANEL),
        (workers, STAGING_ROWS, BLOCK_DEPTH),
    ]


def bind_gemm(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType,
    transpose_b: bool,
    addend: Array | None,
    micro: MicroKernel,
    kept: KeptWeights | None = None,
) -> Launch:
    packed_a, claims, packed_b, staging = scratch
    packed = kept.packed(b, dtype, (a.shape[1], c.shape[1]), transpose_b, micro) if kept else None
    # Rows that are a multiple of 2 KiB apart compete for the same cache sets.
    competes = a.strides[0] % 2048 == 0 and c.shape[1] > 8 * PANEL
    packs_a = micro is not FLOAT32 or a.strides[1] != 4 or competes
    if micro is FLOAT32 and dtype is DType.F32 and a.shape[1] <= THIN:
        packed_b = reshaped(packed_b, a.shape[1], SHALLOW_PANEL + LINE)[:, :, :SHALLOW_PANEL]
    launch = matmul.bind(
        c,
        c if addend is None else addend,
        addend is not None,
        a,
        b.view(np.uint8),
        int(dtype),
        transpose_b,
        address_of(micro.pack_a) if packs_a else 0,
        0 if packed else address_of(micro.pack_b),
        address_of(micro.multiply),
        micro.rows,
        micro.depth_unit,
        micro.words(micro.depth_unit),
        packed_a,
        claims,
        packed.panels if packed else packed_b,
        staging,
    )
    return packed.filled_before(launch, packed_b, staging) if packed else launch


def takes_int8(rows: int, weight: Shape, dtype: DType, products: Products) -> bool:
    is_wide = rows >= LEAST_INT8_ROWS and min(weight) > THIN
    return is_wide and products == "int8" and dtype in BLOCK_TYPES and has_products(products)


def bind_matmul(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType = DType.F32,
    transpose_b: bool = False,
    addend: Array | None = None,
    products: Products = "f32",
    kept: KeptWeights | None = None,
) -> Launch:
    """c = a · B + addend, by the kernel that suits its shape. `b` holds B or its transpose, as `dtype`.

    `products` allows a lower precision. int8 is for quantized weights only, and they may be `kept` as they
    are packed, since they never change. A thin product would gain nothing from bf16.
    """
    m, n = c.shape
    k = a.shape[1]
    if takes_int8(m, (k, n), dtype, products):
        return bind_gemm(c, a, b, scratch, dtype, transpose_b, addend, micro_kernel_for(products), kept)
    if m <= MOST_TOKENS and transpose_b and a.strides[1] == 4:
        return bind_matvec(c, a, b, scratch, dtype, addend)
    if k * THIN <= scratch[0].size:
        if n <= THIN and n < m and dtype is DType.F32:
            return bind_few_columns(c, a, b.T if transpose_b else b, scratch, addend)
        if m <= THIN and (transpose_b or dtype is not DType.F32):  # otherwise packing B is a cheap copy
            return bind_few_rows(c, a, b, scratch, dtype, transpose_b, addend)
    stays_exact = min(m, n, k) <= THIN or products == "int8"
    micro = FLOAT32 if stays_exact else micro_kernel_for(products)
    return bind_gemm(c, a, b, scratch, dtype, transpose_b, addend, micro)
