"""The optimizers whose update is one op for each weight."""

from nbllm.formats.adapter import HALVES
from nbllm.graph import updates
from nbllm.graph.tensor import Tensor
from nbllm.training.optimizers.base import ElementWise, OneOp

#: Step t has the weight t^−DECAY in the variances, so they are nearly plain means over the run.
DECAY = 0.997


class Sgd(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        return updates.Sgd(momentum=self.settings.momentum)


class AdamW(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        return updates.AdamW()


class AdamW8bit(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        """Vectors are too small for their moments to matter."""
        return updates.AdamW8bit() if len(weight.shape) > 1 else updates.AdamW()


class Adafactor(OneOp):
    """Adafactor without momentum, as Marek and others recommend it for small batches (arXiv:2507.07101)."""

    def op(self, weight: Tensor) -> updates.Update:
        """Half of an adapter starts at zero, so its steps cannot be relative to its size."""
        return updates.Adafactor(is_relative=not weight.name.endswith(HALVES))

    def step_factors(self, step: int) -> list[float]:
        return [step**-DECAY, 0]
