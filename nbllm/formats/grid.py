"""The values that a quantized matrix can hold: choosing its scales, rounding onto them, and packing."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.quantizing import round_to_levels, search_scales
from nbllm.dtypes import Array, DType
from nbllm.formats.block_layouts import LAYOUTS, Fields, Layout


def _ratio(a: Array, b: Array) -> Array:
    quotient: Array = a / np.where(b == 0, np.float32(np.inf), b)
    return quotient


def _extreme(values: Array, axis: int) -> Array:
    """The value that is furthest from zero."""
    low = values.min(axis)
    high = values.max(axis)
    extreme: Array = np.where(-low > high, low, high)
    return extreme


def _half(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)


def _storable(values: Array, layout: Layout) -> tuple[Array, Array]:
    """The nearest scales or offsets that a block can hold, and the unit of each."""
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
    """Each array has an entry for each group of each row. Scales and offsets are whole numbers of units."""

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
        """It has the least squared error, weighted by `importance`, which is for each value or column."""
        layout = LAYOUTS[dtype]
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
        cpu.run([search_scales.bind(fit, groups, weights, *layout.levels, layout.is_uneven)])
        parts = *_storable(fit[0], layout), *_storable(fit[1], layout)
        return cls(dtype, *(part.reshape(len(values), -1) for part in parts))

    def nearest_levels(self, values: Array, cpu: CpuBackend) -> Array:
        groups = values.reshape(*self.scales.shape, -1)
        levels = _ratio(groups - self.offsets[..., None], self.scales[..., None]).reshape(values.shape)
        cpu.run([round_to_levels.bind(levels, *self.layout.levels, self.layout.is_uneven)])
        return levels

    def packed(self, levels: Array) -> Array:
        """The rows as a file has them."""
        layout = self.layout
        groups = self.layout.groups_in_block

        def unit_and_counts(values: Array, units: Array, sign: int) -> tuple[Array, Array]:
            values = values.reshape(-1, groups)
            units = units.reshape(-1, groups)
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


def rounded_to_nearest(values: Array, dtype: DType, importance: Array | None, cpu: CpuBackend) -> Array:
    grid = Grid.searched(values, dtype, importance, cpu)
    return grid.packed(grid.nearest_levels(values, cpu))
