"""Block quantization: each type's layout in bytes, choosing scales, rounding onto their grid, and packing.

Every type stores value = level · scale + offset. A group of 16 or 32 values shares a scale and an offset.
`dtypes.decoders` reads the blocks, and lists their fields.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gguf.quants import IQ4_NL, MXFP4

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.ops.rows import get_rows
from nbllm.backends.cpu.partition import vectors_in_a_row
from nbllm.backends.cpu.quantizing import round_to_levels, search_scales
from nbllm.dtypes import Array, DType, byte_size

#: A float16 is a whole number of its own spacing, and at most this many.
_FLOAT16_COUNTS = -2047, 2047
#: A power of two is its own unit, so it cannot be adjusted.
_EXPONENT_COUNTS = 1, 1


class Fields(NamedTuple):
    """The fields of some blocks, each with a row of bytes a block. A scale is a count of a float16 unit."""

    levels: Array
    unit: Array
    counts: Array
    offset_unit: Array
    offset_counts: Array


@dataclass(frozen=True)
class Layout:
    """A block type's ranges and group size, and the function that lays its fields out in bytes."""

    parts: Callable[[Fields], list[Array]]
    levels: tuple[int, int]
    group: int = 32
    #: The range of a scale's count. In a block of one group, the scale is the float16 itself.
    counts: tuple[int, int] = _FLOAT16_COUNTS
    #: Each code's level, if the levels are not all the whole numbers in their range.
    uneven: Sequence[int] = ()

    @property
    def is_uneven(self) -> bool:
        return bool(self.uneven)

    @property
    def has_exponents(self) -> bool:
        return self.counts == _EXPONENT_COUNTS

    @property
    def has_offsets(self) -> bool:
        return self.levels[0] == 0

    @property
    def groups_in_block(self) -> int:
        return 1 if self.counts in (_FLOAT16_COUNTS, _EXPONENT_COUNTS) else 256 // self.group


