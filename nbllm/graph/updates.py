"""The optimizer steps, which are ops like any other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbllm.dtypes import DType, Shape
from nbllm.dtypes.rounding import MOMENT_BLOCK
from nbllm.graph.graph import Op
from nbllm.graph.tensor import Role, Tensor

#: Adafactor's state has a row for each band, so checkpoints depend on this.
MOST_BAND_ROWS = 2**14


def bands_of(rows: int) -> list[range]:
    """Cuts a tall matrix, such as an embedding, into even bands that begin at blocks of the 8-bit moments."""
    count = math.ceil(rows / MOST_BAND_ROWS)
    height = math.ceil(rows / count / MOMENT_BLOCK) * MOMENT_BLOCK
    return [range(start, min(start + height, rows)) for start in range(0, rows, height)]


@dataclass(frozen=True)
class Update(Op):
    """Changes a weight, its state and Σg², given its gradient, `rates` and `key`.

    The gradient and the state may be those of only some of the weight's elements, from `first` on.

    rates = (learning rate, 1 − learning rate · decay, clip, 1 / (1 − β₁ᵗ), 1 / (1 − β₂ᵗ)), and g is the
    gradient times clip. Σg² shows a gradient that is not finite for free.

    A bf16 weight is rounded stochastically. A draw depends only on key (1), which stands for the seed and the
    step, on `stream`, which stands for the tensor, and on the element's index.
    """

    in_place = True
    stream: int = 0
    first: int = field(default=0, kw_only=True)

    def state(self, weight: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def state_of_band(self, weight: Tensor, state: Sequence[Tensor], band: range) -> list[Tensor]:
        """The parts of the state that belong to one of the weight's bands."""
        return [tensor.rows(band.start, band.stop) for tensor in state]


@dataclass(frozen=True)
class Sgd(Update):
    """Steps along g, or with momentum along velocity = momentum · velocity + g."""

    momentum: float = 0.0

    def state(self, weight: Tensor) -> list[Tensor]:
        return [weight.like(f"{weight.name}.velocity", Role.STATE)] if self.momentum else []


@dataclass(frozen=True)
class AdamW(Update):
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    @property
    def constants(self) -> tuple[float, float, float]:
        return 1 - self.beta1, 1 - self.beta2, self.epsilon

    def state(self, weight: Tensor) -> list[Tensor]:
        return [weight.like(f"{weight.name}.{moment}", Role.STATE) for moment in ("mean", "variance")]


class AdamW8bit(AdamW):
    """AdamW with moments as in `dtypes.rounding`. A step uses the new moments before they are rounded.

    `codes` has a row of means and a row of variances, in whole blocks. `floors` has a pair for each block.
    """

    def state(self, weight: Tensor) -> list[Tensor]:
        blocks = -(-weight.size // MOMENT_BLOCK)
        return [
            Tensor(f"{weight.name}.codes", (2, blocks * MOMENT_BLOCK), DType.I8, Role.STATE, beside=weight),
            Tensor(f"{weight.name}.floors", (2 * blocks,), DType.I32, Role.STATE, beside=weight),
        ]

    def state_of_band(self, weight: Tensor, state: Sequence[Tensor], band: range) -> list[Tensor]:
        codes, floors = state
        first, last = (math.ceil(row * weight.shape[1] / MOMENT_BLOCK) for row in (band.start, band.stop))
        return [codes.columns(first * MOMENT_BLOCK, last * MOMENT_BLOCK), floors.rows(2 * first, 2 * last)]


@dataclass(frozen=True)
class Adafactor(Update):
    """Steps along u = g / sqrt(variance), with no momentum. Each band of rows is a matrix by itself.

    An element's variance is its row's times its column's, over the mean of the rows'. Those are moving means
    of g² + EPSILON, in which this step has the weight rates[3]. If the RMS of u is above 1, u is divided by
    it. With `is_relative`, the rate is multiplied by the weight's RMS, or by LEAST_RMS if that is larger.
    """

    EPSILON = 1e-30
    LEAST_RMS = 1e-3
    LEAST_FACTORED = 128
    is_relative: bool = True

    def matrix_shape(self, weight: Tensor) -> Shape:
        """The shape in which the weight is factored.

        A vector or a thin matrix counts as one row, which gives each element a variance of its own.
        """
        is_large = min(weight.shape) >= self.LEAST_FACTORED or weight.shape[0] > MOST_BAND_ROWS
        return weight.shape if len(weight.shape) == 2 and is_large else (1, weight.size)

    def state(self, weight: Tensor) -> list[Tensor]:
        rows, columns = self.matrix_shape(weight)
        shapes = {"row_variance": (rows,), "column_variance": (len(bands_of(rows)), columns)}
        return [Tensor(f"{weight.name}.{x}", shapes[x], role=Role.STATE, beside=weight) for x in shapes]

    def state_of_band(self, weight: Tensor, state: Sequence[Tensor], band: range) -> list[Tensor]:
        by_row, by_column = state
        number = bands_of(weight.shape[0]).index(band)
        return [by_row.rows(band.start, band.stop), by_column.rows(number, number + 1)]

    def bands(self, weight: Tensor, gradient: Tensor) -> list[range]:
        """The bands of the weight that the gradient covers."""
        rows, columns = self.matrix_shape(weight)
        covered = range(self.first, self.first + gradient.size)
        return [band for band in bands_of(rows) if band.start * columns in covered]


class Dot(Op):
    """total (1) += Σ a · b, over contiguous tensors."""

    in_place = True


class Combine(Op):
    """y = factors[0] · y + factors[1] · x, over contiguous tensors of any shapes. A zero factor erases y."""

    in_place = True
