"""The precision of a device's matrix products, by which its back end chooses kernels."""

from dataclasses import dataclass
from typing import Literal

from nbllm.graph.graph import Node

#: The type that a product's operands are cast or quantized to. The sums are always float32.
#: With bf16x3, each is the sum of two bf16 numbers, and three products give nearly float32's result.
type Products = Literal["f32", "bf16x3", "bf16", "int8"]


@dataclass(frozen=True)
class Precision:
    """The products for training and for scores.

    A gradient tolerates a lower precision than a score that is reported.
    """

    training: Products = "f32"
    scoring: Products = "f32"

    def products_of(self, node: Node) -> Products:
        return self.training if node.trains else self.scoring

    def __str__(self) -> str:
        if self.training == self.scoring:
            return f"{self.training} products"
        return f"{self.training} products in training"


EXACT = Precision()
BF16 = Precision("bf16", "bf16")
INT8 = Precision("int8", "int8")
