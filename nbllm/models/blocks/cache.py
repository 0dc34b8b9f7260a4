"""What is kept of earlier tokens. Only generation keeps it, so no gradient can be lost here."""

from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor


class KvCache:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        #: Keys and values, with a row for each token.
        self.tensors: dict[str, Tensor] = {}
        #: Those of recurrent layers. They sum up all the tokens so far, and none can be taken out again.
        self.states: dict[str, Tensor] = {}

    def extended(self, graph: Graph, name: str, x: Tensor, past: Tensor) -> Tensor:
        """The named matrix of the cache, once x has been written after its first past[0] rows."""
        table = self.tensors.setdefault(name, Tensor(name, (self._rows, x.shape[1]), role=Role.STATE))
        graph.nodes.append(Node(ops.SetRows(), (table,), (x, past)))
        return table

    def state(self, name: str, *shape: int) -> Tensor:
        return self.states.setdefault(name, Tensor(name, shape, role=Role.STATE))
