"""Lets a graph that is planned for a full batch run on the first rows of a shorter one.

Sizes that follow the batch are marked as `Rows`, and shape rules pass them on. A shorter tensor fits wherever
the full one was planned, so only the kernels must be bound again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor

#: Kernels are bound for each extent, so there must be few: a batch is rounded up to eighths.
PARTS = 8
#: A product's tile has about this many rows, so fewer would save nothing.
ROW_UNIT = 16


class Rows(int):
    """A size that follows the tokens of a batch. Its value is that for a batch that fills its `capacity`."""

    capacity: int
    for_tokens: Callable[[int], int]

    def __new__(cls, capacity: int, for_tokens: Callable[[int], int] = int) -> Rows:
        rows = super().__new__(cls, for_tokens(capacity))
        rows.capacity = capacity
        rows.for_tokens = for_tokens
        return rows


class ScoredRows(Rows):
    """A size that follows only the tokens that are scored."""


def derived(size: int, rule: Callable[[int], int]) -> int:
    """Applies a rule to a size, and keeps its mark if it follows the batch.

    Plain arithmetic would drop the mark.
    """
    if not isinstance(size, Rows):
        return rule(size)
    return type(size)(size.capacity, lambda tokens: rule(size.for_tokens(tokens)))


@dataclass(frozen=True)
class Extent:
    """The part of a batch that is computed, in eighths of its capacity."""

    tokens: int = PARTS
    scored: int = PARTS

    @classmethod
    def covering(cls, tokens: int, scored: int, capacity: int) -> Extent:
        return cls(*(max(1, -(-count * PARTS // capacity)) for count in (tokens, scored)))

    def size(self, size: int) -> int:
        if not isinstance(size, Rows):
            return size
        parts = self.scored if isinstance(size, ScoredRows) else self.tokens
        units = -(-size.capacity * parts // (PARTS * ROW_UNIT))
        return size.for_tokens(min(size.capacity, units * ROW_UNIT))

    def tensor(self, tensor: Tensor) -> Tensor:
        if not follows_batch(tensor):
            return tensor
        return replace(tensor, shape=tuple(map(self.size, tensor.shape)))

    def node(self, node: Node) -> Node:
        if not any(map(follows_batch, node.tensors)):
            return node
        outputs = tuple(map(self.tensor, node.outputs))
        return replace(node, outputs=outputs, inputs=tuple(map(self.tensor, node.inputs)))


WHOLE = Extent()


def follows_batch(tensor: Tensor) -> bool:
    return any(isinstance(size, Rows) for size in tensor.shape)
