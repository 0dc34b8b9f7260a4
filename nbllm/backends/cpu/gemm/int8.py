"""int8 products, which quantize both operands to bytes.

Along the depth, every 64 values of both operands are first mixed by a Hadamard transform. It is orthogonal,
so the product stays the same, and it spreads an outlier over all 64. Then a whole group of values can share
one scale, and the tile leaves its integer loop only once a group.

A packed group is its scale, the word that its sums start from, and its codes, four to a word.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbllm.backends.cpu.compiler import inline, variant
from nbllm.backends.cpu.gemm.instructions import BYTE
from nbllm.backends.cpu.gemm.packing import WORD_BLOCK, Format, padded_depth
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile, on_stack
from nbllm.backends.cpu.simd.integers import bits_of, from_bits
from nbllm.backends.cpu.simd.primitives import (
    FLOAT,
    INT32,
    INT64,
    MatrixValue,
    fold,
    primitive,
    repeat,
    shuffle,
)
from nbllm.backends.cpu.simd.vector import (
    Builder,
    Value,
    broadcast,
    load_lanes,
    load_whole,
    splat,
    store_whole,
)
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Out

MIXED = WORD_BLOCK
#: The places of a packed group's words.
SCALE = 0
START = 1
CODES = 2
#: The butterflies lengthen each operand by this factor, and its scale takes that back.
GAIN = MIXED**0.5
#: Adding this rounds a float32 to a whole number, and leaves that in the low bits.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000
TINY = 1e-35
#: Without its sign a float orders as an integer, with NaN on top. So a NaN reaches the scale.
MAGNITUDE = 0x7FFFFFFF


@dataclass(frozen=True)
class Codes:
    #: The values that share a scale.
    group: int
    #: Codes lie within ±largest.
    largest: int
    #: The number added to B's codes, for an instruction that wants them unsigned. A's START word cancels it.
    offset: int


def _hadamard(build: Builder, x: Value) -> Value:
    for span in (1, 2, 4, 8, 16, 32):
        partners = shuffle(build, x, x, [lane ^ span for lane in range(MIXED)])
        signs = x.type([-1.0 if lane & span else 1.0 for lane in range(MIXED)])
        x = build.fadd(build.fmul(x, signs, flags=["contract"]), partners, flags=["contract"])
    return x


def larger(build: Builder, a: Value, b: Value) -> Value:
    return build.select(build.icmp_signed(">", a, b), a, b)


def _row_quantizer(codes: Codes) -> Callable[..., None]:
    floats = ir.VectorType(FLOAT, MIXED)
    words = ir.VectorType(INT32, MIXED)

    @primitive(types.void)
    def quantize_row(
        build: Builder, target: MatrixValue, at: Value, source: MatrixValue, i: Value, p: Value, is_b: Value
    ) -> None:
        def write(word: int, value: Value) -> None:
            build.store(value, target.pointer(i, build.add(at, INT64(word)), value.type), align=4)

        starts = [build.add(p, INT64(start)) for start in range(0, codes.group, MIXED)]
        blocks = [_hadamard(build, load_lanes(build, source, i, start, MIXED)) for start in starts]
        peaks = words(0)
        for block in blocks:
            peaks = larger(build, peaks, build.and_(build.bitcast(block, words), words(MAGNITUDE)))
        peak = build.bitcast(fold(build, peaks, larger), FLOAT)
        inverse = repeat(build, build.fdiv(FLOAT(codes.largest), build.fadd(peak, FLOAT(TINY))), MIXED)
        rounder = build.select(is_b, floats(ROUNDER + codes.offset), floats(ROUNDER))
        totals = words(0)
        for number, block in enumerate(blocks):
            steps = build.fmul(block, inverse, flags=["contract"])
            rounded = build.bitcast(build.fadd(steps, rounder, flags=["contract"]), words)
            write(CODES + number * MIXED // 4, build.trunc(rounded, ir.VectorType(BYTE, MIXED)))
            totals = build.add(totals, build.sub(rounded, words(ROUNDER_BITS)))
        write(SCALE, build.fmul(peak, FLOAT(1 / (codes.largest * GAIN))))
        with build.if_then(build.not_(is_b)):
            write(START, build.mul(fold(build, totals, Builder.add), INT32(-codes.offset)))

    return quantize_row


def _sum_tile(group: int, build: Builder, tile: RegisterTile, operands: Operands) -> list[Value]:
    a = operands.a
    b = operands.b
    floats = ir.VectorType(FLOAT, WIDTH)
    groups = build.udiv(build.add(a.shape[1], INT64(group - 1)), INT64(group))
    totals = on_stack(build, floats(0.0), tile.rows)  # the integer sums fill the registers
    with cgutils.for_range(build, groups) as loop:
        at = build.mul(loop.index, INT64(CODES + group // 4))
        scale, start, first = (build.add(at, INT64(word)) for word in (SCALE, START, CODES))
        left = build.sub(padded_depth(build, a), build.mul(loop.index, INT64(group)))
        count = build.select(build.icmp_signed("<", left, INT64(group)), left, INT64(group))
        initial = [repeat(build, build.load(a.pointer(row, start, INT32))) for row in operands.rows]
        sums = tile.multiply(build, initial, operands, first, build.add(first, build.udiv(count, INT64(4))))
        scales = load_whole(build, b, scale, operands.column)
        for total, row, integers in zip(totals, operands.rows, sums, strict=True):
            scaled = build.fmul(build.sitofp(integers, floats), scales)
            term = build.fmul(scaled, broadcast(build, a, row, scale), flags=["contract"])
            build.store(build.fadd(build.load(total, align=4), term, flags=["contract"]), total, align=4)
    return [build.load(total, align=4) for total in totals]


# Each variant of `_quantize_columns` has its own values of these.
LARGEST = 0
OFFSET = 0


@inline
def _two_butterflies(x: Out, p: int, span: int, j: int) -> None:
    a = load_whole(x, p, j)
    b = load_whole(x, p + span, j)
    c = load_whole(x, p + 2 * span, j)
    d = load_whole(x, p + 3 * span, j)
    store_whole(x, p, j, (a + b) + (c + d))
    store_whole(x, p + span, j, (a - b) + (c - d))
    store_whole(x, p + 2 * span, j, (a + b) - (c + d))
    store_whole(x, p + 3 * span, j, (a - b) - (c - d))


def _quantize_columns(target: Out, source: Out) -> None:
    """Quantizes one group of B, whose depth runs down the columns of `source`. It is mixed in place."""
    for j in range(0, source.shape[1], WIDTH):
        peaks = bits_of(splat(0.0))
        for block in range(0, len(source), MIXED):
            for span in (1, 4, 16):
                for n in range(MIXED // 4):
                    low = n & (span - 1)
                    _two_butterflies(source, block + 4 * (n - low) + low, span, j)
            for p in range(block, block + MIXED):
                peaks = max(peaks, bits_of(load_whole(source, p, j)) & MAGNITUDE)
        inverse = float(LARGEST) / (from_bits(peaks) + TINY)
        store_whole(target, SCALE, j, from_bits(peaks) * (1 / (LARGEST * GAIN)))
        for word in range(len(source) // 4):
            codes = bits_of(splat(0.0))
            for byte in range(4):
                rounded = load_whole(source, 4 * word + byte, j) * inverse + (ROUNDER + OFFSET)
                codes = codes | (bits_of(rounded) & 255) << 8 * byte
            store_whole(target, CODES + word, j, from_bits(codes))


def int8_format(name: str, codes: Codes) -> Format:
    return Format(
        name,
        "int8",
        group=codes.group,
        header_words=CODES,
        values_per_word=4,
        convert_row=_row_quantizer(codes),
        convert_columns=variant(_quantize_columns, name, LARGEST=codes.largest, OFFSET=codes.offset),
        sum_tile=partial(_sum_tile, codes.group),
    )


#: A group takes 48 instructions for each register of sums, in all three.
UNSIGNED_BYTES = int8_format("unsigned", Codes(group=192, largest=127, offset=128))
SIGNED_BYTES = int8_format("signed", Codes(group=192, largest=127, offset=0))
#: Two products must fit 16 bits, and 2 · 90 · 180 does. Smaller groups make up for the coarser codes.
SMALL_BYTES = int8_format("small", Codes(group=64, largest=90, offset=90))
