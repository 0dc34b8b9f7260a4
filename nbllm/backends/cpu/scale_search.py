"""The slow part of writing a K-quant: the search for each group's best scale and offset."""

from numba import prange

from nbllm.backends.cpu.compiler import inline, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import Vector, load, maximum, splat, store, where
from nbllm.backends.signatures import In, Out

_WHOLE = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number


@inline
def _code(position: Vector, lowest: int, highest: int) -> Vector:
    clamped = maximum(where(position < float(highest), position, float(highest)), float(lowest))
    return (clamped + _WHOLE) - _WHOLE


@kernel
def search_scales(fit: Out, values: In, importance: In, lowest: int, highest: int) -> None:
    """Each column of `values` is a group, and `fit` has a row of scales and a row of offsets to improve on.

    It rounds the group on grids that are up to one level finer or coarser, fits each set of codes by weighted
    least squares, and keeps the best. Offsets are never positive, and are zero if the codes are signed.
    """
    levels = max(highest, -lowest)
    for vector in prange((values.shape[1] + WIDTH - 1) // WIDTH):
        j = vector * WIDTH
        first_scale, first_offset, best = load(fit, 0, j), load(fit, 1, j), splat(0.0)
        for tenths in range(-10, 11):
            per_unit = (1 + tenths / (10 * levels)) / first_scale
            w = wx = wq = wqq = wqx = splat(0.0)
            for i in range(values.shape[0]):
                x, weight = load(values, i, j), load(importance, i, j)
                q = _code((x - first_offset) * per_unit, lowest, highest)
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
