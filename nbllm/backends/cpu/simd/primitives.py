"""Teaches Numba a vector type, and functions that are written as LLVM IR.

Kernels see only ordinary functions and operators.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from nbllm.backends.cpu.target import WIDTH

FLOAT = ir.FloatType()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


class LanesType(types.Type):
    """Values of one LLVM type, which LLVM spreads over as many registers as it takes."""

    def __init__(self, element: str, count: int = WIDTH) -> None:
        self.element = element
        self.count = count
        super().__init__(f"{count} x {element}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = FLOAT if lanes.element == "float" else ir.IntType(1)
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


VECTOR = LanesType("float")
MASK = LanesType("bool")


class MatrixValue:
    """A two-dimensional array as the generated code sees it. Indices neither wrap nor are checked."""

    def __init__(self, builder: ir.IRBuilder, array: Any) -> None:
        self.builder = builder
        self.array = array
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.strides = cgutils.unpack_tuple(builder, array.strides)
        self.element = array.data.type.pointee
        self.element_size = 4 if self.element == FLOAT else self.element.width // 8

    def pointer(self, row: ir.Value, column: ir.Value, to: ir.Type, column_stride: Any = None) -> ir.Value:
        build = self.builder
        column_stride = column_stride or INT64(self.element_size)
        offset = build.add(build.mul(row, self.strides[0]), build.mul(column, column_stride))
        start = build.bitcast(self.array.data, cgutils.voidptr_t)
        return build.bitcast(build.gep(start, [offset]), to.as_pointer())


def repeat(builder: ir.IRBuilder, scalar: ir.Value, count: int = WIDTH) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, single, single, [0] * count)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def split(builder: ir.IRBuilder, lanes: ir.Value, count: int) -> list[ir.Value]:
    """Splits a vector into vectors of `count` lanes, in order."""
    starts = range(0, lanes.type.count, count)
    return [shuffle(builder, lanes, lanes, list(range(start, start + count))) for start in starts]


def join(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    """Concatenates vectors, whose number must be a power of two."""
    while len(parts) > 1:
        both = list(range(2 * parts[0].type.count))
        parts = [shuffle(builder, low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def fold(builder: ir.IRBuilder, lanes: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Reduces all lanes to one value, by `combine(builder, low half, high half)`."""
    while (half := lanes.type.count // 2) > 0:
        lanes = combine(builder, *split(builder, lanes, half))
    return builder.extract_element(lanes, INT32(0))


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _lower_argument(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.Array):
        return MatrixValue(builder, context.make_array(kind)(context, builder, value))
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    if isinstance(kind, types.Float):  # so a Python literal never promotes a vector to float64
        return repeat(builder, context.cast(builder, value, kind, types.float32))
    return value


def define(key: Any, result: Any, emit: Callable[..., Any], signatures: list[tuple[Any, ...]]) -> None:
    """Makes `key` callable from kernels.

    `result(*argument types)` gives the call's signature, or None for a call that is not ours.
    """

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        arguments = zip(signature.args, values, strict=True)
        value = emit(builder, *(_lower_argument(context, builder, *argument) for argument in arguments))
        return context.get_dummy_value() if value is None else value

    def generic(self: Any, kinds: Any, keywords: Any) -> Any:
        return result(*kinds)

    for signature in signatures:
        lower_builtin(key, *signature)(lower)
    template = type(f"Primitive_{key.__name__}", (AbstractTemplate,), {"key": key, "generic": generic})
    infer_global(key, types.Function(template))


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *arguments)` callable from a kernel, without the builder."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, result, emit, [(types.VarArg(types.Any),)])
        return emit

    return decorate


def define_operator(operator: Any, result: Any, emit: Callable[..., Any]) -> None:
    """Defines a binary operator between two vectors, or a vector and a float."""
    mixes = [(VECTOR, VECTOR), (VECTOR, types.Float), (types.Float, VECTOR)]
    define(operator, lambda *kinds: result(*kinds) if VECTOR in kinds else None, emit, mixes)
