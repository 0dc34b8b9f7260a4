"""The int8 product for few tokens. It multiplies a weight's own codes, 64 at a time, and decodes no float.

x is quantized to bytes, and every four of its values have their own scale, since one instruction sums four
products into a lane. The layouts of the blocks are described in `nbllm.dtypes.decoders`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.gemm.instructions import BYTE, Instruction
from nbllm.backends.cpu.gemm.int8 import MAGNITUDE, ROUNDER, ROUNDER_BITS, TINY, larger
from nbllm.backends.cpu.simd.primitives import (
    FLOAT,
    INT32,
    INT64,
    MatrixValue,
    join,
    primitive,
    shuffle,
    split,
)
from nbllm.backends.cpu.simd.vector import Builder, Value, load_lanes
from nbllm.backends.cpu.simd.weights import VALUES, multiply_add
from nbllm.dtypes import DType

UNIT = 64
LANES = UNIT // 4
#: A quantized unit of x is three vectors: its codes, their scales, and the sum of each lane.
CODES, SCALES, SUMS, UNIT_WORDS = range(0, 4 * LANES, LANES)

_WORDS = ir.VectorType(INT32, LANES)
_FLOATS = ir.VectorType(FLOAT, LANES)
_EVERY_BYTE = 0x01010101


class Unit(NamedTuple):
    """64 weights, each (code − the layout's zero) · its lane's scale − any least value of its lane."""

    codes: Value
    scales: Value
    least: Value | None = None


class _Reader:
    """Emits the loads and bit operations that take a stretch of a row apart."""

    def __init__(self, build: Builder, start: Value) -> None:
        self.build = build
        self._start = start

    def load(self, at: int, element: ir.Type, count: int) -> Value:
        kind = ir.VectorType(element, count)
        return self.build.load(
            self.build.bitcast(self.build.gep(self._start, [INT64(at)]), kind.as_pointer()), align=1
        )

    def words(self, count: int, *starts: int) -> Value:
        return join(self.build, [self.load(at, INT32, count) for at in starts])

    def halves(self, count: int, *starts: int) -> Value:
        halves = join(self.build, [self.load(at, ir.HalfType(), count) for at in starts])
        return self.build.fpext(halves, ir.VectorType(FLOAT, halves.type.count))

    def spread(self, values: Value, lanes: Sequence[int], count: int = LANES) -> Value:
        """Fills equal parts of a vector with each of those lanes."""
        return shuffle(self.build, values, values, _repeated(lanes, count))

    def bits(self, words: Value, shifts: Sequence[int], mask: int) -> Value:
        """Shifts equal parts of the vector by each of `shifts`, and masks every byte."""
        shifted = self.build.lshr(words, words.type(_repeated(shifts, words.type.count)))
        return self.build.and_(shifted, words.type(mask * _EVERY_BYTE))

    def above(self, nibbles: Value, high_bits: Value) -> Value:
        return self.build.or_(nibbles, self.build.shl(high_bits, high_bits.type(4)))


def _repeated(items: Sequence[int], count: int) -> list[int]:
    return [item for item in items for _ in range(count // len(items))]


def _pair_of_blocks(read: _Reader, size: int) -> Unit:
    """Reads the scales and the nibbles of two blocks of 32, which each end in their nibbles."""
    first = size - 16
    nibbles = read.bits(read.words(4, first, first, size + first, size + first), [0, 4, 0, 4], 15)
    return Unit(nibbles, read.spread(read.halves(1, 0, size), [0, 1]))


def _q4_0(read: _Reader) -> Iterator[Unit]:
    yield _pair_of_blocks(read, 18)


def _q5_0(read: _Reader) -> Iterator[Unit]:
    build = read.build
    unit = _pair_of_blocks(read, 22)
    nibbles = build.bitcast(unit.codes, ir.VectorType(BYTE, UNIT))
    has_fifth = build.bitcast(read.words(1, 2, 24), ir.VectorType(ir.IntType(1), UNIT))
    codes = build.select(has_fifth, build.add(nibbles, nibbles.type(16)), nibbles)
    yield unit._replace(codes=build.bitcast(codes, _WORDS))


def _signed_q8_0(read: _Reader) -> Iterator[Unit]:
    yield Unit(read.words(8, 2, 36), read.spread(read.halves(1, 0, 34), [0, 1]))


def _q8_0(read: _Reader) -> Iterator[Unit]:
    for unit in _signed_q8_0(read):
        yield unit._replace(codes=read.build.xor(unit.codes, _WORDS(128 * _EVERY_BYTE - 2**32)))


def _scales_and_mins(read: _Reader) -> Value:
    """The eight scales of a Q4_K or Q5_K block, and then its eight least values."""
    build = read.build
    header = read.words(4, 0)
    low = build.lshr(read.spread(header, [1, 3, 2, 3], 4), header.type([0, 0, 0, 4]))
    low = build.and_(low, header.type([mask * _EVERY_BYTE for mask in (63, 15, 63, 15)]))
    high = build.lshr(read.spread(header, [1, 2], 4), header.type(2))
    high = build.and_(high, header.type([mask * _EVERY_BYTE for mask in (0, 48, 0, 48)]))
    counts = build.uitofp(build.bitcast(build.or_(low, high), ir.VectorType(BYTE, LANES)), _FLOATS)
    return build.fmul(counts, read.spread(read.halves(2, 0), [0, 1]))


def _with_mins(read: _Reader, start: int) -> Iterator[Unit]:
    factors = _scales_and_mins(read)
    for pair in range(0, 8, 2):
        at = start + 16 * pair
        nibbles = read.bits(read.words(8, at, at), [0, 4], 15)
        yield Unit(
            nibbles, read.spread(factors, [pair, pair + 1]), read.spread(factors, [pair + 8, pair + 9])
        )


def _q4_k(read: _Reader) -> Iterator[Unit]:
    return _with_mins(read, 16)


def _q5_k(read: _Reader) -> Iterator[Unit]:
    for number, unit in enumerate(_with_mins(read, 48)):
        fifth = read.bits(read.words(8, 16, 16), [2 * number, 2 * number + 1], 1)
        yield unit._replace(codes=read.above(unit.codes, fifth))


def _q6_k(read: _Reader) -> Iterator[Unit]:
    counts = read.build.sitofp(read.load(192, BYTE, LANES), _FLOATS)
    scales = read.build.fmul(counts, read.spread(read.halves(1, 208), [0]))
    for number in range(4):
        half, upper = divmod(number, 2)
        nibbles = read.bits(read.words(16, 64 * half), [4 * upper], 15)
        high_bits = read.bits(read.words(8, 128 + 32 * half, 128 + 32 * half), [4 * upper, 4 * upper + 2], 3)
        yield Unit(read.above(nibbles, high_bits), read.spread(scales, range(4 * number, 4 * number + 4)))


@dataclass(frozen=True)
class Layout:
    #: Reads the units of one span of a row.
    units: Callable[[_Reader], Iterator[Unit]]
    #: A span's weights and bytes.
    span: int
    span_bytes: int
    #: The code that stands for zero, or None where lanes have least values.
    zero: int | None


#: The types that make up most files. The others are decoded to float32.
LAYOUTS = {
    DType.Q4_0: Layout(_q4_0, UNIT, 36, 8),
    DType.Q5_0: Layout(_q5_0, UNIT, 44, 16),
    DType.Q8_0: Layout(_q8_0, UNIT, 68, 128),
    DType.Q4_K: Layout(_q4_k, 256, 144, None),
    DType.Q5_K: Layout(_q5_k, 256, 176, None),
    DType.Q6_K: Layout(_q6_k, 256, 210, 32),
}


def layout_for(dtype: DType, instruction: Instruction) -> Layout:
    """x86 takes the weights' codes as unsigned, and Arm as signed. They differ only for Q8_0."""
    if dtype is DType.Q8_0 and instruction.is_signed:
        return Layout(_signed_q8_0, UNIT, 68, 0)
    return LAYOUTS[dtype]


def largest_code(dtype: DType, instruction: Instruction) -> int:
    """Where two products must fit 16 bits, 8-bit weights leave x only 7."""
    return 63 if dtype is DType.Q8_0 and instruction.saturates else 127


def _over_lanes(build: Builder, values: Value, combine: Callable[..., Value]) -> Value:
    """Gives each value the combination of the four in its lane."""
    for distance in (1, 2):
        values = combine(build, values, shuffle(build, values, values, [at ^ distance for at in range(UNIT)]))
    return values


def unit_quantizer(layout: Layout, largest: int) -> Callable[..., None]:
    floats = ir.VectorType(FLOAT, UNIT)
    words = ir.VectorType(INT32, UNIT)
    firsts = list(range(0, UNIT, 4))

    @primitive(types.void)
    def quantize_unit(
        build: Builder, target: MatrixValue, source: MatrixValue, t: Value, unit: Value
    ) -> None:
        def write(word: int, value: Value) -> None:
            at = build.add(build.mul(unit, INT64(UNIT_WORDS)), INT64(word))
            build.store(value, target.pointer(t, at, value.type), align=4)

        x = load_lanes(build, source, t, build.mul(unit, INT64(UNIT)), UNIT)
        magnitudes = _over_lanes(build, build.and_(build.bitcast(x, words), words(MAGNITUDE)), larger)
        peaks = build.bitcast(shuffle(build, magnitudes, magnitudes, firsts), _FLOATS)
        inverses = build.fdiv(_FLOATS(largest), build.fadd(peaks, _FLOATS(TINY)))
        inverses = shuffle(build, inverses, inverses, _repeated(range(LANES), UNIT))
        rounded = build.bitcast(multiply_add(build, x, inverses, floats(ROUNDER)), words)
        totals = _over_lanes(build, build.sub(rounded, words(ROUNDER_BITS)), Builder.add)
        sums = shuffle(build, totals, totals, firsts)
        scales = build.fmul(peaks, _FLOATS(1 / largest))
        write(CODES, build.trunc(rounded, ir.VectorType(BYTE, UNIT)))
        write(SCALES, scales)
        if layout.zero is None:
            write(SUMS, build.fneg(build.fmul(build.sitofp(sums, _FLOATS), scales)))
        else:
            write(SUMS, build.mul(sums, _WORDS(-layout.zero)))

    return quantize_unit


def span_adder(layout: Layout, instruction: Instruction) -> Callable[..., Value]:
    @primitive(VALUES)
    def add_span(build: Builder, totals: Value, _: Value, row: Value, span: Value, x: Value) -> Value:
        weights = _Reader(build, build.gep(row, [build.mul(span, INT64(layout.span_bytes))]))
        first_word = build.mul(span, INT64(layout.span // UNIT * UNIT_WORDS))
        inputs = _Reader(build, build.bitcast(build.gep(x, [first_word]), BYTE.as_pointer()))
        for number, unit in enumerate(layout.units(weights)):
            at = number * UNIT_WORDS
            codes, scales, sums = (inputs.words(LANES, 4 * (at + part)) for part in (CODES, SCALES, SUMS))
            if unit.least is not None:
                totals = multiply_add(build, unit.least, build.bitcast(sums, _FLOATS), totals)
                sums = _WORDS(0)
            registers = (split(build, each, instruction.lanes) for each in (sums, codes, unit.codes))
            products = join(build, [instruction.emit(build, *each) for each in zip(*registers, strict=True)])
            scaled = build.fmul(build.sitofp(products, _FLOATS), build.bitcast(scales, _FLOATS))
            totals = multiply_add(build, scaled, unit.scales, totals)
        return totals

    return add_span
