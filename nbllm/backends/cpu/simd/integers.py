"""Vectors of 32-bit integers, for decoding and rounding. Shifts to the right fill with zeros."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from nbllm.backends.cpu.compiler import inline
from nbllm.backends.cpu.simd.primitives import FLOAT, INT32, VECTOR, MatrixValue, define, primitive, repeat
from nbllm.backends.cpu.simd.vector import Builder, Value, load_lanes, store_lanes
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.shared import compiled_copy
from nbllm.dtypes import rounding
from nbllm.dtypes.decoders import RUN

bitwise = compiled_copy(rounding, inline, larger=max)


class IntegersType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"{count} x int32")


@register_model(IntegersType)
class _IntegersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: IntegersType) -> None:
        super().__init__(manager, lanes, ir.VectorType(INT32, lanes.count))

    # In a tuple that a function returns, the vector is unaligned. LLVM would carry the padding through loops.
    def get_data_type(self) -> ir.Type:
        return ir.LiteralStructType([self.be_type], packed=True)

    def as_data(self, build: Builder, value: Value) -> Value:
        return build.insert_value(self.get_data_type()(ir.Undefined), value, 0)

    def from_data(self, build: Builder, value: Value) -> Value:
        return build.extract_value(value, 0)


#: INTEGERS has as many lanes as a `Vector`, and CODES as many as share a scale in a block type.
INTEGERS = IntegersType(WIDTH)
CODES = IntegersType(RUN)


def _lanewise(emit: Callable[[Builder, Value, Value], Value], key: Any) -> Any:
    """Makes `key` take two vectors, or a vector and an integer."""

    def result(*kinds: Any) -> Any:
        vector = next((kind for kind in kinds if isinstance(kind, IntegersType)), None)
        return vector(*kinds) if vector else None

    def emit_both(build: Builder, *pair: Value) -> Value:
        count = max(getattr(each.type, "count", 0) for each in pair)
        a, b = (x if hasattr(x.type, "count") else repeat(build, build.trunc(x, INT32), count) for x in pair)
        return emit(build, a, b)

    mixes = [(IntegersType, IntegersType), (IntegersType, types.Integer), (types.Integer, IntegersType)]
    define(key, result, emit_both, mixes)


for _key, _emit in {
    operator.add: Builder.add,
    operator.sub: Builder.sub,
    operator.mul: Builder.mul,
    operator.and_: Builder.and_,
    operator.or_: Builder.or_,
    operator.xor: Builder.xor,
    operator.lshift: Builder.shl,
    operator.rshift: Builder.lshr,
    max: lambda build, a, b: build.select(build.icmp_signed(">", a, b), a, b),
}.items():
    _lanewise(_emit, _key)


@primitive(INTEGERS)
def lane_indices(build: Builder) -> Value:
    return ir.VectorType(INT32, WIDTH)(list(range(WIDTH)))


@primitive(INTEGERS)
def bits_of(build: Builder, value: Value) -> Value:
    return build.bitcast(value, ir.VectorType(INT32, WIDTH))


@primitive(VECTOR)
def from_bits(build: Builder, bits: Value) -> Value:
    return build.bitcast(bits, ir.VectorType(FLOAT, WIDTH))


@primitive(VECTOR)
def to_floats(build: Builder, value: Value) -> Value:
    return build.sitofp(value, ir.VectorType(FLOAT, WIDTH))


@primitive(INTEGERS)
def load_narrow(build: Builder, matrix: MatrixValue, row: Value, column: Value) -> Value:
    """Loads lanes from a matrix of unsigned 8-bit or 16-bit integers."""
    return build.zext(load_lanes(build, matrix, row, column), ir.VectorType(INT32, WIDTH))


@primitive(types.void)
def store_narrow(build: Builder, matrix: MatrixValue, row: Value, column: Value, value: Value) -> None:
    store_lanes(build, matrix, row, column, build.trunc(value, ir.VectorType(matrix.element, WIDTH)))
