"""How exactly a device computes. Each back end has one of these, and chooses its kernels by it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from nbllm.graph.graph import Node

#: What the operands of a matrix product are rounded to. The sums are always float32.
#: With bf16x3, each is the sum of two bf16 numbers, and three products give nearly float32's result.
Products: TypeAlias = Literal["f32", "bf16x3", "bf16", "int8"]


@dataclass(frozen=True)
class Precision:
    """A gradient bears more rounding than a score that is reported, so the two are chosen apart."""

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
