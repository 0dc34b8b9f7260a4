"""The linear ops."""

from collections.abc import Sequence

from nbllm.backends.cuda.compiler import implements
from nbllm.backends.cuda.driver.memory import CardArray, Workspace, takes_workspace
from nbllm.backends.cuda.gemm.choice import multiply
from nbllm.backends.cuda.gemm.decoding import Part, decoded
from nbllm.backends.cuda.gemm.product import Product
from nbllm.backends.registry import every_tensor
from nbllm.graph import branches, fused, ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

_PARTS = tuple(range(1, 1 + fused.MOST_PARTS))


@implements(ops.Linear, takes_workspace, weight=1, narrow=every_tensor)
def _linear(
    node: Node, y: CardArray, x: CardArray, weight: CardArray, *rest: CardArray, work: Workspace
) -> Launch:
    addend = rest[0].broadcast(y.rows) if rest else None
    return multiply(work, Product(y, x, weight, transpose_b=True, addend=addend))


@implements(ops.LinearBackwardInput, takes_workspace, weight=1, narrow=every_tensor)
def _linear_backward_input(
    node: Node, dx: CardArray, dy: CardArray, weight: CardArray, *, work: Workspace
) -> Launch:
    return multiply(work, Product(dx, dy, weight, addend=dx if node.accumulate else None))


@implements(ops.LinearBackwardWeight, takes_workspace, narrow=lambda _: (1, 2))
def _linear_backward_weight(
    node: Node, dweight: CardArray, dy: CardArray, x: CardArray, *, work: Workspace
) -> Launch:
    addend = dweight if node.accumulate else None
    return multiply(work, Product(dweight, dy, x, transpose_a=True, addend=addend))


@implements(branches.LinearWithBranch, takes_workspace, weight=(1, 3))
def _linear_with_branch(node: Node, y: CardArray, *inputs: CardArray, work: Workspace) -> Launch:
    x, weight, thin, factor, *addends = inputs
    _linear(node, y, x, weight, *addends, work=work)
    return multiply(work, Product(y, thin, factor, transpose_b=True, addend=y))


@implements(branches.LinearBackwardInputWithBranch, takes_workspace, weight=(1, 3))
def _backward_input_with_branch(node: Node, dx: CardArray, *inputs: CardArray, work: Workspace) -> Launch:
    dy, weight, thin, factor = inputs
    _linear_backward_input(node, dx, dy, weight, work=work)
    return multiply(work, Product(dx, thin, factor, addend=dx))


def _joined_weight(
    op: fused.Joined, arrays: Sequence[CardArray], work: Workspace
) -> tuple[CardArray, Sequence[CardArray]]:
    """Decodes the parts into one weight, and returns that and the arrays that follow the parts."""
    parts, rest = op.split(arrays)
    return decoded(work, [Part(*part) for part in parts]), rest


@implements(fused.JoinedLinear, takes_workspace, weight=_PARTS, narrow=every_tensor)
def _joined_linear(
    node: Node[fused.Joined], y: CardArray, x: CardArray, *rest: CardArray, work: Workspace
) -> Launch:
    weight, addends = _joined_weight(node.op, rest, work)
    return _linear(node, y, x, weight, *addends, work=work)


@implements(fused.JoinedLinearBackwardInput, takes_workspace, weight=_PARTS, narrow=every_tensor)
def _joined_backward(
    node: Node[fused.Joined], dx: CardArray, dy: CardArray, *rest: CardArray, work: Workspace
) -> Launch:
    return _linear_backward_input(node, dx, dy, _joined_weight(node.op, rest, work)[0], work=work)
