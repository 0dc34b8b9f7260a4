"""The ops that `fusing` puts in place of several others, for a device with tensor cores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Op
from nbllm.graph.tensor import Tensor

#: Up to this many rows, a product is bound by reading its weight, so it stays in float32 and is not fused.
FEW_ROWS = 4
#: The weights that one product can join.
MOST_PARTS = 3
#: A packed factor has a row for every PACKED_RANK of its rank, and is padded to a multiple of PACKED_COLUMNS.
PACKED_RANK = 16
PACKED_COLUMNS = 64


class Factor(NamedTuple):
    """LoRA's A (rank, C) or its B (N, rank), and the scale that goes with it."""

    is_a: bool
    scale: float

    def packed(self, factor: Tensor) -> Tensor:
        rank, columns = factor.shape if self.is_a else factor.shape[::-1]
        padded = -(-columns // PACKED_COLUMNS) * PACKED_COLUMNS
        return Tensor(f"{factor.name}.packed", (-(-rank // PACKED_RANK), padded * PACKED_RANK), DType.BF16)


@dataclass(frozen=True)
class PackFactors(Op):
    """Casts each factor, times its scale, to bf16 in the layout that the other fused ops read."""

    factors: tuple[Factor, ...]


@dataclass(frozen=True)
class Joined(Op):
    """A product with several weights, one below the other, each plus the B · A of any adapter.

    After the first input come the weights, then any packed A of each, and then any packed B of each.
    """

    parts: int
    is_adapted: bool

    def split[Item](self, inputs: Sequence[Item]) -> tuple[list[Sequence[Item]], Sequence[Item]]:
        """Divides the inputs after the first into each part's own, and those that follow the parts."""
        end = self.parts * (3 if self.is_adapted else 1)
        return [inputs[part : end : self.parts] for part in range(self.parts)], inputs[end:]

    @staticmethod
    def in_order[Item](parts: Sequence[Sequence[Item]]) -> list[Item]:
        """Arranges the parts' inputs in the order that a joined node takes them."""
        return list(itertools.chain(*zip(*parts, strict=True)))


class JoinedLinear(Joined):
    """y = x · the joined weightsᵀ, plus any addend."""


class JoinedLinearBackwardInput(Joined):
    """dx = dy · the joined weights."""

    can_accumulate = True


@dataclass(frozen=True)
class FactorsBackward(Op):
    """The gradients of some of LoRA's factors.

    Each has three inputs: its own wide matrix, the other factor's, and the other factor, packed. A's wide
    matrix is x, and B's is dy.
    """

    factors: tuple[Factor, ...]


class AddFactorsBackward(FactorsBackward):
    """Adds the gradients of LoRA's factors to the outputs, instead of overwriting them."""

    in_place = True


class NormBackwardInputPlus(ops.NormBackwardInput):
    """A norm's input gradient plus a last input, which keeps its values for later readers."""

    can_accumulate = False
