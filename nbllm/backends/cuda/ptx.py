"""Single instructions that CUDA Python lacks, as inline PTX. Addresses are plain integers.

An instruction that float32 kernels use has a plain twin for the simulator. The others need tensor cores,
which the simulator lacks, and tests/emulator runs them.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from nbllm.backends.cuda.driver.memory import CHUNK_BYTES, host_bytes
from nbllm.backends.cuda.toolkit import COMPILED, intrinsic

_NUMBA_TYPES = {"r": types.int32, "l": types.int64, "f": types.float32}
_LLVM_TYPES = {"r": ir.IntType(32), "l": ir.IntType(64), "f": ir.FloatType()}
_SHARED_SPACE = 3
type Emitter = Callable[[Any, ir.IRBuilder, Any, Sequence[ir.Value]], ir.Value]


def _numba_type(letters: str) -> Any:
    if len(letters) > 1:
        return types.UniTuple(_NUMBA_TYPES[letters[0]], len(letters))
    return _NUMBA_TYPES[letters] if letters else types.void


def _as_function(emit: Emitter, count: int, signature_for: Callable[..., Any]) -> Any:
    if not COMPILED:
        return None

    def typer(context: Any, *arguments: Any) -> Any:
        return signature_for(*arguments), emit

    # Numba counts a typer's parameters.
    parameters = [
        inspect.Parameter(f"p{at}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for at in range(count + 1)
    ]
    typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typer)


def _call(
    build: ir.IRBuilder, text: str, result: str, constraints: list[str], values: list[ir.Value], pure: bool
) -> list[ir.Value]:
    outputs = [_LLVM_TYPES[letter] for letter in result]
    returned = ir.LiteralStructType(outputs) if len(outputs) > 1 else next(iter(outputs), ir.VoidType())
    constraints = [f"={letter}" for letter in result] + constraints + ([] if pure else ["~{memory}"])
    kind = ir.FunctionType(returned, [value.type for value in values])
    code = ir.InlineAsm(kind, text, ",".join(constraints), side_effect=not pure)
    given = build.call(code, values, attrs=["readnone" if pure else "convergent"])
    return [build.extract_value(given, at) for at in range(len(outputs))] if len(outputs) > 1 else [given]


def instruction(text: str, result: str = "", *arguments: str, pure: bool = False, twin: Any = None) -> Any:
    """Makes a function for kernels. Unless it is `pure`, it keeps its place among barriers and stores.

    In `result` and `arguments`, r is an int32, l an int64 and f a float32. Several letters are a tuple.
    """

    def emit(context: Any, build: ir.IRBuilder, signature: Any, given: Sequence[ir.Value]) -> ir.Value:
        values = []
        for letters, value in zip(arguments, given, strict=True):
            is_tuple = len(letters) > 1
            values += [build.extract_value(value, at) for at in range(len(letters))] if is_tuple else [value]
        outputs = _call(build, text, result, list("".join(arguments)), values, pure)
        if len(result) > 1:
            return context.make_tuple(build, signature.return_type, outputs)
        return outputs[0] if result else context.get_dummy_value()

    signature = _numba_type(result)(*map(_numba_type, arguments))
    return _as_function(emit, len(arguments), lambda *_: signature) or twin


def _emit_shared_start(context: Any, build: ir.IRBuilder, signature: Any, given: Any) -> ir.Value:
    memory = build.module.globals.get("dynamic_shared")
    if memory is None:
        memory = ir.GlobalVariable(
            build.module, ir.ArrayType(ir.IntType(8), 0), "dynamic_shared", _SHARED_SPACE
        )
        memory.linkage = "external"
        memory.align = 1024
    return build.ptrtoint(memory, ir.IntType(32))


#: The 32-bit address of the launch's dynamic shared memory.
shared_start = _as_function(_emit_shared_start, 0, lambda: types.int32())

# Arithmetic


def _float_function(name: str, twin: Any) -> Any:
    return instruction(f"{name}.f32 $0, $1;", "f", "f", pure=True, twin=twin)


def _within_a_half_turn(function: Any) -> Any:
    return lambda x: np.float32("nan") if abs(x) > 3.2 else function(x)


exp2 = _float_function("ex2.approx.ftz", np.exp2)
log2 = _float_function("lg2.approx.ftz", np.log2)
reciprocal = _float_function("rcp.approx.ftz", np.reciprocal)
inverse_root = _float_function("rsqrt.approx", lambda x: np.reciprocal(np.sqrt(x)))
nearest_whole = _float_function("cvt.rni.f32", np.rint)
#: These two are accurate only from −π to π.
near_sin = _float_function("sin.approx", _within_a_half_turn(np.sin))
near_cos = _float_function("cos.approx", _within_a_half_turn(np.cos))
#: This maximum ignores a NaN.
maximum = instruction("max.f32 $0, $1, $2;", "f", "f", "f", pure=True, twin=np.fmax)
#: Numba's // has 64 bits, which makes it a call, and one call anywhere in a kernel serializes its wgmma.
divide = instruction("div.u32 $0, $1, $2;", "r", "r", "r", pure=True, twin=operator.floordiv)
#: Gives its argument back. The compiler cannot see through it, so it keeps the value in one 32-bit register.
opaque = instruction("mov.b32 $0, $1;", "r", "r", pure=True)
as_float = instruction(
    "mov.b32 $0, $1;", "f", "r", pure=True, twin=lambda word: np.uint32(word & 0xFFFFFFFF).view(np.float32)
)
shift_right = instruction(
    "shr.u32 $0, $1, $2;",
    "r",
    "r",
    "r",
    pure=True,
    twin=lambda word, bits: (int(word) & 0xFFFFFFFF) >> int(bits),
)


def _permuted(first: int, second: int, choice: int) -> int:
    eight = (int(first) & 0xFFFFFFFF | (int(second) & 0xFFFFFFFF) << 32).to_bytes(8, "little")
    return int.from_bytes((eight[choice >> 4 * at & 7] for at in range(4)), "little")


#: Each nibble of the last argument picks one of the eight bytes of the first two.
permute = instruction("prmt.b32 $0, $1, $2, $3;", "r", "r", "r", "r", pure=True, twin=_permuted)

# Pairs of 16-bit floats. The first is in the low half of their word.

pack_bf16 = instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "f", "f", pure=True)
#: Packs as float16 if the last argument is set, and otherwise as bf16.
pack_either = instruction(
    "{ .reg .pred p; setp.ne.b32 p, $3, 0; cvt.rn.bf16x2.f32 $0, $2, $1; @p cvt.rn.f16x2.f32 $0, $2, $1; }",
    "r",
    "f",
    "f",
    "r",
    pure=True,
)
unpack_f16 = instruction(
    "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }",
    "ff",
    "r",
    pure=True,
    twin=lambda word: tuple(np.array([word], np.uint32).view(np.float16).astype(np.float32)),
)

# Global memory. What a kernel `read`s must not change while it runs. What it `load`s may.


def _chunk_of(element: type, size: int = CHUNK_BYTES) -> Any:
    def twin(address: int) -> tuple[Any, ...]:
        values: Any = host_bytes(int(address), size).view(element)
        return tuple(values if element is np.float32 else values.tolist())

    return twin


prefetch = instruction("prefetch.global.L2 [$0];", "", "l")
read_word = instruction(
    "ld.global.nc.b32 $0, [$1];", "r", "l", twin=lambda address: _chunk_of(np.uint32, 4)(address)[0]
)
read_two_words = instruction("ld.global.nc.v2.b32 {$0,$1}, [$2];", "rr", "l", twin=_chunk_of(np.uint32, 8))
read_words = instruction("ld.global.nc.v4.b32 {$0,$1,$2,$3}, [$4];", "rrrr", "l", twin=_chunk_of(np.uint32))
read_float = instruction("ld.global.nc.f32 $0, [$1];", "f", "l")
read_floats = instruction("ld.global.nc.v4.f32 {$0,$1,$2,$3}, [$4];", "ffff", "l", twin=_chunk_of(np.float32))
load_word = instruction("ld.global.b32 $0, [$1];", "r", "l")
load_words = instruction("ld.global.v4.b32 {$0,$1,$2,$3}, [$4];", "rrrr", "l")
#: (address, index, limit). They give zeros unless the index is below the limit.
load_word_below = instruction(
    "{ .reg .pred p; setp.lt.s32 p, $2, $3; mov.b32 $0, 0; @p ld.global.b32 $0, [$1]; }", "r", *"lrr"
)
load_two_floats_below = instruction(
    "{ .reg .pred p; setp.lt.s32 p, $3, $4; mov.b32 $0, 0; mov.b32 $1, 0; "
    "@p ld.global.v2.f32 {$0,$1}, [$2]; }",
    "ff",
    *"lrr",
)
store_word = instruction("st.global.b32 [$0], $1;", "", "l", "r")
store_words = instruction("st.global.v4.b32 [$0], {$1,$2,$3,$4};", "", "l", "rrrr")
store_float = instruction("st.global.f32 [$0], $1;", "", "l", "f")
store_floats = instruction("st.global.v4.f32 [$0], {$1,$2,$3,$4};", "", "l", "ffff")
store_two_floats = instruction("st.global.v2.f32 [$0], {$1,$2};", "", "l", "f", "f")

# Shared memory

load_shared_word = instruction("ld.shared.b32 $0, [$1];", "r", "r")
load_shared_words = instruction("ld.shared.v4.b32 {$0,$1,$2,$3}, [$4];", "rrrr", "r")
load_shared_floats = instruction("ld.shared.v4.f32 {$0,$1,$2,$3}, [$4];", "ffff", "r")
store_shared_word = instruction("st.shared.b32 [$0], $1;", "", "r", "r")
store_shared_two_floats = instruction("st.shared.v2.f32 [$0], {$1,$2};", "", "r", "f", "f")

# Copies to shared memory, which land some time before their group is waited for. The target comes first.

#: (target, matrix, row, bytes from row to row)
copy_chunk = instruction(
    "{ .reg .b64 a; mad.wide.u32 a, $2, $3, $1; cp.async.cg.shared.global [$0], [a], 16; }", "", *"rlrr"
)
#: (target, source, chunks to add to it, whether to copy)
copy_chunk_if = instruction(
    "{ .reg .pred p; .reg .b64 a; mad.wide.u32 a, $2, 16, $1; setp.ne.b32 p, $3, 0; "
    "@p cp.async.cg.shared.global [$0], [a], 16; }",
    "",
    *"rlrr",
)
#: (target, source, bytes to read). Zeros fill the rest of the 16.
copy_padded_chunk = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", *"rlr")
copy_word = instruction("cp.async.ca.shared.global [$0], [$1], 4;", "", *"rl")
commit_copies = instruction("cp.async.commit_group;")


@functools.cache
def waiting_for_copies(pending: int) -> Any:
    return instruction(f"cp.async.wait_group {pending};")


wait_for_all_copies = waiting_for_copies(0)

# What the lanes of a warp do together

#: The lane's number. The compiler cannot hoist it, so nothing that follows from it is held longer.
lane_here = instruction("mov.u32 $0, %laneid;", "r")
sync_warp = instruction("bar.warp.sync -1;")
warp_min = instruction("redux.sync.min.s32 $0, $1, -1;", "r", "r")
warp_max = instruction("redux.sync.max.s32 $0, $1, -1;", "r", "r")
#: Gives the first lane's value, which shows the compiler that all lanes agree.
uniform = instruction("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "r", "r")
#: Four 8 × 8 matrices of 16-bit values. Each lane names one row, and gets two neighbours of each matrix.
load_matrices = instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];", "rrrr", "r")
load_transposed = instruction(
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0,$1,$2,$3}, [$4];", "rrrr", "r"
)
store_matrices = instruction("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1,$2,$3,$4};", "", "r", "rrrr")
#: a (16, 16) · b (16, 8) + c.
#: Element e of a lane's c is in row lane / 4 + 8 (e / 2), column 2 (lane % 4) + e % 2.
mma = instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, "
    "{$10,$11,$12,$13};",
    "ffff",
    "rrrr",
    "rr",
    "ffff",
)

# Hopper's barriers in shared memory, its copy engine and its products

init_barrier = instruction("mbarrier.init.shared.b64 [$0], $1;", "", *"rr")
arrive = instruction("mbarrier.arrive.shared.b64 _, [$0];", "", "r")
arrive_and_expect_bytes = instruction("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "", *"rr")
#: (barrier, parity of the phase that must have ended). The braces make the label local.
wait_for_phase = instruction(
    "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [$0], $1; @!p bra again; }", "", *"rr"
)
#: (target, tensor map, column, row, barrier)
load_box = instruction(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1, {$2, $3}], [$4];",
    "",
    *"rlrrr",
)
#: (source, tensor map, column, row)
store_box = instruction(
    "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$1, {$2, $3}], [$0]; cp.async.bulk.commit_group;",
    "",
    *"rlrr",
)
acquire_tensor_map = instruction("fence.proxy.tensormap::generic.acquire.sys [$0], 128;", "", "l")
show_to_copy_engine = instruction("fence.proxy.async.shared::cta;")
begin_products = instruction("wgmma.fence.sync.aligned;")
commit_products = instruction("wgmma.commit_group.sync.aligned;")
wait_for_older_products = instruction("wgmma.wait_group.sync.aligned 1;")


@functools.cache
def waiting_for_stores(pending: int) -> Any:
    """Waits until the copy engine has read all of this thread's boxes but the latest `pending`."""
    return instruction(f"cp.async.bulk.wait_group.read {pending};")


