"""The kernels of quantizing: the search for each group's scale, and error feedback (GPTQ).

Error feedback quantizes a layer's columns in turn, and corrects each for the errors of the earlier ones. The
layer's rows are independent, so they lie across the lanes. A matrix comes as panels, indexed
[panel, the layer's column, the layer's row], and each panel is one thread's work from start to end.
"""

import math

import numpy as np
from gguf.quants import IQ4_NL, MXFP4

from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, TILE_ROWS, fill_block, multiply
from nbllm.backends.cpu.simd.vector import Vector, broadcast, load, maximum, splat, store, where
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Ints, Out, Scratch
from nbllm.dtypes import Array
from nbllm.runtime.backend import Launch

#: A multiple of every vector width.
PANEL_ROWS = 64
#: The columns that take all the earlier columns' feedback in one product.
STRETCH = 4 * TILE_ROWS

_WHOLE = 1.5 * 2**23  # adding this to a float32 rounds it to a whole number
_UNEVEN_LEVELS = np.array([IQ4_NL.kvalues, sorted(MXFP4.kvalues)], np.float32)


@inline
def nearest_level(position: Vector, lowest: int, highest: int, is_uneven: bool) -> Vector:
    """Rounds each position to the nearest level. A NaN, which a scale of zero makes, also gives a level."""
    if is_uneven:
        kind = 0 if highest == _UNEVEN_LEVELS[0, 15] else 1
        level = splat(_UNEVEN_LEVELS[kind, 0])
        for at in range(1, 16):
            middle = (_UNEVEN_LEVELS[kind, at - 1] + _UNEVEN_LEVELS[kind, at]) / 2
            level = where(splat(middle) < position, _UNEVEN_LEVELS[kind, at], level)
        return level
    clamped = maximum(where(position < float(highest), position, float(highest)), float(lowest))
    return (clamped + _WHOLE) - _WHOLE


@kernel
def round_to_levels(tasks: range, positions: Out, lowest: int, highest: int, is_uneven: bool) -> None:
    for i in tasks:
        for j in range(0, positions.shape[1], WIDTH):
            store(positions, i, j, nearest_level(load(positions, i, j), lowest, highest, is_uneven))


@kernel
def search_scales(
    tasks: range, fit: Out, values: In, importance: In, lowest: int, highest: int, is_uneven: bool
) -> None:
    """Improves each group's scale and offset.

    Each column of `values` is a group, and `fit` has a row of scales and a row of offsets. The search
    quantizes the group on grids that are up to one level finer or coarser, fits each set of levels by
    weighted least squares, and keeps the best. Offsets are never positive. Signed levels have no offset, and
    are tried the other way round too.
    """
    steps = 8 if is_uneven else max(highest, -lowest)
    for vector in tasks:
        j = vector * WIDTH
        first_scale = load(fit, 0, j)
        first_offset = load(fit, 1, j)
        best = splat(0.0)
        for trial in range(42 if lowest < 0 else 21):
            stretch = (1 + (trial % 21 - 10) / (10 * steps)) * (1 if trial < 21 else highest / lowest)
            per_unit = stretch / first_scale
            w = wx = wq = wqq = wqx = splat(0.0)
            for i in range(values.shape[0]):
                x = load(values, i, j)
                weight = load(importance, i, j)
                q = nearest_level((x - first_offset) * per_unit, lowest, highest, is_uneven)
                w = w + weight
                wx = wx + weight * x
                wq = wq + weight * q
                wqq = wqq + weight * q * q
                wqx = wqx + weight * q * x
            offset = (wqq * wx - wq * wqx) / (w * wqq - wq * wq) if lowest == 0 else splat(0.0)
            offset = where(offset < 0.0, offset, 0.0)
            scale = (wqx - offset * wq) / wqq
            explained = scale * wqx + offset * wx  # the error is the group's energy less this
            better = best < explained  # never for the NaN of a group of zeros
            best = where(better, explained, best)
            store(fit, 0, j, where(better, scale, load(fit, 0, j)))
            store(fit, 1, j, where(better, offset, load(fit, 1, j)))


@inline
def _less_dot(strip: In, i: int, j: int) -> float:
    total = float(strip[i, j])
    for k in range(j):
        total -= float(strip[i, k]) * float(strip[j, k])
    return total


@kernel
def factor_rows(tasks: range, strip: Out, first: int) -> None:
    for i in range(first + tasks.start, first + tasks.stop):
        for j in range(min(i, strip.shape[1])):
            strip[i, j] = _less_dot(strip, i, j) / strip[j, j]
        if i < strip.shape[1]:
            strip[i, i] = math.sqrt(_less_dot(strip, i, i))


def bind_factoring(strip: Array) -> Launch:
    """Does Cholesky's steps for a few columns, from their diagonal down.

    The earlier columns have been subtracted already.
    """
    rows, width = strip.shape
    in_order = [factor_rows.bind(strip, row, tasks=1) for row in range(width)]
    return in_turn([*in_order, factor_rows.bind(strip, width, tasks=rows - width)])


@subroutine
def _add_product(c: Out, a: In, b: In) -> None:
    for p in range(0, a.shape[1], BLOCK_DEPTH):
        multiply(c, a[:, p : p + BLOCK_DEPTH], b[p : p + BLOCK_DEPTH], c, True)


@inline
def _with_feedback(x: Out, feedback: In, start: int, j: int, lane: int) -> Vector:
    total = load(x, j, lane)
    for i in range(start, j):
        total = total + broadcast(feedback, j, i) * load(x, i, lane)
    return total


