"""The bytes of each block type that nbllm writes. `dtypes.decoders` reads them, and lists their fields.

Every type stores value = level · scale + offset. A group of 16 or 32 values shares a scale and an offset.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gguf.quants import IQ4_NL

from nbllm.dtypes import Array, DType

#: A float16 is a whole number of its own spacing, and at most this many.
_FLOAT16_COUNTS = -2047, 2047


class Fields(NamedTuple):
    """Each has a row of bytes for each block. A count is of its unit, which is a float16."""

    levels: Array
    unit: Array
    counts: Array
    offset_unit: Array
    offset_counts: Array


@dataclass(frozen=True)
class Layout:
    parts: Callable[[Fields], list[Array]]
    levels: tuple[int, int]
    group: int = 32
    #: The range of a scale's count. In a block of one group, the scale is the float16 itself.
    counts: tuple[int, int] = _FLOAT16_COUNTS
    #: The levels are those of IQ4_NL, not all the whole numbers in their range.
    is_uneven: bool = False

    @property
    def has_offsets(self) -> bool:
        return self.levels[0] == 0

    @property
    def groups_in_block(self) -> int:
        return 1 if self.counts == _FLOAT16_COUNTS else 256 // self.group


def _packed(codes: Array, bits: int, distance: int) -> Array:
    """Each byte takes the low `bits` of codes that lie `distance` apart, the first in its lowest bits."""
    fields = (codes & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, distance)
    shifted = (fields[:, :, at] << at * bits for at in range(8 // bits))
    packed: Array = functools.reduce(np.bitwise_or, shifted)
    return packed.reshape(len(codes), -1)


def _five_bits(codes: Array) -> list[Array]:
    return [_packed(codes >> 4, 1, 1), _packed(codes, 4, 16)]


def _uneven_nibbles(levels: Array) -> Array:
    index_of_byte = np.zeros(256, np.uint8)
    index_of_byte[list(IQ4_NL.kvalues)] = range(16)
    return _packed(index_of_byte[levels], 4, 16)


def _q2_k(x: Fields) -> list[Array]:
    return [x.counts | x.offset_counts << 4, _packed(x.levels, 2, 32), x.unit, x.offset_unit]


def _q3_k(x: Fields) -> list[Array]:
    codes = x.levels + 4
    counts = x.counts + 32
    scales = _packed(counts, 4, 8), _packed(counts >> 4, 2, 4)
    return [_packed(codes >> 2, 1, 32), _packed(codes, 2, 32), *scales, x.unit]


def _six_bit_counts(x: Fields) -> list[Array]:
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (x.counts, x.offset_counts)]
    return [x.unit, x.offset_unit, *firsts, x.counts[:, 4:] & 15 | x.offset_counts[:, 4:] << 4]


def _q4_k(x: Fields) -> list[Array]:
    return [*_six_bit_counts(x), _packed(x.levels, 4, 32)]


def _q5_k(x: Fields) -> list[Array]:
    return [*_six_bit_counts(x), _packed(x.levels >> 4, 1, 32), _packed(x.levels, 4, 32)]


def _q6_k(x: Fields) -> list[Array]:
    codes = x.levels + 32
    return [_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), x.counts, x.unit]


def _iq4_xs(x: Fields) -> list[Array]:
    counts = x.counts + 32
    return [x.unit, _packed(counts >> 4, 2, 1), _packed(counts, 4, 1), _uneven_nibbles(x.levels)]


_UNEVEN = IQ4_NL.kvalues[0], IQ4_NL.kvalues[-1]
LAYOUTS = {
    DType.Q4_0: Layout(lambda x: [x.unit, _packed(x.levels + 8, 4, 16)], (-8, 7)),
    DType.Q4_1: Layout(lambda x: [x.unit, x.offset_unit, _packed(x.levels, 4, 16)], (0, 15)),
    DType.Q5_0: Layout(lambda x: [x.unit, *_five_bits(x.levels + 16)], (-16, 15)),
    DType.Q5_1: Layout(lambda x: [x.unit, x.offset_unit, *_five_bits(x.levels)], (0, 31)),
    # llama.cpp's products negate a code, which −128 does not survive.
    DType.Q8_0: Layout(lambda x: [x.unit, x.levels], (-127, 127)),
    DType.IQ4_NL: Layout(lambda x: [x.unit, _uneven_nibbles(x.levels)], _UNEVEN, is_uneven=True),
    DType.IQ4_XS: Layout(_iq4_xs, _UNEVEN, counts=(-32, 31), is_uneven=True),
    DType.Q2_K: Layout(_q2_k, (0, 3), group=16, counts=(0, 15)),
    DType.Q3_K: Layout(_q3_k, (-4, 3), group=16, counts=(-32, 31)),
    DType.Q4_K: Layout(_q4_k, (0, 15), counts=(0, 63)),
    DType.Q5_K: Layout(_q5_k, (0, 31), counts=(0, 63)),
    DType.Q6_K: Layout(_q6_k, (-32, 31), group=16, counts=(-128, 127)),
}
