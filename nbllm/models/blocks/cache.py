"""What is kept of earlier tokens. Only generation keeps it, so no gradient can be lost here."""

from dataclasses import dataclass, field

from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor


@dataclass(frozen=True)
class KvCache:
    rows: int
    #: A graph's rows are one token of each of several sequences, and not a stretch of one.
    is_decoding: bool = False
    #: Keys and values, with a row for each token.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Those of recurrent layers. They sum up one sequence so far, and no token can be taken out again.
    states: dict[str, Tensor] = field(default_factory=dict)

    def extended(self, graph: Graph, name: str, x: Tensor, places: Tensor) -> Tensor:
        """The named matrix of the cache, once the rows of x have been written to their places."""
        table = self.tensors.setdefault(name, Tensor(name, (self.rows, x.shape[1]), role=Role.STATE))
        graph.nodes.append(Node(ops.SetRows(), (table,), (x, places)))
        return table

    def state(self, name: str, *shape: int) -> Tensor:
        return self.states.setdefault(name, Tensor(name, shape, role=Role.STATE))