def _on_sums(text: str, count: int, integers: int) -> Any:
    """Makes a function of a local array, whose `count` sums it updates in place, and of some int32."""

    def emit(context: Any, build: ir.IRBuilder, signature: Any, given: Sequence[ir.Value]) -> ir.Value:
        data = context.make_array(signature.args[0])(context, build, given[0]).data
        places = [build.gep(data, [ir.IntType(32)(at)]) for at in range(count)]
        constraints = [*map(str, range(count)), *"r" * integers]
        values = [*map(build.load, places), *given[1:]]
        for place, value in zip(
            places, _call(build, text, "f" * count, constraints, values, False), strict=True
        ):
            build.store(value, place)
        return context.get_dummy_value()

    return _as_function(emit, 1 + integers, lambda sums, *_: types.void(sums, *[types.int32] * integers))


def wgmma(columns: int, transpose_a: bool, transpose_b: bool) -> Any:
    """Makes the function sums += A (64, 16) · B (columns, 16)ᵀ of (sums, a, b), for four warps together.

    a and b are the low words of descriptors. The high word says that 1,024 bytes lie between one run of eight
    rows and the next, and that rows have the 128-byte swizzle.
    """
    count = columns // 2
    sums = ",".join(f"${at}" for at in range(count))
    text = (
        f"{{ .reg .b64 a, b; mov.b64 a, {{${2 * count}, 0x40000040}}; "
        f"mov.b64 b, {{${2 * count + 1}, 0x40000040}}; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{sums}}}, a, b, 1, 1, 1, "
        f"{int(transpose_a)}, {int(transpose_b)}; }}"
    )
    return _on_sums(text, count, 2)


def waiting_for_sums(columns: int) -> Any:
    """Makes the wait for all products. It names the sums, so that no use of them can move above it."""
    return _on_sums("wgmma.wait_group.sync.aligned 0;", columns // 2, 0)
