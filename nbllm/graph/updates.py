"""The optimizer steps, which are ops like any other."""

from dataclasses import dataclass, field

from nbllm.dtypes import DType
from nbllm.dtypes.rounding import MOMENT_BLOCK
from nbllm.graph.graph import Op
from nbllm.graph.tensor import Role, Tensor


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


class Dot(Op):
    """total (1) += Σ a · b, over contiguous tensors."""

    in_place = True


class Combine(Op):
    """y = factors[0] · y + factors[1] · x, over contiguous tensors of any shapes. A zero factor erases y."""

    in_place = True
