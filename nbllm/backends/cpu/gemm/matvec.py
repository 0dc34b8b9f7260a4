"""The product for one token, or a very few. Each weight is fetched once, and read where it lies.

Memory sets the pace. One stream of addresses leaves it idle at every new page, so a worker reads several
parts of its share side by side.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import address_of, by_address, inline, kernel, subroutine, variant
from nbllm.backends.cpu.gemm.tile import LINE
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.simd.vector import load, prefetch, splat, sum_lanes
from nbllm.backends.cpu.simd.weights import (
    PAIR,
    add_run_products,
    byte_of_run,
    decode,
    read_block,
    row_pointer,
    run_lanes,
    run_values,
    sum_run,
    zero_run,
)
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import BLOCK_TYPES, Array, DType
from nbllm.dtypes.decoders import RUN
from nbllm.runtime.backend import Launch

#: Up to this many tokens take their turns at a few rows of weights, which stay in the L1 cache meanwhile.
MOST_TOKENS = 4
STREAMS = 4
#: How far ahead each stream prefetches.
AHEAD_BYTES = 1024


@subroutine
def _dot_floats(y: Out, addend: In, add: bool, x: In, weight: Bytes, dtype: int, staging: Out) -> None:
    apart = (len(weight) + STREAMS - 1) // STREAMS
    depth = staging.shape[1]
    for i in range(apart):
        rows = weight[i::apart]
        last = len(rows) - 1  # at the edge it stands in for the missing rows
        for t in range(len(x)):
            a = b = c = d = splat(0.0)
            for p in range(0, x.shape[1], depth):
                block = read_block(staging, rows, dtype, p, min(depth, x.shape[1] - p))
                for j in range(0, block.shape[1], WIDTH):
                    for r in range(STREAMS):
                        for line in range(j, j + WIDTH, LINE):
                            prefetch(block, r, line + AHEAD_BYTES // 4)
                    value = load(x, t, p + j)
                    a = a + value * load(block, 0, j)
                    b = b + value * load(block, min(1, last), j)
                    c = c + value * load(block, min(2, last), j)
                    d = d + value * load(block, last, j)
            totals = sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)
            for r in range(last + 1):
                y[t, i + r * apart] = totals[r] + addend[t, i + r * apart] if add else totals[r]


# Each variant of `_dot_blocks` has its own value of this.
DTYPE = 0


@inline
def _add_pair(sums: Any, dtype: int, weight: Bytes, i: int, run: int, x: Any, ahead: int) -> Any:
    prefetch(weight, i, ahead)
    row = row_pointer(weight, i, np.uint8)
    low = run_values(decode.decode_run(dtype, row, run, run_lanes()))
    high = run_values(decode.decode_run(dtype, row, run + 1, run_lanes()))
    return add_run_products(add_run_products(sums, low, x, run * RUN), high, x, (run + 1) * RUN)


def _dot_blocks(y: Out, addend: In, add: bool, x: In, weight: Bytes, dtype: int, staging: Out) -> None:
    """Multiplies quantized rows by x.

    They are decoded into registers, as a detour through the cache would be slower than the memory.
    """
    apart = (len(weight) + STREAMS - 1) // STREAMS
    last = len(weight) - 1
    for i in range(apart):
        rows = i, min(i + apart, last), min(i + 2 * apart, last), min(i + 3 * apart, last)
        for t in range(len(x)):
            values = row_pointer(x, t, np.float32)
            a = b = c = d = zero_run()
            for pair in range(x.shape[1] // PAIR):
                ahead = byte_of_run(DTYPE, 2 * pair) + AHEAD_BYTES
                a = _add_pair(a, DTYPE, weight, rows[0], 2 * pair, values, ahead)
                b = _add_pair(b, DTYPE, weight, rows[1], 2 * pair, values, ahead)
                c = _add_pair(c, DTYPE, weight, rows[2], 2 * pair, values, ahead)
                d = _add_pair(d, DTYPE, weight, rows[3], 2 * pair, values, ahead)
            totals = sum_run(a), sum_run(b), sum_run(c), sum_run(d)
            for r in range(STREAMS):
                if i + r * apart <= last:
                    y[t, rows[r]] = totals[r] + addend[t, rows[r]] if add else totals[r]


@functools.cache
def _dot_for(dtype: DType) -> Callable[..., None]:
    if dtype not in BLOCK_TYPES:
        return _dot_floats
    return variant(_dot_blocks, dtype.name, DTYPE=int(dtype))


call_dot = by_address(_dot_floats)


@kernel
def matvec(
    y: Out, addend: In, add: bool, x: In, weight: Bytes, dtype: int, dot: int, staging: Scratch
) -> None:
    """y (T, N) = x (T, C) · weight (N, C)ᵀ, plus addend if `add`. `dot` is a subroutine's address."""
    for worker in prange(len(staging)):
        top, bottom = share(len(weight), STREAMS, np.int64(worker), len(staging))
        call_dot(dot, y[:, top:], addend[:, top:], add, x, weight[top:bottom], dtype, staging[worker])


def bind_matvec(
    y: Array, x: Array, weight: Array, scratch: Sequence[Array], dtype: DType, addend: Array | None
) -> Launch:
    """Binds the product for few tokens, on the GEMM's scratch arrays."""
    sums = (y, False) if addend is None else (addend, True)
    return matvec.bind(
        y, *sums, x, weight.view(np.uint8), int(dtype), address_of(_dot_for(dtype)), scratch[-1]
    )
