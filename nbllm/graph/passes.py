"""Rewrites that change a graph's cost and never its results."""

from collections import defaultdict
from collections.abc import Sequence

from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor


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


def interleave(graph: Graph, steps: Sequence[Node]) -> Graph:
    """Adds each of `steps`, whose order must not matter, just after the last node that shares a tensor.

    An optimizer step then runs as soon as its gradient is complete and its weight has been read for the
    last time, so the gradients of the whole model never exist together.
    """
    last_use = {tensor.root: at for at, node in enumerate(graph.nodes) for tensor in node.tensors}
    after = defaultdict(list)
    for step in steps:
        after[max(last_use.get(tensor.root, 0) for tensor in step.tensors)].append(step)
    return Graph([each for at, node in enumerate(graph.nodes) for each in (node, *after[at])])
