"""The kernels behind a quantized matrix's grid: the search for each group's scale, and the nearest level."""

import numpy as np
from gguf.quants import IQ4_NL
from numba import prange

from nbllm.backends.cpu.compiler import inline, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import Vector, load, maximum, splat, store, where
from nbllm.backends.signatures import In, Out

_WHOLE = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number
_UNEVEN_LEVELS = np.array(IQ4_NL.kvalues, np.float32)


@inline
def nearest_level(position: Vector, lowest: int, highest: int, is_uneven: bool) -> Vector:
    """A position that is NaN, as a scale of zero makes it, also gives a level."""
    if is_uneven:
        level = splat(_UNEVEN_LEVELS[0])
        for at in range(1, 16):
            middle = (_UNEVEN_LEVELS[at - 1] + _UNEVEN_LEVELS[at]) / 2
            level = where(splat(middle) < position, _UNEVEN_LEVELS[at], level)
        return level
    clamped = maximum(where(position < float(highest), position, float(highest)), float(lowest))
    return (clamped + _WHOLE) - _WHOLE


@kernel
def round_to_levels(positions: Out, lowest: int, highest: int, is_uneven: bool) -> None:
    for i in prange(len(positions)):
        for j in range(0, positions.shape[1], WIDTH):
            store(positions, i, j, nearest_level(load(positions, i, j), lowest, highest, is_uneven))


@kernel
def search_scales(fit: Out, values: In, importance: In, lowest: int, highest: int, is_uneven: bool) -> None:
    """Each column of `values` is a group, and `fit` has a row of scales and a row of offsets to improve on.

    It rounds the group on grids that are up to one level finer or coarser, fits each set of levels by
    weighted least squares, and keeps the best. Offsets are never positive. Signed levels have no offset, and
    are tried the other way round too.
    """
    steps = 8 if is_uneven else max(highest, -lowest)
    for vector in prange((values.shape[1] + WIDTH - 1) // WIDTH):
        j = vector * WIDTH
        first_scale, first_offset, best = load(fit, 0, j), load(fit, 1, j), splat(0.0)
        for trial in range(42 if lowest < 0 else 21):
            stretch = (1 + (trial % 21 - 10) / (10 * steps)) * (1 if trial < 21 else highest / lowest)
            per_unit = stretch / first_scale
            w = wx = wq = wqq = wqx = splat(0.0)
            for i in range(values.shape[0]):
                x, weight = load(values, i, j), load(importance, i, j)
                q = nearest_level((x - first_offset) * per_unit, lowest, highest, is_uneven)
                w, wx, wq = w + weight, wx + weight * x, wq + weight * q
                wqq, wqx = wqq + weight * q * q, wqx + weight * q * x
            offset = (wqq * wx - wq * wqx) / (w * wqq - wq * wq) if lowest == 0 else splat(0.0)
            offset = where(offset < 0.0, offset, 0.0)
            scale = (wqx - offset * wq) / wqq
            explained = scale * wqx + offset * wx  # the error is the group's energy less this
            better = best < explained  # never for the NaN of a group of zeros
            best = where(better, explained, best)
            store(fit, 0, j, where(better, scale, load(fit, 0, j)))
            store(fit, 1, j, where(better, offset, load(fit, 1, j)))
