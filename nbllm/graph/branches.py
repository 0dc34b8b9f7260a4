"""Joins each of LoRA's last products with its weight's, so that their wide sum is written only once.

Unlike `folding`, this leaves the weight alone, and so suits weights that are rounded to int8.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.graph import Node, Op
from nbllm.graph.tensor import Role, Tensor

#: A branch of a larger rank is a product of some size by itself.
LARGEST_RANK = 32


class LinearWithBranch(Op):
    """y (T, N) = x (T, C) · weight (N, C)ᵀ + thin (T, R) · factor (N, R)ᵀ, plus any fifth input."""


class LinearBackwardInputWithBranch(Op):
    """dx (T, C) = dy (T, N) · weight (N, C) + thin (T, R) · factor (R, C)."""

    can_accumulate = True


def _is_thin(node: Node) -> bool:
    return node.inputs[0].shape[1] <= LARGEST_RANK


def _joined(first: Node, second: Node, uses: Counter[Tensor]) -> Node | None:
    """`first` is the last node that used the matrix to which `second` adds its product."""
    if type(first.op) is not type(second.op) or first.trains != second.trains:
        return None
    (partial,) = first.outputs
    if type(second.op) is ops.Linear:
        is_private = partial is second.inputs[2] and partial.role is Role.TEMPORARY and uses[partial] == 2
        if is_private and _is_thin(second) and not _is_thin(first):
            inputs = *first.inputs[:2], *second.inputs[:2], *first.inputs[2:]
            return replace(second, op=LinearWithBranch(), inputs=inputs)
    elif partial.is_same(second.outputs[0]) and _is_thin(first) and not _is_thin(second):
        inputs = *second.inputs, *first.inputs
        return replace(second, op=LinearBackwardInputWithBranch(), inputs=inputs, accumulate=first.accumulate)
    return None


def _added_to(node: Node) -> Tensor | None:
    if type(node.op) is ops.Linear and len(node.inputs) > 2:
        return node.inputs[2].root
    return node.outputs[0].root if type(node.op) is ops.LinearBackwardInput and node.accumulate else None


def join_branches(nodes: Sequence[Node], own: Collection[Node]) -> list[Node]:
    """Only the `own` nodes are joined. The earlier of two moves to the place of the later."""
    uses = Counter(tensor.root for node in nodes for tensor in node.tensors)
    result: list[Node | None] = list(nodes)
    last_use: dict[Tensor, int] = {}
    last_write: dict[Tensor, int] = {}
    for at, node in enumerate(nodes):
        sums = _added_to(node)
        if node in own and sums in last_use:
            earlier = last_use[sums]
            first = result[earlier]
            can_wait = all(last_write.get(x.root, -1) < earlier for x in nodes[earlier].inputs)
            if first and first in own and can_wait and (joined := _joined(first, node, uses)):
                result[earlier] = None
                result[at] = joined
        last_use.update((tensor.root, at) for tensor in node.tensors)
        last_write.update((tensor.root, at) for tensor in node.outputs)
    return [node for node in result if node]
