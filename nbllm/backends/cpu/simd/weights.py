"""Reads weights of any stored type as float32. A kernel takes a weight as rows of bytes and a type number.

A block type is decoded a run at a time, with the run's 16 codes as one vector.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.simd.integers import CODES
from nbllm.backends.cpu.simd.primitives import FLOAT, INT32, LanesType, fold, primitive, repeat
from nbllm.backends.cpu.simd.vector import Builder, Value, prefetch_far
from nbllm.backends.cpu.target import WIDENS_HALVES
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import Bytes, In, Out
from nbllm.dtypes import BLOCK_TYPES, DType, byte_size, decoders
from nbllm.dtypes.decoders import RUN

# Kernels compare type numbers, since a type is one of their arguments.
F32 = int(DType.F32)
F16 = int(DType.F16)
BF16 = int(DType.BF16)
Q8_0 = int(DType.Q8_0)
Q5_0 = int(DType.Q5_0)
Q4_K = int(DType.Q4_K)
Q6_K = int(DType.Q6_K)
MXFP4 = int(DType.MXFP4)

#: Two runs are decoded together.
PAIR = 2 * RUN
#: The bytes that 256 values take, indexed by their type's number.
BYTES_OF_256 = np.array(
    [byte_size((256,), DType(n)) if n in BLOCK_TYPES else 0 for n in range(max(BLOCK_TYPES) + 1)]
)
#: Decoding asks for the bytes of a later row, as the pieces of rows are too short for the hardware to notice.
ROWS_AHEAD = 8

#: The floats that the codes of one run stand for.
VALUES = LanesType("float", RUN)
_FLOATS = ir.VectorType(FLOAT, RUN)
_INTEGERS = ir.VectorType(INT32, RUN)


def _run_at(build: Builder, row: Value, at: Value) -> Value:
    return build.bitcast(build.gep(row, [at]), ir.VectorType(row.type.pointee, RUN).as_pointer())


def multiply_add(build: Builder, a: Value, b: Value, c: Value) -> Value:
    return build.fadd(build.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@primitive(CODES)
def run_lanes(build: Builder) -> Value:
    return _INTEGERS(list(range(RUN)))


@primitive(CODES)
def run_bytes(build: Builder, row: Value, at: Value, _: Value) -> Value:
    """Does `decoders.lane_byte` for all lanes at once."""
    return build.zext(build.load(_run_at(build, row, at), align=1), _INTEGERS)


@primitive(CODES)
def run_with_bit(build: Builder, nibbles: Value, bits: Value, _: Value) -> Value:
    """Does `decoders.with_lane_bit` for all lanes at once. With AVX-512 the bits are a mask register."""
    is_set = build.bitcast(build.trunc(bits, ir.IntType(RUN)), ir.VectorType(ir.IntType(1), RUN))
    return build.select(is_set, build.or_(nibbles, _INTEGERS(16)), nibbles)


@primitive(VALUES)
def run_values(build: Builder, decoded: Value) -> Value:
    """Computes code · scale + offset, from what a decoder gives."""
    code, scale, offset = (build.extract_value(decoded, part) for part in range(3))
    return multiply_add(
        build, build.sitofp(code, _FLOATS), repeat(build, scale, RUN), repeat(build, offset, RUN)
    )


@primitive(types.void)
def store_run(build: Builder, row: Value, at: Value, values: Value) -> None:
    build.store(values, _run_at(build, row, at), align=4)


@primitive(VALUES)
def zero_run(build: Builder) -> Value:
    return _FLOATS(0.0)


@primitive(VALUES)
def add_run_products(build: Builder, sums: Value, values: Value, row: Value, at: Value) -> Value:
    """Computes sums + values · row[at : at + RUN]."""
    return multiply_add(build, values, build.load(_run_at(build, row, at), align=4), sums)


@primitive(types.float32)
def sum_run(build: Builder, values: Value) -> Value:
    return fold(build, values, Builder.fadd)


@primitive(types.float32)
def _widen_half(build: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return build.fpext(build.bitcast(build.trunc(bits, ir.IntType(16)), ir.HalfType()), ir.FloatType())


_NATIVE = {"decode_f16": _widen_half} if WIDENS_HALVES else {}
decode = compiled_copy(decoders, inline, lane_byte=run_bytes, with_lane_bit=run_with_bit, **_NATIVE)


@intrinsic
def viewed_as(_: Any, stored: Any, element: Any) -> Any:
    """Does `stored.view(element)`, which Numba itself refuses for a slice."""
    result = stored.copy(dtype=element.instance_type, layout="A")

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        source = context.make_array(stored)(context, build, arguments[0])
        view = context.make_array(result)(context, build)
        size = context.get_constant(types.intp, result.dtype.bitwidth // 8)
        shape = [build.extract_value(source.shape, 0), build.udiv(build.extract_value(source.shape, 1), size)]
        strides = [build.extract_value(source.strides, 0), size]
        populate_array(view, build.bitcast(source.data, view.data.type), shape, strides, size, None)
        return view._getvalue()

    return result(stored, element), emit


@intrinsic
def with_shape(_: Any, matrix: Any, rows: Any, columns: Any, pitch: Any) -> Any:
    """Views a float32 matrix's memory in another shape, with its rows `pitch` values apart."""

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        source = context.make_array(matrix)(context, build, arguments[0])
        view = context.make_array(matrix)(context, build)
        strides = [build.mul(arguments[3], source.itemsize), source.itemsize]
        populate_array(view, source.data, arguments[1:3], strides, source.itemsize, None)
        return view._getvalue()

    return matrix(matrix, types.intp, types.intp, types.intp), emit


