"""The loads and stores that CUDA Python lacks, as LLVM IR. twins.py documents each, and stands in for it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbllm.backends.cuda.toolkit import cuda, intrinsic
from nbllm.dtypes import Array

_FLOAT = ir.FloatType()
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_QUAD = types.UniTuple(types.float32, 4)
_GLOBAL = 1  # NVVM's address space


def _address(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    """The address of matrix[row, column], the first three arguments.

    Unlike indexing, it has no test for wrapping.
    """
    kind, *index_kinds = signature.args[:3]
    matrix = context.make_array(kind)(context, build, arguments[0])
    row, column = (
        context.cast(build, *pair, types.int64) for pair in zip(arguments[1:3], index_kinds, strict=True)
    )
    stride = build.extract_value(matrix.strides, 0)
    offset = build.add(build.mul(row, stride), build.mul(column, _INT64(kind.dtype.bitwidth // 8)))
    return build.gep(build.bitcast(matrix.data, cgutils.voidptr_t), [offset])


def _loader(element: ir.Type, kind: Any, count: int) -> Any:
    size = count * kind.bitwidth // 8

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        stored = ir.VectorType(element, count) if count > 1 else element
        loaded = build.load(
            build.bitcast(_address(context, build, signature, arguments), stored.as_pointer()), align=size
        )
        if count == 1:
            return loaded
        parts = [build.extract_element(loaded, _INT32(at)) for at in range(count)]
        return context.make_tuple(build, signature.return_type, parts)

    def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
        return (types.UniTuple(kind, count) if count > 1 else kind)(matrix, row, column), emit

    return intrinsic(load)


load_float = _loader(_FLOAT, types.float32, 1)
load_quad = _loader(_FLOAT, types.float32, 4)
load_half = _loader(_INT16, types.uint16, 1)
load_half_quad = _loader(_INT16, types.uint16, 4)


@intrinsic
def row_as(_: Any, matrix: Any, row: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        array = context.make_array(matrix)(context, build, arguments[0])
        offset = build.mul(arguments[1], build.extract_value(array.strides, 0))
        start = build.gep(build.bitcast(array.data, cgutils.voidptr_t), [offset])
        return build.bitcast(start, context.get_value_type(result))

    return result(matrix, types.int64, element), emit


@intrinsic
def at_address(_: Any, address: Any, count: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        kind = context.get_value_type(result)
        return build.addrspacecast(build.inttoptr(arguments[0], kind.pointee.as_pointer(_GLOBAL)), kind)

    return result(types.int64, count, element), emit


def table_reader(name: str, words: Array) -> Any:
    kind = ir.ArrayType(_INT16, len(words))

    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        table = build.module.globals.get(name)
        if table is None:
            table = ir.GlobalVariable(build.module, kind, name, _GLOBAL)
            table.initializer = kind(words.tolist())
            table.global_constant = True
            table.linkage = "linkonce_odr"  # so that the functions of a kernel share one copy
        return build.zext(build.load(build.gep(table, [_INT64(0), arguments[0]])), _INT64)

    def read(_: Any, index: Any) -> Any:
        return types.int64(types.int64), emit

    return intrinsic(read)


@intrinsic
def store_float(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address = _address(context, build, signature, arguments)
        build.store(arguments[3], build.bitcast(address, _FLOAT.as_pointer()))
        return context.get_dummy_value()

    return types.void(matrix, row, column, types.float32), emit


@intrinsic
def store_quad(_: Any, matrix: Any, row: Any, column: Any, quad: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        vector = ir.VectorType(_FLOAT, 4)(ir.Undefined)
        for at, value in enumerate(cgutils.unpack_tuple(build, arguments[3])):
            vector = build.insert_element(vector, value, _INT32(at))
        pointer = build.bitcast(_address(context, build, signature, arguments), vector.type.as_pointer())
        build.store(vector, pointer, align=16)
        return context.get_dummy_value()

    return types.void(matrix, row, column, _QUAD), emit


@intrinsic
def is_aligned(_: Any, matrix: Any, row: Any, column: Any, size: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address = build.ptrtoint(_address(context, build, signature, arguments), _INT64)
        return build.icmp_unsigned("==", build.and_(address, build.sub(arguments[3], _INT64(1))), _INT64(0))

    return types.boolean(matrix, row, column, types.int64), emit


@cuda.jit(device=True)
def fma(a: Any, b: Any, c: Any) -> Any:
    return cuda.fma(a, b, c)


@cuda.jit(device=True)
def shuffle_xor(value: Any, distance: int) -> Any:
    return cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
