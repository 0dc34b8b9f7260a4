"""The product for one token, or a very few. Each weight is fetched once, and read where it lies.

Memory sets the pace. One stream of addresses leaves it idle at every new page, so a worker reads several
parts of its share side by side.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbllm.backends.cpu.compiler import address_of, by_address, inline, subroutine, variant
from nbllm.backends.cpu.gemm.instructions import Instruction
from nbllm.backends.cpu.gemm.matvec_codes import (
    LAYOUTS,
    UNIT,
    largest_code,
    layout_for,
    span_adder,
    unit_quantizer,
)
from nbllm.backends.cpu.gemm.micro_kernels import dot_instruction
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, LINE
from nbllm.backends.cpu.partition import reshaped
from nbllm.backends.cpu.simd.vector import load, prefetch, splat, sum_lanes
from nbllm.backends.cpu.simd.weights import (
    PAIR,
    add_run_products,
    decode,
    read_block,
    row_pointer,
    run_lanes,
    run_values,
    sum_run,
    zero_run,
)
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDENS_HALVES, WIDTH
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import BLOCK_TYPES, Array, DType, byte_size
from nbllm.dtypes.decoders import RUN
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: Up to this many tokens take their turns at a few rows of weights, which stay in the L1 cache meanwhile.
MOST_TOKENS = 4
STREAMS = 4
TASK_ROWS = 4 * STREAMS
#: How far ahead each stream prefetches.
AHEAD_BYTES = 1024


@subroutine
def _dot_floats(y: Out, addend: In, add: bool, x: In, weight: Bytes, dtype: int, staging: Out) -> None:
    apart = (len(weight) + STREAMS - 1) // STREAMS
    depth = BLOCK_DEPTH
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


# Each variant of the functions below has its own values of these.
DTYPE = 0
SPAN = 0
SPAN_BYTES = 0
add_span: Any = None
quantize_unit: Any = None


@inline
def _add_decoded_pair(sums: Any, dtype: int, row: Any, pair: int, x: Any) -> Any:
    low = run_values(decode.decode_run(dtype, row, 2 * pair, run_lanes()))
    high = run_values(decode.decode_run(dtype, row, 2 * pair + 1, run_lanes()))
    return add_run_products(add_run_products(sums, low, x, pair * PAIR), high, x, pair * PAIR + RUN)


def _dot_blocks(y: Out, addend: In, add: bool, x: In, weight: Bytes, dtype: int, staging: Out) -> None:
    """Multiplies quantized rows by x, a span of each at a time.

    They are taken apart in registers, as a detour through the cache would be slower than the memory.
    """
    apart = (len(weight) + STREAMS - 1) // STREAMS
    last = len(weight) - 1
    for i in range(apart):
        rows = i, min(i + apart, last), min(i + 2 * apart, last), min(i + 3 * apart, last)
        for t in range(len(x)):
            values = row_pointer(x, t, np.float32)
            a = b = c = d = zero_run()
            for span in range(x.shape[1] // SPAN):
                for r in range(STREAMS):
                    for line in range(0, SPAN_BYTES, 4 * LINE):
                        prefetch(weight, rows[r], span * SPAN_BYTES + line + AHEAD_BYTES)
                a = add_span(a, DTYPE, row_pointer(weight, rows[0], np.uint8), span, values)
                b = add_span(b, DTYPE, row_pointer(weight, rows[1], np.uint8), span, values)
                c = add_span(c, DTYPE, row_pointer(weight, rows[2], np.uint8), span, values)
                d = add_span(d, DTYPE, row_pointer(weight, rows[3], np.uint8), span, values)
            totals = sum_run(a), sum_run(b), sum_run(c), sum_run(d)
            for r in range(STREAMS):
                if i + r * apart <= last:
                    y[t, rows[r]] = totals[r] + addend[t, rows[r]] if add else totals[r]


def _quantize(target: Out, x: In) -> None:
    """The target has the shape of x, though its rows are not filled."""
    for t in range(len(x)):
        for unit in range(x.shape[1] // UNIT):
            quantize_unit(target, x, t, unit)


@functools.cache
def _decoding_dot(dtype: DType) -> Callable[..., None]:
    if dtype not in BLOCK_TYPES:
        return _dot_floats
    span_bytes = math.ceil(byte_size((256,), dtype) * PAIR / 256)
    constants = {"DTYPE": int(dtype), "SPAN": PAIR, "SPAN_BYTES": span_bytes, "add_span": _add_decoded_pair}
    return variant(_dot_blocks, dtype.name, **constants)


@functools.cache
def int8_dot(dtype: DType, instruction: Instruction) -> tuple[Callable[..., None], Callable[..., None]]:
    """Makes the subroutines that quantize x and multiply by it."""
    name = f"{dtype.name}_{instruction.name}"
    layout = layout_for(dtype, instruction)
    quantizer = unit_quantizer(layout, largest_code(dtype, instruction))
    adder = span_adder(layout, instruction)
    return (
        variant(_quantize, name, quantize_unit=quantizer),
        variant(_dot_blocks, name, SPAN=layout.span, SPAN_BYTES=layout.span_bytes, add_span=adder),
    )


def dot_for(dtype: DType, depth: int, products: Products) -> tuple[int, int]:
    """The addresses of the subroutines that quantize x, or zero if none does, and that multiply by it."""
    instruction = dot_instruction() if products == "int8" and WIDENS_HALVES else None
    if instruction is None or dtype not in LAYOUTS or depth % UNIT:
        return 0, address_of(_decoding_dot(dtype))
    quantize, dot = int8_dot(dtype, instruction)
    return address_of(quantize), address_of(dot)


call_dot = by_address(_dot_floats)
call_quantize = by_address(_quantize)


@kernel
def quantize_tokens(tasks: range, target: Out, x: In, quantize: int) -> None:
    call_quantize(quantize, target[tasks.start :], x[tasks.start : tasks.stop])


@kernel
def matvec(
    tasks: range,
    worker: int,
    y: Out,
    addend: In,
    add: bool,
    x: In,
    weight: Bytes,
    dtype: int,
    dot: int,
    staging: Scratch,
) -> None:
    """y (T, N) = x (T, C) · weight (N, C)ᵀ, plus addend if `add`. `dot` is a subroutine's address."""
    own = slice(tasks.start * TASK_ROWS, tasks.stop * TASK_ROWS)
    call_dot(dot, y[:, own], addend[:, own], add, x, weight[own], dtype, staging[worker])


def bind_matvec(
    y: Array,
    x: Array,
    weight: Array,
    scratch: Sequence[Array],
    dtype: DType,
    addend: Array | None,
    products: Products,
) -> Launch:
    """Binds the product for few tokens, on the GEMM's scratch arrays."""
    packed_a, _, staging = scratch
    quantize, dot = dot_for(dtype, x.shape[1], products if x.size <= packed_a.size else "f32")
    launches = []
    if quantize:
        codes = reshaped(packed_a[None], *x.shape)[0]
        launches.append(quantize_tokens.bind(codes, x, quantize))
        x = codes
    sums = (y, False) if addend is None else (addend, True)
    tasks = math.ceil(len(weight) / TASK_ROWS)
    launches.append(matvec.bind(y, *sums, x, weight.view(np.uint8), int(dtype), dot, staging, tasks=tasks))
    return in_turn(launches)
