"""The vector vocabulary of the CPU kernels.

A `Vector` is WIDTH float32 lanes with the usual arithmetic operators; a float beside it is repeated in
every lane. Loads and stores take (matrix, row, column) and expect neighbouring columns to be adjacent.
They stop at the row's end, so a kernel needs no separate loop for sizes that WIDTH does not divide.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.compiler import inline
from nbllm.backends.cpu.simd.primitives import (
    FLOAT,
    INT32,
    INT64,
    MASK,
    VECTOR,
    MatrixValue,
    call_llvm,
    define_operator,
    fold,
    primitive,
    repeat,
    shuffle,
)
from nbllm.backends.cpu.target import WIDTH

type Vector = Any
Builder: TypeAlias = ir.IRBuilder  # noqa: UP040, as its methods are used
type Value = ir.Value

_LANES = ir.VectorType(FLOAT, WIDTH)
_INT_LANES = ir.VectorType(INT32, WIDTH)
_SUFFIX = f"v{WIDTH}f32"

# A product may fuse with a sum, but nothing is reordered and NaN keeps its meaning.
define_operator(operator.add, VECTOR, lambda build, a, b: build.fadd(a, b, flags=["contract"]))
define_operator(operator.sub, VECTOR, lambda build, a, b: build.fsub(a, b, flags=["contract"]))
define_operator(operator.mul, VECTOR, lambda build, a, b: build.fmul(a, b, flags=["contract"]))
define_operator(operator.truediv, VECTOR, lambda build, a, b: build.fdiv(a, b))
define_operator(operator.lt, MASK, lambda build, a, b: build.fcmp_ordered("<", a, b))


@primitive(VECTOR)
def splat(build: Builder, value: Value) -> Value:
    return value


@primitive(VECTOR)
def lane_numbers(build: Builder) -> Value:
    return _LANES([float(lane) for lane in range(WIDTH)])


@primitive(VECTOR)
def broadcast(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> Value:
    """Loads one element into every lane. The matrix may have any strides."""
    return repeat(build, build.load(matrix.pointer(row, column, FLOAT, matrix.strides[1])))


@primitive(VECTOR)
def load_whole(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> Value:
    """Loads a vector with no test for the row's end, from rows that are padded to a multiple of WIDTH."""
    return build.load(matrix.pointer(row, column, _LANES), align=4)


@primitive(types.void)
def store_whole(build: Builder, matrix: MatrixValue, row: Value, column: Value, value: Value) -> None:
    build.store(value, matrix.pointer(row, column, _LANES), align=4)


def _lanes_below(build: Builder, limit: Value, count: int) -> Value:
    numbers = ir.VectorType(INT32, count)(list(range(count)))
    return build.icmp_signed("<", numbers, repeat(build, build.trunc(limit, INT32), count))


def _place(build: Builder, matrix: MatrixValue, row: Value, column: Value, count: int) -> tuple[Any, ...]:
    """A vector's type and address, the elements from there to the row's end, and LLVM's name for the type."""
    lanes = ir.VectorType(matrix.element, count)
    suffix = f"v{count}{matrix.element.intrinsic_name}.p0"
    return lanes, matrix.pointer(row, column, lanes), build.sub(matrix.shape[1], column), suffix


def load_lanes(build: Builder, matrix: MatrixValue, row: Value, column: Value, count: int = WIDTH) -> Value:
    lanes, pointer, left, suffix = _place(build, matrix, row, column, count)
    with build.if_else(build.icmp_signed(">=", left, INT64(count)), likely=True) as (inside, at_edge):
        with inside:
            whole = build.load(pointer, align=matrix.element_size), build.block
        with at_edge:
            arguments = pointer, INT32(matrix.element_size), _lanes_below(build, left, count), lanes(None)
            part = call_llvm(build, f"llvm.masked.load.{suffix}", lanes, *arguments), build.block
    result = build.phi(lanes)
    result.add_incoming(*whole)
    result.add_incoming(*part)
    return result


def store_lanes(build: Builder, matrix: MatrixValue, row: Value, column: Value, value: Value) -> None:
    count = value.type.count
    _, pointer, left, suffix = _place(build, matrix, row, column, count)
    with build.if_else(build.icmp_signed(">=", left, INT64(count)), likely=True) as (inside, at_edge):
        with inside:
            build.store(value, pointer, align=matrix.element_size)
        with at_edge:
            arguments = value, pointer, INT32(matrix.element_size), _lanes_below(build, left, count)
            call_llvm(build, f"llvm.masked.store.{suffix}", ir.VoidType(), *arguments)


