"""AdamW, with its moments in float32 or in 8 bits."""

from nbllm.graph import updates
from nbllm.graph.tensor import Tensor
from nbllm.training.optimizers.base import ElementWise


class AdamW(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        return updates.AdamW()


class AdamW8bit(ElementWise):
    def op(self, weight: Tensor) -> updates.Update:
        """Vectors are too small for their moments to matter."""
        return updates.AdamW8bit() if len(weight.shape) > 1 else updates.AdamW()