@kernel
def substitute(tasks: range, panels: Scratch, feedback: In) -> None:
    """x[j] += Σ feedback[j, i] · x[i] over i < j, for each j in turn. This solves a triangular system."""
    for panel in tasks:
        x = panels[panel]
        for start in range(0, len(x), STRETCH):
            stop = min(start + STRETCH, len(x))
            _add_product(x[start:stop], feedback[start:stop, :start], x)
            for j in range(start, stop):
                for lane in range(0, PANEL_ROWS, WIDTH):
                    store(x, j, lane, _with_feedback(x, feedback, start, j, lane))


@kernel
def round_in_order(
    tasks: range,
    levels: Scratch,
    errors: Scratch,
    values: Scratch,
    scales: Scratch,
    offsets: Scratch,
    feedback: In,
    order: Ints,
    lowest: int,
    highest: int,
    is_uneven: bool,
) -> None:
    """Quantizes the columns in the given order, each corrected by the errors of the earlier ones.

    This is `substitute`, where x[j] is the error that column order[j] leaves. `errors` starts as zeros, and
    is in the order of quantizing.
    """
    group = values.shape[1] // scales.shape[1]
    for panel in tasks:
        x = errors[panel]
        for start in range(0, len(x), STRETCH):
            stop = min(start + STRETCH, len(x))
            _add_product(x[start:stop], feedback[start:stop, :start], x)
            for j in range(start, stop):
                column = order[j]
                for lane in range(0, PANEL_ROWS, WIDTH):
                    scale = load(scales[panel], column // group, lane)
                    value = load(values[panel], column, lane) - load(offsets[panel], column // group, lane)
                    wanted = value + _with_feedback(x, feedback, start, j, lane)
                    level = nearest_level(wanted / scale, lowest, highest, is_uneven)
                    store(levels[panel], column, lane, level)
                    store(x, j, lane, level * scale - value)


@subroutine
def _refit(
    factor: Out, unit: In, basis: In, errors: Out, slopes: Out, curved: Out, moments: In, low: int, high: int
) -> None:
    """Moves one group's scale, whose `basis` is its levels, or its offset, whose basis is ones.

    `slopes` is half the gradient of the layer's squared error, and `moments` half its second derivative.
    """
    multiply(curved, moments, basis, curved, False)
    for lane in range(0, PANEL_ROWS, WIDTH):
        slope = curvature = splat(0.0)
        for i in range(len(basis)):
            slope = slope + load(basis, i, lane) * load(slopes, i, lane)
            curvature = curvature + load(basis, i, lane) * load(curved, i, lane)
        old = load(factor, 0, lane)
        step = load(unit, 0, lane)
        best = nearest_level((old - slope / curvature) / step, low, high, False) * step
        new = where(splat(0.0) < curvature, best, old)
        store(factor, 0, lane, new)
        for i in range(len(basis)):
            store(errors, i, lane, load(errors, i, lane) + (new - old) * load(basis, i, lane))
            store(slopes, i, lane, load(slopes, i, lane) + (new - old) * load(curved, i, lane))


@subroutine
def _move_levels(
    levels: Out, scale: In, errors: Out, slopes: Out, moments: In, lowest: int, highest: int, is_uneven: bool
) -> None:
    for j in range(len(levels)):
        for lane in range(0, PANEL_ROWS, WIDTH):
            old = load(levels, j, lane)
            step = load(scale, 0, lane)
            best = old - load(slopes, j, lane) / (broadcast(moments, j, j) * step)
            new = nearest_level(best, lowest, highest, is_uneven)
            change = (new - old) * step
            store(levels, j, lane, new)
            store(errors, j, lane, load(errors, j, lane) + change)
            for i in range(j + 1, len(levels)):
                store(slopes, i, lane, load(slopes, i, lane) + broadcast(moments, i, j) * change)


@kernel
def refine(
    tasks: range,
    levels: Scratch,
    errors: Scratch,
    scales: Scratch,
    units: Scratch,
    offsets: Scratch,
    offset_units: Scratch,
    moments: In,
    lowest: int,
    highest: int,
    is_uneven: bool,
    least_count: int,
    most_count: int,
    scratch: Scratch,
) -> None:
    """One sweep of coordinate descent: each scale, offset and level takes its best value, given the rest.

    `errors` is in the layer's own order. `scratch` has three groups of columns for each panel.
    """
    group = levels.shape[1] // scales.shape[1]
    for panel in tasks:
        work = scratch[panel]
        slopes = work[:group]
        curved = work[group : 2 * group]
        ones = work[2 * group : 3 * group]
        fill_block(ones, 1.0)
        for at in range(scales.shape[1]):
            start = at * group
            stop = (at + 1) * group
            fill_block(slopes, 0.0)
            _add_product(slopes, moments[start:stop], errors[panel])
            own_levels = levels[panel, start:stop]
            own_errors = errors[panel, start:stop]
            own_moments = moments[start:stop, start:stop]
            scale = scales[panel, at:]
            unit = units[panel, at:]
            _refit(scale, unit, own_levels, own_errors, slopes, curved, own_moments, least_count, most_count)
            if lowest == 0:
                offset = offsets[panel, at:]
                unit = offset_units[panel, at:]
                _refit(offset, unit, ones, own_errors, slopes, curved, own_moments, least_count, most_count)
            _move_levels(own_levels, scale, own_errors, slopes, own_moments, lowest, highest, is_uneven)
