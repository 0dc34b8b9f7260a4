"""What rounding a layer needs to know of the data: the second moments of its inputs and its targets."""

import math
from collections.abc import Mapping

import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NotFiniteError
from nbllm.quantizing.algebra import Algebra, zeros

#: The damping is the first, plus the second times the root of the layer's columns over the data's tokens.
#: Chance spreads the eigenvalues of xᵀ·x in proportion to that root.
LEAST_DAMPING = 0.01
DAMPING_FOR_CHANCE = 2.0


class Moments:
    """Sums over the tokens of xᵀ·x, and of lackingᵀ·x for each half of the batches.

    `lacking` is the exact model's output, less what the unrounded matrix makes of x.
    """

    def __init__(self, algebra: Algebra, columns: int, corrected: Mapping[str, int]) -> None:
        """`corrected` has the rows of each matrix that aims at the exact model's outputs."""
        self._algebra = algebra
        self.tokens = 0
        self._inputs = zeros(columns, columns)
        self.missed = {name: zeros(2, rows, columns) for name, rows in corrected.items()}

    def add(self, batch: int, x: Array, lacking: Mapping[str, Array]) -> None:
        self.tokens += len(x)
        self._algebra.add_second_moments(self._inputs, x)
        for name, y in lacking.items():
            self._algebra.add_moments(self.missed[name][batch % 2], y, x)

    def damped(self, prior: Array | None) -> Array:
        """The sum of xᵀ·x, once all batches are in. `prior` has the columns' mean squares on other data.

        Few tokens leave many directions unseen, and errors must not be pushed into those as if they were
        free. So each column gains some of its own second moment, and some of a typical column's.
        """
        total = self._inputs
        self._algebra.mirror(total)
        squares = total.diagonal().copy()
        if not np.isfinite(squares).all():
            raise NotFiniteError(
                "The model's values are not finite: its weights are damaged or far too large."
            )
        own = squares if prior is None else (squares + self.tokens * prior) / 2
        typical = max(np.median(own), 1e-6 * own.mean(), 1e-20)  # some inputs, or all, may always be zero
        share = LEAST_DAMPING + DAMPING_FOR_CHANCE * math.sqrt(len(own) / self.tokens)
        np.fill_diagonal(total, squares + share * (own + typical))
        return total
