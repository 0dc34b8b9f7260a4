"""An optimizer is an op, the state that it keeps for each weight, and the rates that change every step."""

from typing import Protocol

from nbllm.graph import ops
from nbllm.graph.graph import Op
from nbllm.graph.tensor import Role, Tensor


class Optimizer(Protocol):
    @property
    def op(self) -> Op: ...

    def state(self, weight: Tensor) -> list[Tensor]: ...

    def rates(self, step: int, learning_rate: float, decay: float) -> list[float]:
        """The op's `rates` input. Steps count from 1."""


class AdamW:
    op = ops.AdamW()

    def state(self, weight: Tensor) -> list[Tensor]:
        return [weight.like(f"{weight.name}.{moment}", Role.STATE) for moment in ("mean", "variance")]

    def rates(self, step: int, learning_rate: float, decay: float) -> list[float]:
        unbias = [1 / (1 - beta**step) for beta in (self.op.beta1, self.op.beta2)]
        return [learning_rate, 1 - learning_rate * decay, *unbias]


class Sgd:
    op = ops.Sgd()

    def state(self, weight: Tensor) -> list[Tensor]:
        return []

    def rates(self, step: int, learning_rate: float, decay: float) -> list[float]:
        return [learning_rate, 1 - learning_rate * decay]


OPTIMIZERS: dict[str, Optimizer] = {"adamw": AdamW(), "sgd": Sgd()}
