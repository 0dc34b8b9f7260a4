"""Primitives for one run of a block type: its 16 codes as a vector, and the floats that they stand for."""

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.integers import CODES
from nbllm.backends.cpu.primitives import FLOAT, INT32, LanesType, fold, primitive, repeat
from nbllm.backends.cpu.vector import Builder, Value
from nbllm.dtypes.decoders import RUN

VALUES = LanesType("float", RUN)
_FLOATS, _INTEGERS = ir.VectorType(FLOAT, RUN), ir.VectorType(INT32, RUN)


def _run_at(build: Builder, row: Value, at: Value) -> Value:
    return build.bitcast(build.gep(row, [at]), ir.VectorType(row.type.pointee, RUN).as_pointer())


def _multiply_add(build: Builder, a: Value, b: Value, c: Value) -> Value:
    return build.fadd(build.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@primitive(CODES)
def run_lanes(build: Builder) -> Value:
    return _INTEGERS(list(range(RUN)))


@primitive(CODES)
def run_bytes(build: Builder, row: Value, at: Value, _: Value) -> Value:
    """`decoders.lane_byte` for all lanes at once."""
    return build.zext(build.load(_run_at(build, row, at), align=1), _INTEGERS)


@primitive(CODES)
def run_with_bit(build: Builder, nibbles: Value, bits: Value, _: Value) -> Value:
    """`decoders.with_lane_bit` for all lanes at once. With AVX-512 the bits are a mask register."""
    is_set = build.bitcast(build.trunc(bits, ir.IntType(RUN)), ir.VectorType(ir.IntType(1), RUN))
    return build.select(is_set, build.or_(nibbles, _INTEGERS(16)), nibbles)


@primitive(VALUES)
def run_values(build: Builder, decoded: Value) -> Value:
    """code · scale + offset, from what a decoder gives."""
    code, scale, offset = (build.extract_value(decoded, part) for part in range(3))
    return _multiply_add(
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
    """sums + values · row[at : at + RUN]."""
    return _multiply_add(build, values, build.load(_run_at(build, row, at), align=4), sums)


@primitive(types.float32)
def sum_run(build: Builder, values: Value) -> Value:
    return fold(build, values, Builder.fadd)