@intrinsic
def row_pointer(_: Any, matrix: Any, row: Any, element: Any) -> Any:
    """A row's start as a pointer. Loops over pointers vectorize, as their indices cannot wrap around."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        array = context.make_array(matrix)(context, build, arguments[0])
        offset = build.mul(arguments[1], build.extract_value(array.strides, 0))
        start = build.gep(build.bitcast(array.data, ir.IntType(8).as_pointer()), [offset])
        return build.bitcast(start, context.get_value_type(result))

    return result(matrix, types.intp, element), emit


@inline
def _byte_of_run(dtype: int, run: int) -> int:
    """The approximate byte offset of a run within its row."""
    return int(run * BYTES_OF_256[dtype] // (256 // RUN))


@inline
def _decode_rows(staging: Out, stored: Bytes, dtype: int, first: int, count: int) -> None:
    for i in range(len(stored)):
        target = row_pointer(staging, i, np.float32)
        row = row_pointer(stored, i, np.uint8)
        for pair in range(count // PAIR):  # the two runs of a pair share most of their scalar work
            run = (first // PAIR + pair) * 2
            prefetch_far(stored, i + ROWS_AHEAD, _byte_of_run(dtype, run))
            low = run_values(decode.decode_run(dtype, row, run, run_lanes()))
            high = run_values(decode.decode_run(dtype, row, run + 1, run_lanes()))
            store_run(target, pair * PAIR, low)
            store_run(target, pair * PAIR + RUN, high)


@subroutine
def read_block(staging: Out, stored: Bytes, dtype: int, first: int, count: int) -> In:
    """Reads columns first … first + count as float32: as a view if they are that, else decoded in `staging`.

    For a block type, `first` and `count` are multiples of PAIR.
    """
    if dtype == F32:
        floats: In = viewed_as(stored, np.float32)
        return floats[:, first : first + count]
    if dtype in (BF16, F16):
        for i in range(len(stored)):
            target = row_pointer(staging, i, np.float32)
            source = row_pointer(stored, i, np.uint16)
            if dtype == BF16:
                for j in range(count):
                    target[j] = decode.decode_bf16(source[first + j])
            else:
                for j in range(count):
                    target[j] = decode.decode_f16(source[first + j])
    # A constant type takes the choice among the decoders out of the loop. These make up most files.
    elif dtype == Q8_0:
        _decode_rows(staging, stored, Q8_0, first, count)
    elif dtype == Q5_0:
        _decode_rows(staging, stored, Q5_0, first, count)
    elif dtype == Q4_K:
        _decode_rows(staging, stored, Q4_K, first, count)
    elif dtype == Q6_K:
        _decode_rows(staging, stored, Q6_K, first, count)
    elif dtype == MXFP4:
        _decode_rows(staging, stored, MXFP4, first, count)
    else:
        _decode_rows(staging, stored, dtype, first, count)
    return staging[: stored.shape[0], :count]