@primitive(VECTOR)
def load(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> Value:
    """Loads a vector, with zeros in the lanes past the end of the row."""
    return load_lanes(build, matrix, row, column)


@primitive(types.void)
def store(build: Builder, matrix: MatrixValue, row: Value, column: Value, value: Value) -> None:
    store_lanes(build, matrix, row, column, value)


def prefetch_line(build: Builder, pointer: Value, cache_level: int = 1) -> None:
    line = build.bitcast(pointer, ir.IntType(8).as_pointer())
    call_llvm(build, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(4 - cache_level), INT32(1))


@primitive(types.void)
def prefetch(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> None:
    """Asks for a cache line that will soon be read. The place may lie outside the matrix."""
    prefetch_line(build, matrix.pointer(row, column, FLOAT))


@primitive(types.void)
def prefetch_far(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> None:
    """Asks for a cache line in the L2 cache only, which can wait for more lines at once."""
    prefetch_line(build, matrix.pointer(row, column, FLOAT), cache_level=2)


@primitive(types.void)
def transpose_8x8(build: Builder, target: MatrixValue, source: MatrixValue, i: Value, j: Value) -> None:
    """target[j:j+8, i:i+8] = source[i:i+8, j:j+8].T, by three rounds of interleaving in registers."""
    eight = ir.VectorType(FLOAT, 8)
    rows = [build.load(source.pointer(build.add(i, INT64(r)), j, eight), align=4) for r in range(8)]
    for span, low in (
        (1, [0, 8, 1, 9, 4, 12, 5, 13]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11]),
    ):
        high = [lane + max(span, 2) for lane in low]
        for r in (r for r in range(8) if not r & span):
            pair = rows[r], rows[r + span]
            rows[r] = shuffle(build, *pair, low)
            rows[r + span] = shuffle(build, *pair, high)
    for r, column in enumerate((0, 2, 1, 3, 4, 6, 5, 7)):
        build.store(rows[r], target.pointer(build.add(j, INT64(column)), i, eight), align=4)


@primitive(VECTOR)
def where(build: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return build.select(mask, chosen, otherwise)


@primitive(VECTOR)
def maximum(build: Builder, a: Value, b: Value) -> Value:
    return build.select(build.fcmp_ordered(">", a, b), a, b)


@primitive(VECTOR)
def absolute(build: Builder, value: Value) -> Value:
    return call_llvm(build, f"llvm.fabs.{_SUFFIX}", _LANES, value)


@primitive(VECTOR)
def sqrt(build: Builder, value: Value) -> Value:
    return call_llvm(build, f"llvm.sqrt.{_SUFFIX}", _LANES, value)


@primitive(VECTOR)
def swap_pairs(build: Builder, value: Value) -> Value:
    return shuffle(build, value, value, [lane ^ 1 for lane in range(WIDTH)])


@primitive(types.float32)
def sum_lanes(build: Builder, value: Value) -> Value:
    return fold(build, value, Builder.fadd)


@primitive(types.float32)
def max_lane(build: Builder, value: Value) -> Value:
    return call_llvm(build, f"llvm.vector.reduce.fmax.{_SUFFIX}", FLOAT, value)


@primitive(VECTOR)
def _low_bits_as_exponent(build: Builder, value: Value) -> Value:
    return build.bitcast(build.shl(build.bitcast(value, _INT_LANES), _INT_LANES([23] * WIDTH)), _LANES)


@inline
def exp(x: Vector) -> Vector:
    """eˣ = 2ⁿ·eʳ with |r| ≤ ln(2)/2, to a relative 3e-7.

    Below e⁻⁶⁰ the result is zero, which keeps slow subnormal numbers out of the products that follow.
    """
    x = where(splat(80.0) < x, 80.0, x)
    # Adding 1.5·2²³ rounds to a whole number and leaves it, with the exponent's bias, in the low bits.
    shifted = x * 1.4426950408889634 + (1.5 * 2**23 + 127)
    n = shifted - (1.5 * 2**23 + 127)
    r = (x - n * 0.693359375) + n * 2.1219444005469057e-4  # ln 2 in two parts; the first product is exact
    series = (((((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6) * r + 0.5) * r + 1.0) * r + 1.0
    return where(x < -60.0, 0.0, series * _low_bits_as_exponent(shifted))
