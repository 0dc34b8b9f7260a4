"""Stochastic gradient descent, with or without momentum."""

from nbllm.graph import updates
from nbllm.graph.tensor import Tensor
from nbllm.training.optimizers.base import ElementWise


class Sgd(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        return updates.Sgd(momentum=self.settings.momentum)
