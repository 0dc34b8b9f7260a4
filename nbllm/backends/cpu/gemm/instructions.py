"""The multiply-add instructions that micro-kernels are made of, each with a twin in plain arithmetic.

A register is lanes of 32-bit words, and a word holds one float32, two bfloat16 or four bytes. Sums are words
too. A twin has its instruction's lane layout and limits, and runs on any processor, so tests can use it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from llvmlite import ir

from nbllm.backends.cpu.simd.primitives import FLOAT, call_llvm, shuffle
from nbllm.backends.cpu.simd.vector import Builder, Value

#: Gives the new sums from the old ones, a register of A and a register of B.
type Emit = Callable[[Builder, Value, Value, Value], Value]

BYTE = ir.IntType(8)
HALF_WORD = ir.IntType(16)


class _BFloat16(ir.Type):
    """LLVM's bfloat type, for which llvmlite has no class."""

    def __str__(self) -> str:
        return "bfloat"


BFLOAT16 = _BFloat16()


@dataclass(frozen=True)
class Instruction:
    name: str
    lanes: int
    emit: Emit
    plain: Emit
    #: The instruction multiplies matrices of 2 × 2 words: two rows of A by two columns of B. The others go
    #: lane by lane.
    is_matrix: bool = False
    #: It takes B's bytes as signed, as it does A's.
    is_signed: bool = False
    #: It adds pairs of products in 16 bits.
    saturates: bool = False

    def twin(self) -> "Instruction":
        return replace(self, name=f"{self.name}_twin", emit=self.plain)


def _as(build: Builder, element: ir.Type, per_word: int, words: Value) -> Value:
    return build.bitcast(words, ir.VectorType(element, words.type.count * per_word))


def _fma(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    total, x, y = (_as(build, FLOAT, 1, each) for each in (sums, a, b))
    product = build.fmul(x, y, flags=["contract"])
    return build.bitcast(build.fadd(total, product, flags=["contract"]), sums.type)


def _vpdpbusd(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Emits x86's dot product of bytes.

    x86 takes one factor's bytes as unsigned, and here and below that is B.
    """
    return call_llvm(build, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, b, a)


def _vpmaddubsw(of_bytes: str, of_pairs: str, build: Builder, sums: Value, a: Value, b: Value) -> Value:
    halves = ir.VectorType(HALF_WORD, 2 * sums.type.count)
    pairs = call_llvm(build, of_bytes, halves, _as(build, BYTE, 4, b), _as(build, BYTE, 4, a))
    return build.add(sums, call_llvm(build, of_pairs, sums.type, pairs, halves(1)))


def _on_bytes(intrinsic: str, build: Builder, sums: Value, a: Value, b: Value) -> Value:
    return call_llvm(build, intrinsic, sums.type, sums, _as(build, BYTE, 4, a), _as(build, BYTE, 4, b))


def _on_bfloat16(intrinsic: str, build: Builder, sums: Value, a: Value, b: Value) -> Value:
    total = _as(build, FLOAT, 1, sums)
    x = _as(build, BFLOAT16, 2, a)
    y = _as(build, BFLOAT16, 2, b)
    return build.bitcast(call_llvm(build, intrinsic, total.type, total, x, y), sums.type)


def _byte_products(build: Builder, a: Value, b: Value, signed_b: bool) -> list[Value]:
    extend_b = build.ashr if signed_b else build.lshr
    products = []
    for shift in (24, 16, 8, 0):
        x = build.ashr(build.shl(a, a.type(shift)), a.type(24))
        y = extend_b(build.shl(b, b.type(shift)), b.type(24))
        products.append(build.mul(x, y))
    return products


def _plain_bytes(build: Builder, sums: Value, a: Value, b: Value, signed_b: bool = False) -> Value:
    for product in _byte_products(build, a, b, signed_b):
        sums = build.add(sums, product)
    return sums


def _plain_pairs(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Imitates vpmaddubsw, in which the sum of two neighbouring products saturates at 16 bits."""
    products = _byte_products(build, a, b, signed_b=False)
    for pair in build.add(*products[:2]), build.add(*products[2:]):
        for beyond, limit in (">", sums.type(2**15 - 1)), ("<", sums.type(-(2**15))):
            pair = build.select(build.icmp_signed(beyond, pair, limit), limit, pair)
        sums = build.add(sums, pair)
    return sums


def _plain_bfloat16(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    upper = a.type(-(2**16))
    shift = a.type(16)
    sums = _fma(build, sums, build.and_(a, upper), build.and_(b, upper))
    return _fma(build, sums, build.shl(a, shift), build.shl(b, shift))


def _plain_matrix(by_lanes: Emit, build: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Imitates a matrix instruction.

    Lane 2r + c sums words 2r and 2r + 1 of A times words 2c and 2c + 1 of B.
    """
    for word in (0, 1):
        rows = shuffle(build, a, a, [word, word, 2 + word, 2 + word])
        columns = shuffle(build, b, b, [word, 2 + word, word, 2 + word])
        sums = by_lanes(build, sums, rows, columns)
    return sums


_plain_signed = partial(_plain_bytes, signed_b=True)
_pairs_512 = partial(_vpmaddubsw, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
_pairs_256 = partial(_vpmaddubsw, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
_vdpbf16ps = partial(_on_bfloat16, "llvm.x86.avx512bf16.dpbf16ps.512")
_sdot = partial(_on_bytes, "llvm.aarch64.neon.sdot.v4i32.v16i8")
_smmla = partial(_on_bytes, "llvm.aarch64.neon.smmla.v4i32.v16i8")
_bfmmla = partial(_on_bfloat16, "llvm.aarch64.neon.bfmmla")

FMA = Instruction("fma", 16, _fma, _fma)
VPDPBUSD_512 = Instruction("vpdpbusd_512", 16, _vpdpbusd, _plain_bytes)
VPDPBUSD_256 = Instruction("vpdpbusd_256", 8, _vpdpbusd, _plain_bytes)
VPMADDUBSW_512 = Instruction("vpmaddubsw_512", 16, _pairs_512, _plain_pairs, saturates=True)
VPMADDUBSW_256 = Instruction("vpmaddubsw_256", 8, _pairs_256, _plain_pairs, saturates=True)
VDPBF16PS = Instruction("vdpbf16ps", 16, _vdpbf16ps, _plain_bfloat16)
SDOT = Instruction("sdot", 4, _sdot, _plain_signed, is_signed=True)
SMMLA = Instruction("smmla", 4, _smmla, partial(_plain_matrix, _plain_signed), is_matrix=True, is_signed=True)
BFMMLA = Instruction("bfmmla", 4, _bfmmla, partial(_plain_matrix, _plain_bfloat16), is_matrix=True)
