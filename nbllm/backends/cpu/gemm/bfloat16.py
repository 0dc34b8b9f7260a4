"""bf16 products, which cast both operands to bfloat16, two to a word.

A goes to the nearest value. B, which holds the weights, is rounded stochastically: most models are published
in bfloat16, so rounding to the nearest would undo a weight's training until it had moved by half a step.
"""

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.compiler import subroutine
from nbllm.backends.cpu.gemm.instructions import HALF_WORD
from nbllm.backends.cpu.gemm.packing import WORD_BLOCK, Format, padded_depth
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.simd.integers import INTEGERS, from_bits
from nbllm.backends.cpu.simd.primitives import FLOAT, INT32, INT64, MatrixValue, primitive
from nbllm.backends.cpu.simd.vector import Builder, Value, load_lanes, load_whole, store_whole
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Out

QUIET_NAN = 0x7FC0
#: 2³² divided by the golden ratio. The high half of a product with it is an evenly spread hash.
GOLDEN = 0x9E3779B1


def _high_half(build: Builder, x: Value, added: Value) -> Value:
    words = added.type
    rounded = build.lshr(build.add(build.bitcast(x, words), added), words(16))
    return build.select(build.fcmp_unordered("uno", x, x), words(QUIET_NAN), rounded)


def _nearest(build: Builder, x: Value) -> Value:
    """Casts to the nearest bf16, in the low half of each word. A tie goes to the even neighbour."""
    words = ir.VectorType(INT32, x.type.count)
    is_odd = build.and_(build.lshr(build.bitcast(x, words), words(16)), words(1))
    return _high_half(build, x, build.add(is_odd, words(0x7FFF)))


@primitive(INTEGERS)
def _stochastic(build: Builder, x: Value) -> Value:
    """Casts to bf16 with stochastic rounding.

    A hash of the value is the random number, so that runs repeat.
    """
    words = ir.VectorType(INT32, x.type.count)
    hashed = build.mul(build.bitcast(x, words), words(GOLDEN - 2**32))
    return _high_half(build, x, build.lshr(hashed, words(16)))


@primitive(types.void)
def _cast_row(
    build: Builder, target: MatrixValue, at: Value, source: MatrixValue, i: Value, p: Value, is_b: Value
) -> None:
    halves = ir.VectorType(HALF_WORD, WORD_BLOCK)
    x = load_lanes(build, source, i, p, WORD_BLOCK)
    with build.if_else(is_b) as branches:
        for branch, rounding in zip(branches, (_stochastic, _nearest), strict=True):
            with branch:
                build.store(build.trunc(rounding(build, x), halves), target.pointer(i, at, halves), align=4)


@subroutine
def _cast_columns(target: Out, source: Out) -> None:
    for word in range(len(source) // 2):
        for j in range(0, source.shape[1], WIDTH):
            low = load_whole(source, 2 * word, j)
            high = load_whole(source, 2 * word + 1, j)
            store_whole(target, word, j, from_bits(_stochastic(low) | _stochastic(high) << 16))


def _sum_tile(build: Builder, tile: RegisterTile, operands: Operands) -> list[Value]:
    floats = ir.VectorType(FLOAT, WIDTH)
    words = build.udiv(padded_depth(build, operands.a), INT64(2))
    sums = tile.multiply(build, [floats(0.0)] * tile.rows, operands, INT64(0), words)
    return [build.bitcast(row, floats) for row in sums]


BFLOAT16_PAIRS = Format(
    "bfloat16",
    "bf16",
    group=WORD_BLOCK,
    header_words=0,
    values_per_word=2,
    convert_row=_cast_row,
    convert_columns=_cast_columns,
    sum_tile=_sum_tile,
)
