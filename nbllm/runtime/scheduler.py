"""Gives each tensor a buffer type and each node a back end."""

from collections.abc import Mapping
from dataclasses import dataclass

from nbllm.errors import NbllmError
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import Backend, BufferType
from nbllm.runtime.buffers import CPU_MAPPED


@dataclass
class Split:
    """Consecutive nodes that run on one back end."""

    backend: Backend
    nodes: list[Node]


@dataclass
class Schedule:
    """Several graphs, by name, that share their weights and state and run one at a time."""

    splits: dict[str, list[Split]]
    homes: dict[Tensor, BufferType]


def schedule(graphs: Mapping[str, Graph], backend: Backend) -> Schedule:
    for graph in graphs.values():
        graph.check()
    nodes = [node for graph in graphs.values() for node in graph.nodes]
    written = {output.root for node in nodes for output in node.outputs}
    homes: dict[Tensor, BufferType] = {}
    for node in nodes:
        if reason := backend.refusal(node):
            raise NbllmError(
                f"{backend.name} cannot run {node.op.name} for {node.outputs[0].name}: {reason}."
            )
        for tensor in node.tensors:
            frozen = tensor.role is Role.WEIGHT and tensor.root not in written
            homes[tensor.root] = CPU_MAPPED if frozen else backend.buffer_type
    return Schedule({name: [Split(backend, graph.nodes)] for name, graph in graphs.items()}, homes)
