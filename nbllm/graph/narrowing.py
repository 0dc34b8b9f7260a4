"""Stores in bf16 the activations that wait for the backward pass. The forward pass is left as it is."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from nbllm.dtypes import DType
from nbllm.graph import ops, passes
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor

#: Thinner activations, such as LoRA's and a recurrent layer's gates, take too little memory to matter.
LEAST_COLUMNS = 33
#: These cost no more to run again than their outputs would cost to round and to widen.
_CHEAP = ops.Norm | ops.Activation


def _bearing_by_activation(nodes: Sequence[Node], rounds: Callable[[Node], bool]) -> dict[Tensor, bool]:
    """For each temporary that a gradient op reads, whether all such ops can do with it in bf16."""
    bears: dict[Tensor, bool] = {}
    for node in nodes:
        for position, tensor in enumerate(node.inputs if node.is_backward else ()):
            if tensor.role is Role.TEMPORARY:
                is_wide = tensor.root.shape[-1] >= LEAST_COLUMNS
                can_bear = position in node.op.bears_bf16 and is_wide and rounds(node)
                bears[tensor.root] = can_bear and bears.get(tensor.root, True)
    return bears


def narrow_activations(graph: Graph, rounds: Callable[[Node], bool]) -> Graph:
    """`rounds` says whether a node's device has bf16 products.

    The values that a gradient op gets do not depend on whether the graph recomputes its activations.
    """
    bears = _bearing_by_activation(graph.nodes, rounds)
    if not any(bears.values()):
        return graph
    makers = {node.outputs[0]: node for node in graph.nodes}
    after_maker, restored = defaultdict[Node, list[Node]](list), dict[Tensor, Tensor]()

    def restore(tensor: Tensor, before: list[Node]) -> Tensor:
        """What a gradient op reads in its place. The nodes that make that are added to `before`."""
        root = tensor.root
        if not bears.get(root):
            return tensor
        if root not in restored:
            maker = makers[root]
            are_kept = (x.role is not Role.TEMPORARY or x.root in bears for x in maker.inputs)
            if isinstance(maker.op, _CHEAP) and all(are_kept):
                inputs = tuple(restore(x, before) for x in maker.inputs)
                before.append(replace(maker, outputs=tuple(map(replace, maker.outputs)), inputs=inputs))
            else:
                narrow = Tensor(root.name, root.shape, DType.BF16)
                after_maker[maker].append(Node(ops.Narrow(), (narrow,), (root,)))
                before.append(Node(ops.Widen(), (replace(root),), (narrow,)))
            restored[root] = before[-1].outputs[0]
        return tensor.within(restored[root])

    nodes: list[Node] = []
    for node in graph.nodes:
        if node.is_backward:
            inputs = tuple(restore(x, nodes) for x in node.inputs)
            nodes.append(replace(node, inputs=inputs))
        else:
            nodes.append(node)
    return passes.prune(Graph([each for node in nodes for each in (node, *after_maker[node])]))
