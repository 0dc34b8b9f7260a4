"""Finds LoRA's side branches in a graph, and folds them into their weights' products.

    y = x · Wᵀ + s (x · Aᵀ) · Bᵀ    becomes    y = x · (W + s B A)ᵀ,

and likewise for dx. A factor's gradient comes straight from x and dy. Each rewrite holds by itself, and
pruning drops the thin products that none needs any more.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbllm.dtypes import FLOAT_TYPES, DType
from nbllm.graph import fused, ops
from nbllm.graph.fused import Factor
from nbllm.graph.graph import Node, Op
from nbllm.graph.tensor import Role, Tensor

#: The fused kernels go over their wide matrices once for every 16 of the rank. Above this, GEMMs are faster.
LARGEST_RANK = 64


class _Branch(NamedTuple):
    """The thin matrix scale × (wide · factor)."""

    wide: Tensor
    factor: Tensor
    scale: float


class _Folder:
    def __init__(self, own: Collection[Node]) -> None:
        self._own = own
        self.nodes: list[Node] = []
        #: The place among `nodes` of the last that wrote each tensor, and that node as it was given.
        self._writers: dict[Tensor, tuple[int, Node]] = {}
        self.packed: dict[tuple[Tensor, Factor], Tensor] = {}

    def add(self, node: Node) -> None:
        self.nodes.append(self._rewritten(node) if node in self._own else node)
        self._writers.update((output.root, (len(self.nodes) - 1, node)) for output in node.outputs)

    def _maker(self, tensor: Tensor, op: type[Op]) -> Node | None:
        """Finds the tensor's last writer, if it has that op and its first input has not changed since."""
        place, node = self._writers.get(tensor.root, (0, None))
        if (
            node is None
            or node not in self._own
            or type(node.op) is not op
            or not node.outputs[0].is_same(tensor)
        ):
            return None
        return node if self._writers.get(node.inputs[0].root, (-1,))[0] < place else None

    def _branch(self, thin: Tensor, op: type[Op]) -> _Branch | None:
        scaling = self._maker(thin, ops.Copy)
        if scaling is None or scaling.accumulate or thin.shape[-1] > LARGEST_RANK:
            return None
        product = self._maker(scaling.inputs[0], op)
        if (
            product is None
            or product.accumulate
            or len(product.inputs) > 2
            or not _is_factor(product.inputs[1])
        ):
            return None
        assert isinstance(scaling.op, ops.Copy)
        return _Branch(product.inputs[0], product.inputs[1], scaling.op.factor)

    def _pack(self, factor: Tensor, kind: Factor) -> Tensor:
        return self.packed.setdefault((factor, kind), kind.packed(factor))

    def _pack_both(self, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return self._pack(a, Factor(True, 1.0)), self._pack(b, Factor(False, scale))

    def _rewritten(self, node: Node) -> Node:
        match node.op:
            case ops.Linear():
                return self._forward(node) or _as_joined(node, fused.JoinedLinear)
            case ops.LinearBackwardInput():
                return self._input_gradient(node) or _as_joined(node, fused.JoinedLinearBackwardInput)
            case ops.LinearBackwardWeight():
                return self._factor_gradient(node) or node
        return node

    def _forward(self, node: Node) -> Node | None:
        thin, b, *addends = node.inputs
        branch = self._branch(thin, ops.Linear)
        base = self._maker(addends[0], ops.Linear) if addends else None
        if not (branch and base and base.inputs[0].is_same(branch.wide) and _is_factor(b)):
            return None
        x, weight, *rest = base.inputs
        inputs = x, weight, *self._pack_both(branch.factor, b, branch.scale), *rest
        return replace(node, op=fused.JoinedLinear(1, True), inputs=inputs)

    def _input_gradient(self, node: Node) -> Node | None:
        """Folds the adapter into dx.

        The graph writes the branch's share of dx first, and then adds the weight's.
        """
        dy, weight = node.inputs
        earlier = self._maker(node.outputs[0], ops.LinearBackwardInput) if node.accumulate else None
        branch = earlier and self._branch(earlier.inputs[0], ops.LinearBackwardInput)
        if not (earlier and branch and branch.wide.is_same(dy) and _is_factor(earlier.inputs[1])):
            return None
        self.nodes[self._writers[node.outputs[0].root][0]] = Node(ops.Zero(), ())  # pruning drops it
        inputs = dy, weight, *self._pack_both(earlier.inputs[1], branch.factor, branch.scale)
        op = fused.JoinedLinearBackwardInput(1, True)
        return replace(node, op=op, inputs=inputs, accumulate=earlier.accumulate)

    def _factor_gradient(self, node: Node) -> Node | None:
        dy, x = node.inputs
        if node.outputs[0].base:
            return None
        if branch := self._branch(x, ops.Linear):
            kind = Factor(False, branch.scale)
            inputs = dy, branch.wide, self._pack(branch.factor, Factor(True, 1.0))
        elif branch := self._branch(dy, ops.LinearBackwardInput):
            kind = Factor(True, 1.0)
            inputs = x, branch.wide, self._pack(branch.factor, Factor(False, branch.scale))
        else:
            return None
        op = fused.AddFactorsBackward if node.accumulate else fused.FactorsBackward
        return replace(node, op=op((kind,)), inputs=inputs, accumulate=False)


def _is_factor(tensor: Tensor) -> bool:
    return tensor.role is Role.WEIGHT and tensor.dtype in FLOAT_TYPES


def _as_joined(node: Node, op: type[fused.Joined]) -> Node:
    """Turns a product into a joined one if its weight must be decoded anyway, which makes joining free."""
    weight = node.inputs[1]
    is_decoded = weight.role is Role.WEIGHT and weight.dtype is not DType.BF16
    return replace(node, op=op(1, False)) if is_decoded else node


def fold_adapters(nodes: Sequence[Node], own: Collection[Node]) -> list[Node]:
    """Folds each LoRA branch into its weight's product.

    Only the `own` nodes may change. The factors are packed at their first use, before any update.
    """
    folder = _Folder(own)
    for node in nodes:
        folder.add(node)
    if not folder.packed:
        return folder.nodes
    packed = set(folder.packed.values())
    first = next(at for at, node in enumerate(folder.nodes) if packed.intersection(node.inputs))
    factors, kinds = zip(*folder.packed, strict=True)
    packing = Node(
        fused.PackFactors(kinds), tuple(folder.packed.values()), factors, trains=folder.nodes[first].trains
    )
    return [*folder.nodes[:first], packing, *folder.nodes[first:]]
