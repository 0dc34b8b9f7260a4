"""Rounds one matrix so that its outputs change least, rather than its weights.

With H = XᵀX of the layer's inputs, a row's errors e cost e·H·eᵀ. The columns are rounded one at a time, and
each one's error is passed on to those still to come (GPTQ, by Frantar et al.). Coordinate descent then
improves the scales and the levels together.
"""

from dataclasses import replace

import numpy as np

from nbllm.backends.cpu.quantizing import PANEL_ROWS, refine, round_in_order, substitute
from nbllm.dtypes import Array, DType
from nbllm.formats.grid import Grid
from nbllm.quantizing.algebra import Algebra, as_panels, as_rows, transposed, zeros

#: Of coordinate descent.
SWEEPS = 2


def _as_feedback(triangle: Array) -> Array:
    """Rescales a triangle in place. Solving with it is then dividing by its diagonal, and `substitute`."""
    triangle /= -triangle.diagonal().copy()[:, None]
    return triangle


class Rounder:
    """Rounds the matrices that read one input."""

    def __init__(self, moments: Array, algebra: Algebra) -> None:
        """`moments` is H, damped."""
        self._moments = moments
        self._cpu = algebra.cpu
        #: The largest inputs go first, while the most columns are left to make up for them.
        self._order = np.argsort(-moments.diagonal(), kind="stable").astype(np.int32)
        self._places = np.argsort(self._order)
        last_first = self._order[::-1]
        lower = moments[np.ix_(last_first, last_first)]
        algebra.factor(lower)
        #: In the order of rounding: the size of the part of each input that no later one can stand in for.
        self._pivots = lower.diagonal()[::-1, None].copy()
        self._feedback = _as_feedback(transposed(lower[::-1, ::-1]))
        self._whitening = _as_feedback(lower)

    def _whitened(self, rows: Array) -> Array:
        panels = as_panels(rows[:, self._order[::-1]])
        panels /= self._pivots[::-1]
        self._cpu.run([substitute.bind(panels, self._whitening)])
        return panels

    def correction(self, first: Array, second: Array) -> Array:
        """The change of the weights that best makes up for the errors of the layers before.

        Each argument is missedᵀ·X on one half of the data, where `missed` is what the outputs lack. What the
        halves disagree on is noise, and each row's change shrinks by that share (James and Stein).
        """
        total = self._whitened(first + second)
        difference = self._whitened(first - second)
        signal, noise = (np.square(each).sum(axis=1, keepdims=True) for each in (total, difference))
        trusted = np.maximum(0, signal - noise) / np.maximum(signal, np.finfo(np.float32).tiny)
        panels = np.ascontiguousarray(total[:, ::-1] * (trusted / self._pivots))
        self._cpu.run([substitute.bind(panels, self._feedback)])
        return as_rows(panels[:, self._places], len(first))

    def round(self, values: Array, dtype: DType) -> tuple[Grid, Array]:
        """The grid, and each value's level on it."""
        importance = np.square(self._pivots[self._places, 0])
        grid = Grid.searched(values, dtype, importance / importance.mean(), self._cpu)
        layout = grid.layout
        wanted = as_panels(values)
        parts = grid.scales, grid.units, grid.offsets, grid.offset_units
        scales, units, offsets, offset_units = map(as_panels, parts)
        levels = zeros(*wanted.shape)
        errors = zeros(*wanted.shape)
        bounds = *layout.levels, layout.is_uneven
        arguments = levels, errors, wanted, scales, offsets, self._feedback, self._order
        self._cpu.run([round_in_order.bind(*arguments, *bounds)])

        errors = np.take(errors, self._places, axis=1)
        scratch = zeros(len(wanted), 3 * layout.group, PANEL_ROWS)
        arguments = levels, errors, scales, units, offsets, offset_units, self._moments
        self._cpu.run([refine.bind(*arguments, *bounds, *layout.counts, scratch)] * SWEEPS)
        rows = len(values)
        return replace(grid, scales=as_rows(scales, rows), offsets=as_rows(offsets, rows)), as_rows(
            levels, rows
        )