def _packed(codes: Array, bits: int, distance: int) -> Array:
    """Packs the low `bits` of codes that lie `distance` apart into each byte, the first lowest."""
    mask = (1 << bits) - 1
    low_bits = (codes & mask).reshape(len(codes), -1, 8 // bits, distance)
    shifted = (low_bits[:, :, at] << (at * bits) for at in range(8 // bits))
    packed: Array = functools.reduce(np.bitwise_or, shifted)
    return packed.reshape(len(codes), -1)


def _five_bits(codes: Array) -> list[Array]:
    return [_packed(codes >> 4, 1, 1), _packed(codes, 4, 16)]


def _uneven_nibbles(levels: Array, uneven: Sequence[int] = IQ4_NL.kvalues) -> Array:
    index_of_byte = np.zeros(256, np.uint8)
    index_of_byte[list(uneven)] = range(16)
    return _packed(index_of_byte[levels], 4, 16)


def _q2_k(fields: Fields) -> list[Array]:
    return [
        fields.counts | fields.offset_counts << 4,
        _packed(fields.levels, 2, 32),
        fields.unit,
        fields.offset_unit,
    ]


def _q3_k(fields: Fields) -> list[Array]:
    codes = fields.levels + 4
    counts = fields.counts + 32
    scales = _packed(counts, 4, 8), _packed(counts >> 4, 2, 4)
    return [_packed(codes >> 2, 1, 32), _packed(codes, 2, 32), *scales, fields.unit]


def _six_bit_counts(fields: Fields) -> list[Array]:
    """Packs eight scales and eight offsets of six bits each into twelve bytes, after their two units."""
    scales = fields.counts
    offsets = fields.offset_counts
    # The first four of each have a byte, whose top two bits hold the top two of one of the last four.
    first_scales = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
    first_offsets = offsets[:, :4] | (offsets[:, 4:] >> 4 << 6)
    last_nibbles = (scales[:, 4:] & 15) | (offsets[:, 4:] << 4)
    return [fields.unit, fields.offset_unit, first_scales, first_offsets, last_nibbles]


def _q4_k(fields: Fields) -> list[Array]:
    return [*_six_bit_counts(fields), _packed(fields.levels, 4, 32)]


def _q5_k(fields: Fields) -> list[Array]:
    return [*_six_bit_counts(fields), _packed(fields.levels >> 4, 1, 32), _packed(fields.levels, 4, 32)]


def _q6_k(fields: Fields) -> list[Array]:
    codes = fields.levels + 32
    return [_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), fields.counts, fields.unit]


def _iq4_xs(fields: Fields) -> list[Array]:
    counts = fields.counts + 32
    return [fields.unit, _packed(counts >> 4, 2, 1), _packed(counts, 4, 1), _uneven_nibbles(fields.levels)]


_UNEVEN = IQ4_NL.kvalues[0], IQ4_NL.kvalues[-1]
LAYOUTS = {
    DType.Q4_0: Layout(lambda fields: [fields.unit, _packed(fields.levels + 8, 4, 16)], (-8, 7)),
    DType.Q4_1: Layout(
        lambda fields: [fields.unit, fields.offset_unit, _packed(fields.levels, 4, 16)], (0, 15)
    ),
    DType.Q5_0: Layout(lambda fields: [fields.unit, *_five_bits(fields.levels + 16)], (-16, 15)),
    DType.Q5_1: Layout(lambda fields: [fields.unit, fields.offset_unit, *_five_bits(fields.levels)], (0, 31)),
    # llama.cpp's products negate a code, which −128 does not survive.
    DType.Q8_0: Layout(lambda fields: [fields.unit, fields.levels], (-127, 127)),
    DType.IQ4_NL: Layout(
        lambda fields: [fields.unit, _uneven_nibbles(fields.levels)], _UNEVEN, uneven=IQ4_NL.kvalues
    ),
    DType.IQ4_XS: Layout(_iq4_xs, _UNEVEN, counts=(-32, 31), uneven=IQ4_NL.kvalues),
    DType.MXFP4: Layout(
        lambda fields: [fields.unit, _uneven_nibbles(fields.levels, MXFP4.kvalues)],
        (-12, 12),
        counts=_EXPONENT_COUNTS,
        uneven=MXFP4.kvalues,
    ),
    DType.Q2_K: Layout(_q2_k, (0, 3), group=16, counts=(0, 15)),
    DType.Q3_K: Layout(_q3_k, (-4, 3), group=16, counts=(-32, 31)),
    DType.Q4_K: Layout(_q4_k, (0, 15), counts=(0, 63)),
    DType.Q5_K: Layout(_q5_k, (0, 31), counts=(0, 63)),
    DType.Q6_K: Layout(_q6_k, (-32, 31), group=16, counts=(-128, 127)),
}


def _ratio(a: Array, b: Array) -> Array:
    quotient: Array = a / np.where(b == 0, np.float32(np.inf), b)
    return quotient


def _extreme(values: Array, axis: int) -> Array:
    """Returns the value that is furthest from zero along an axis."""
    low = values.min(axis)
    high = values.max(axis)
    extreme: Array = np.where(-low > high, low, high)
    return extreme


def _half(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


def _storable(values: Array, layout: Layout) -> tuple[Array, Array]:
    """Returns the nearest scales or offsets that a block can hold, and the unit of each."""
    if layout.groups_in_block == 1:
        return _half(values), np.spacing(np.abs(values).astype(np.float16)).astype(np.float32)
    # The side with more counts gets the extreme value.
    extremes = _extreme(values.reshape(-1, layout.groups_in_block), axis=1)
    units = np.repeat(_half(extremes / max(layout.counts, key=abs)), layout.groups_in_block)
    return np.rint(_ratio(values, units)).clip(*layout.counts) * units, units


def _as_bytes(whole_numbers: Array) -> Array:
    return whole_numbers.astype(np.int8).view(np.uint8)


@dataclass(frozen=True)
class Grid:
    """The scale and offset of each group of each row of a matrix. Both are whole numbers of their units."""

    dtype: DType
    scales: Array
    units: Array
    offsets: Array
    offset_units: Array

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.dtype]

    @classmethod
    def searched(cls, values: Array, dtype: DType, importance: Array | None, cpu: CpuBackend) -> Grid:
        """Finds the grid with the least squared error, weighted by each value's or column's importance."""
        layout = LAYOUTS[dtype]
        if layout.has_exponents:
            # The largest value gets 7 to 14 steps, so a block that was on this grid keeps its values.
            largest = np.abs(values).reshape(len(values), -1, layout.group).max(axis=2)
            scales = np.ldexp(np.float32(1), np.frexp(np.maximum(largest / 14, 2**-30))[1])
            return cls(dtype, scales, scales, np.zeros_like(scales), np.zeros_like(scales))
        groups = np.ascontiguousarray(values.reshape(-1, layout.group).T)
        if importance is None:  # large weights matter more
            weights = np.abs(groups) + np.sqrt(np.square(groups).mean(axis=0))
        else:
            weights = np.broadcast_to(importance, values.shape).reshape(-1, layout.group).T.copy()
        fit = np.zeros((2, groups.shape[1]), np.float32)
        if layout.has_offsets:
            fit[1] = np.minimum(groups.min(axis=0), 0)
            fit[0] = (groups.max(axis=0) - fit[1]) / layout.levels[1]
        else:  # the negative side has more levels, so the extreme goes there
            fit[0] = _extreme(groups, axis=0) / layout.levels[0]
        levels = *layout.levels, layout.is_uneven
        cpu.run([search_scales.bind(fit, groups, weights, *levels, tasks=vectors_in_a_row(fit))])
        parts = *_storable(fit[0], layout), *_storable(fit[1], layout)
        return cls(dtype, *(part.reshape(len(values), -1) for part in parts))

    def nearest_levels(self, values: Array, cpu: CpuBackend) -> Array:
        groups = values.reshape(*self.scales.shape, -1)
        levels = _ratio(groups - self.offsets[..., None], self.scales[..., None]).reshape(values.shape)
        cpu.run([round_to_levels.bind(levels, *self.layout.levels, self.layout.is_uneven)])
        return levels

    def packed(self, levels: Array) -> Array:
        """Packs levels and scales into rows of bytes, as a file has them."""
        layout = self.layout
        groups = self.layout.groups_in_block

        def unit_and_counts(values: Array, units: Array, sign: int) -> tuple[Array, Array]:
            values = values.reshape(-1, groups)
            units = units.reshape(-1, groups)
            if layout.has_exponents:
                return (np.frexp(values)[1] + 127).astype(np.uint8), np.empty(0)
            if groups == 1:
                return values.astype(np.float16).view(np.uint8), np.empty(0)
            unit = (sign * units[:, :1]).astype(np.float16).view(np.uint8)
            return unit, _as_bytes(np.rint(_ratio(values, units)))

        fields = Fields(
            _as_bytes(levels).reshape(-1, groups * layout.group),
            *unit_and_counts(self.scales, self.units, 1),
            *unit_and_counts(self.offsets, self.offset_units, -1),  # a K-quant subtracts its minimum
        )
        return np.hstack(layout.parts(fields)).reshape(len(levels), -1)


def decoded(blocks: Array, dtype: DType, cpu: CpuBackend) -> Array:
    """Gives the values of rows of blocks, as `to_float32` does, but many times faster."""
    values = np.empty((len(blocks), blocks.shape[1] * 256 // byte_size((256,), dtype)), np.float32)
    every_row = np.arange(len(blocks), dtype=np.int32)
    cpu.run([get_rows.bind(values, np.ascontiguousarray(blocks), int(dtype), every_row)])
    return values


def rounded_to_nearest(values: Array, dtype: DType, importance: Array | None, cpu: CpuBackend) -> Array:
    grid = Grid.searched(values, dtype, importance, cpu)
    return grid.packed(grid.nearest_levels(values, cpu))
