"""Rewrites that change a graph's cost, and its results by no more than rounding."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor

#: Thinner activations, such as LoRA's and a recurrent layer's gates, take too little memory to matter.
LEAST_COLUMNS = 33
#: These cost no more to run again than their outputs would cost to cast to bf16 and back.
_CHEAP = ops.Norm | ops.Activation


def prune(graph: Graph) -> Graph:
    """Drops the nodes whose outputs nobody reads before they die or are overwritten."""
    wanted: dict[Tensor, bool] = {}
    kept = []
    for node in reversed(graph.nodes):
        if any(wanted.get(output.root, output.role is not Role.TEMPORARY) for output in node.outputs):
            kept.append(node)
            wanted.update((output.root, False) for output in node.outputs)
            wanted.update((tensor.root, True) for tensor in node.inputs + node.updated)
    return Graph(kept[::-1])


def renamed(nodes: Sequence[Node], homes: Mapping[Tensor, Tensor]) -> list[Node]:
    """Replaces whole tensors by others of their shape, which may be parts of larger ones."""

    def moved(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(x.within(homes[x.root]) if x.root in homes else x for x in tensors)

    return [
        replace(node, outputs=moved(node.outputs), inputs=moved(node.inputs))
        if any(x.root in homes for x in node.tensors)
        else node
        for node in nodes
    ]


def in_training(graph: Graph) -> Graph:
    """Marks every node as part of a training step, so that its products get that precision."""
    return Graph([replace(node, trains=True) for node in graph.nodes])


def interleave(graph: Graph, steps: Sequence[Sequence[Node]], in_order: bool = False) -> Graph:
    """Adds the nodes of each of `steps` just after the last node that shares a tensor with them.

    An optimizer step then runs as soon as its gradient is complete and its weight has been read for the
    last time, so the gradients of the whole model never exist together. `in_order` holds a step back
    until the ones before it have run.
    """
    last_use = {tensor.root: at for at, node in enumerate(graph.nodes) for tensor in node.tensors}
    after = defaultdict[int, list[Node]](list)
    place = 0
    for step in steps:
        earliest = max(last_use.get(tensor.root, 0) for node in step for tensor in node.tensors)
        place = max(place, earliest) if in_order else earliest
        after[place] += step
    return Graph([each for at, node in enumerate(graph.nodes) for each in (node, *after[at])])


def recompute(graph: Graph, spans: Sequence[range], forward: int) -> Graph:
    """Makes the backward pass compute again what each span of the first `forward` nodes used only within.

    Those tensors then die at once, and only what passes from span to span is kept. A node is repeated just
    before its output is first needed, and not at all if it is not needed. The last span is left alone, since
    its tensors are needed straight away.
    """
    last_read = {x.root: at for at, node in enumerate(graph.nodes[:forward]) for x in node.inputs}
    makers = {
        output: graph.nodes[at]
        for span in spans[:-1]
        for at in span
        for output in graph.nodes[at].outputs
        if output.role is Role.TEMPORARY and last_read.get(output, at) in span
    }
    nodes = graph.nodes[:forward]
    again = dict[Tensor, Tensor]()

    def missing(node: Node) -> Node | None:
        return next((makers[x.root] for x in node.inputs if x.root in makers and x.root not in again), None)

    for backward in graph.nodes[forward:]:
        waiting = [backward]
        while waiting:
            if maker := missing(waiting[-1]):
                waiting.append(maker)
                continue
            node = waiting.pop()
            if waiting:
                again.update((output, replace(output, role=Role.TEMPORARY)) for output in node.outputs)
                node = replace(node, outputs=tuple(again[output] for output in node.outputs))
            inputs = tuple(x.within(again[x.root]) if x.root in makers else x for x in node.inputs)
            nodes.append(replace(node, inputs=inputs))
    return Graph(nodes)


def _tolerance_of_bf16(
    nodes: Sequence[Node], has_bf16_products: Callable[[Node], bool]
) -> dict[Tensor, bool]:
    """Says of each temporary that gradient ops read whether they all tolerate it in bf16."""
    tolerates: dict[Tensor, bool] = {}
    for node in nodes:
        for position, tensor in enumerate(node.inputs if node.is_backward else ()):
            if tensor.role is Role.TEMPORARY:
                is_wide = tensor.root.shape[-1] >= LEAST_COLUMNS
                is_tolerant = position in node.op.bears_bf16 and is_wide and has_bf16_products(node)
                tolerates[tensor.root] = is_tolerant and tolerates.get(tensor.root, True)
    return tolerates


def narrow_activations(graph: Graph, has_bf16_products: Callable[[Node], bool]) -> Graph:
    """Stores in bf16 the activations that wait for the backward pass, and leaves the forward pass as it is.

    The values that a gradient op gets do not depend on whether the graph recomputes its activations.
    """
    tolerates = _tolerance_of_bf16(graph.nodes, has_bf16_products)
    if not any(tolerates.values()):
        return graph
    makers = {node.outputs[0]: node for node in graph.nodes}
    after_maker = defaultdict[Node, list[Node]](list)
    restored = dict[Tensor, Tensor]()

    def restore(tensor: Tensor, before: list[Node]) -> Tensor:
        """Returns what a gradient op reads in the tensor's place, and adds its makers to `before`."""
        root = tensor.root
        if not tolerates.get(root):
            return tensor
        if root not in restored:
            maker = makers[root]
            are_kept = (x.role is not Role.TEMPORARY or x.root in tolerates for x in maker.inputs)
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
    return prune(Graph([each for node in nodes for each in (node, *after_maker[node])]))
