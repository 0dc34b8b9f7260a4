"""Sums of four products of bytes, in each processor's own instructions.

One factor has seven bits. So it may count as signed or unsigned, two products cannot overflow 16 bits, and
every processor gets the same sums.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from nbllm.backends.cpu.integers import INTEGERS
from nbllm.backends.cpu.primitives import call_llvm, primitive, shuffle
from nbllm.backends.cpu.target import FEATURES, WIDTH
from nbllm.backends.cpu.vector import Builder, Value


def _as_lanes_of(build: Builder, bits: int, value: Value) -> Value:
    return build.bitcast(value, ir.VectorType(ir.IntType(bits), value.type.count * 32 // bits))


def _vnni(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    return call_llvm(build, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, a, b)


def _by_pairs(of_bytes: str, of_pairs: str, build: Builder, sums: Value, a: Value, b: Value) -> Value:
    halves = ir.VectorType(ir.IntType(16), 2 * sums.type.count)
    pairs = call_llvm(build, of_bytes, halves, _as_lanes_of(build, 8, a), _as_lanes_of(build, 8, b))
    return build.add(sums, call_llvm(build, of_pairs, sums.type, pairs, halves(1)))


def _sdot(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    factors = _as_lanes_of(build, 8, a), _as_lanes_of(build, 8, b)
    return call_llvm(build, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *factors)


def _portable(build: Builder, sums: Value, a: Value, b: Value) -> Value:
    for shift in range(0, 32, 8):
        x, y = (build.ashr(build.shl(each, sums.type(shift)), sums.type(24)) for each in (a, b))
        sums = build.add(sums, build.mul(x, y))
    return sums


#: By the feature that they need, the best first: a register's lanes, and the instructions for one register.
METHODS: dict[str, tuple[int, Callable[..., Value]]] = {
    "avx512vnni": (16, _vnni),
    "avx512bw": (16, partial(_by_pairs, "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")),
    "avxvnni": (8, _vnni),
    "avx2": (8, partial(_by_pairs, "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")),
    "dotprod": (4, _sdot),
}
METHOD = next((name for name, (lanes, _) in METHODS.items() if name in FEATURES and lanes <= WIDTH), None)


@primitive(INTEGERS)
def add_byte_products(build: Builder, sums: Value, small: Value, signed: Value) -> Value:
    """Adds to each lane the products of the four bytes of `small`, each below 128, and of `signed`."""
    lanes, emit = METHODS[METHOD] if METHOD else (WIDTH, _portable)
    parts = [
        emit(build, *(shuffle(build, x, x, list(range(start, start + lanes))) for x in (sums, small, signed)))
        for start in range(0, WIDTH, lanes)
    ]
    while len(parts) > 1:
        joined = list(range(2 * parts[0].type.count))
        parts = [shuffle(build, low, high, joined) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
