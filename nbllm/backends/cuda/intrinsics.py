"""What CUDA Python lacks, as LLVM IR and inline PTX. twins.py documents each, and stands in for it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbllm.backends.cuda.toolkit import cuda, intrinsic

_FLOAT, _INT16, _INT32, _INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_QUAD, _WORDS = types.UniTuple(types.float32, 4), types.UniTuple(types.uint32, 4)
_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces


def _address(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    """Of matrix[row, column], the first three arguments. Unlike indexing, it has no test for wrapping."""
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


load_float, load_quad = _loader(_FLOAT, types.float32, 1), _loader(_FLOAT, types.float32, 4)
load_half, load_half_quad = _loader(_INT16, types.uint16, 1), _loader(_INT16, types.uint16, 4)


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


def _float_instruction(instruction: str) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return build.asm(
            ir.FunctionType(_FLOAT, [_FLOAT]), f"{instruction} $0, $1;", "=f,f", arguments, False
        )

    return intrinsic(lambda _, x: (types.float32(types.float32), emit))


near_sin, near_cos = _float_instruction("sin.approx.f32"), _float_instruction("cos.approx.f32")
nearest_whole = _float_instruction("cvt.rni.f32.f32")


def _instruction(
    build: ir.IRBuilder, result: ir.Type, text: str, constraints: str, *values: ir.Value
) -> ir.Value:
    """One that the compiler may not move past memory accesses, or into branches that divide a warp."""
    kind = ir.FunctionType(result, [value.type for value in values])
    clobbers = ",".join(filter(None, [constraints, "~{memory}"]))
    return build.call(ir.InlineAsm(kind, text, clobbers, side_effect=True), values, attrs=["convergent"])


def _shared_address(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    """As `_address`, for a shared matrix of bytes. Its 32 bits take half the registers."""
    kind, *index_kinds = signature.args[:3]
    matrix = context.make_array(kind)(context, build, arguments[0])
    row, column = (
        context.cast(build, *pair, types.int32) for pair in zip(arguments[1:3], index_kinds, strict=True)
    )
    start = build.ptrtoint(build.addrspacecast(matrix.data, ir.IntType(8).as_pointer(_SHARED)), _INT32)
    stride = build.trunc(build.extract_value(matrix.strides, 0), _INT32)
    return build.add(build.add(start, build.mul(row, stride)), column)


def _as_tuple(context: Any, build: ir.IRBuilder, signature: Any, four: ir.Value) -> ir.Value:
    return context.make_tuple(
        build, signature.return_type, [build.extract_value(four, at) for at in range(4)]
    )


def _pack_bf16(build: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    kind = ir.FunctionType(_INT32, [_FLOAT, _FLOAT])
    return build.asm(kind, "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", [high, low], False)


@intrinsic
def pack_bf16(_: Any, low: Any, high: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return _pack_bf16(build, *arguments)

    return types.uint32(types.float32, types.float32), emit


@intrinsic
def store_bf16_quad(_: Any, matrix: Any, row: Any, column: Any, quad: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        values, words = cgutils.unpack_tuple(build, arguments[3]), ir.VectorType(_INT32, 2)(ir.Undefined)
        for at in range(2):
            words = build.insert_element(words, _pack_bf16(build, *values[2 * at : 2 * at + 2]), _INT32(at))
        pointer = build.bitcast(_address(context, build, signature, arguments), words.type.as_pointer())
        build.store(words, pointer, align=8)
        return context.get_dummy_value()

    return types.void(matrix, row, column, _QUAD), emit


@intrinsic
def copy_async(
    _: Any, shared: Any, stage: Any, offset: Any, source: Any, row: Any, column: Any, wanted: Any
) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        target = _shared_address(context, build, signature, arguments)
        start = _address(context, build, types.void(source, row, column), arguments[3:])
        start = build.ptrtoint(build.addrspacecast(start, ir.IntType(8).as_pointer(_GLOBAL)), _INT64)
        size = build.select(arguments[6], _INT32(16), _INT32(0))
        text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
        _instruction(build, ir.VoidType(), text, "r,l,r", target, start, size)
        return context.get_dummy_value()

    return types.void(shared, stage, offset, source, row, column, types.boolean), emit


def _statement(text: str) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        _instruction(build, ir.VoidType(), text, "")
        return context.get_dummy_value()

    return intrinsic(lambda _: (types.void(), emit))


commit_copies, wait_for_older_copies = (
    _statement("cp.async.commit_group;"),
    _statement("cp.async.wait_group 1;"),
)


def _matrix_loader(modifier: str) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        address = _shared_address(context, build, signature, arguments)
        text = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        words = _instruction(build, ir.LiteralStructType([_INT32] * 4), text, "=r,=r,=r,=r,r", address)
        return _as_tuple(context, build, signature, words)

    return intrinsic(lambda _, shared, row, column: (_WORDS(shared, row, column), emit))


load_matrices, load_transposed = _matrix_loader(""), _matrix_loader(".trans")


@intrinsic
def mma(_: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        text = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        values = [value for each in arguments for value in cgutils.unpack_tuple(build, each)]
        constraints = ",".join(["=f"] * 4 + ["r"] * 6 + ["f"] * 4)
        sums = _instruction(build, ir.LiteralStructType([_FLOAT] * 4), text, constraints, *values)
        return _as_tuple(context, build, signature, sums)

    return _QUAD(_WORDS, types.UniTuple(types.uint32, 2), _QUAD), emit


@cuda.jit(device=True)
def fma(a: Any, b: Any, c: Any) -> Any:
    return cuda.fma(a, b, c)


@cuda.jit(device=True)
def shuffle_xor(value: Any, distance: int) -> Any:
    return cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)
