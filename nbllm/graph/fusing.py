"""Rewrites a graph for a device with tensor cores, where launches and trips to memory are what cost time.

Adapters are folded into their weights, products that share a matrix are joined, and activations and their
gradients stay in bf16 from op to op.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from nbllm.dtypes import DType
from nbllm.graph import fused, ops, passes
from nbllm.graph.folding import fold_adapters
from nbllm.graph.graph import Graph, Node
from nbllm.graph.joining import join_factor_gradients, join_products, join_rotations
from nbllm.graph.tensor import Role, Tensor

#: The bf16 values that one instruction loads. A matrix whose rows are not whole chunks stays in float32.
CHUNK = 8
#: For each node that the device runs in bf16, the positions of the tensors that it can take in bf16.
Positions = Mapping[Node, Collection[int]]


def _is_activation(tensor: Tensor) -> bool:
    root = tensor.root
    if root.role is not Role.TEMPORARY or root.dtype is not DType.F32 or root.beside or len(root.shape) != 2:
        return False
    edges = [root.shape[1], *([tensor.index[1].start, tensor.index[1].stop] if tensor.base else [])]
    return root.shape[0] > fused.FEW_ROWS and all(edge % CHUNK == 0 for edge in edges)


def _flexible(nodes: Sequence[Node], positions: Positions) -> set[Tensor]:
    """Finds the activations that all their users can take in bf16, and therefore with any pitch."""
    verdicts: dict[Tensor, bool] = {}
    for node in nodes:
        for position, tensor in enumerate(node.tensors):
            is_taken = position in positions.get(node, ()) and _is_activation(tensor)
            verdicts[tensor.root] = is_taken and verdicts.get(tensor.root, True)
    return {tensor for tensor, verdict in verdicts.items() if verdict}


def _keep_residual_gradients(nodes: Sequence[Node], own: Collection[Node]) -> list[Node]:
    """Writes a norm's gradient to a new tensor, so that LoRA's gradients can read the old one later."""
    result = []
    latest: dict[Tensor, Tensor] = {}
    for given in nodes:
        (node,) = passes.renamed([given], latest)
        dx = node.outputs[0]
        if (
            given in own
            and type(node.op) is ops.NormBackwardInput
            and node.accumulate
            and not dx.base
            and _is_activation(dx)
        ):
            latest[given.outputs[0]] = replace(dx)
            op = fused.NormBackwardInputPlus(node.op.centered)
            node = replace(
                node, op=op, outputs=(latest[given.outputs[0]],), inputs=(*node.inputs, dx), accumulate=False
            )
        result.append(node)
    return result


def _rotate_in_place(nodes: Sequence[Node], positions: Positions) -> list[Node]:
    """Makes RoPE work in place.

    A joined product's values are kept, so its queries and keys would otherwise be kept twice.
    """
    uses = Counter(tensor.root for node in nodes for tensor in node.tensors)
    flexible = _flexible(nodes, positions)
    homes: dict[Tensor, Tensor] = {}
    for node in nodes:
        if isinstance(node.op, ops.Rope):
            y = node.outputs[0]
            x = node.inputs[0]
            if (
                x in flexible
                and y in flexible
                and uses[x] == 2
                and x not in homes.values()
                and y not in homes
            ):
                homes[x] = y
    return passes.renamed(nodes, homes)


def fuse(graph: Graph, positions_of: Callable[[Sequence[Node]], Positions]) -> Graph:
    """Fuses the nodes that one device runs in bf16.

    `positions_of` finds those nodes in any version of the graph.
    """
    positions = positions_of(graph.nodes)
    if not positions:
        return graph
    products = {node for node in positions if node.inputs and node.inputs[0].shape[0] > fused.FEW_ROWS}
    nodes = passes.prune(Graph(fold_adapters(graph.nodes, products))).nodes
    nodes = _keep_residual_gradients(nodes, positions_of(nodes))
    nodes = _rotate_in_place(nodes, positions_of(nodes))
    positions = positions_of(nodes)
    zeroed = {node.outputs[0] for node in nodes if isinstance(node.op, ops.Zero)}  # that needs a whole tensor
    nodes = join_products(nodes, positions, _flexible(nodes, positions) - zeroed)
    nodes = join_rotations(nodes, positions_of(nodes))
    nodes = join_factor_gradients(nodes, positions_of(nodes))
    narrow = {tensor: replace(tensor, dtype=DType.BF16) for tensor in _flexible(nodes, positions_of(nodes))}
    return Graph(passes.renamed(nodes, narrow))
