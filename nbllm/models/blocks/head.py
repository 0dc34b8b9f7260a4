"""The output head, which turns a hidden state into logits."""

from dataclasses import dataclass

from nbllm.graph import ops
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Tensor
from nbllm.models.parametrization import Frozen


@dataclass(frozen=True)
class Head:
    layer: Frozen
    #: Softly bounds the logits, unless it is zero.
    cap: float

    @property
    def weight(self) -> Tensor:
        return self.layer.weight

    def logits(self, graph: Graph, x: Tensor) -> Tensor:
        """For a few rows at a time: they take 4 bytes for each token of the vocabulary."""
        y = self.layer.apply(graph, ops.Linear(), x)
        return graph.apply(ops.Activation(ops.Curve.SOFT_CAP, self.cap), y, name=y.name) if self.cap else y

    def losses(
        self, graph: Graph, x: Tensor, *inputs: Tensor, teaching: ops.Teaching | None = None
    ) -> tuple[Tensor, ...]:
        """Each row's loss and top choice. The other `inputs` are those that follow OutputLoss's weight."""
        op = ops.OutputLoss(self.cap, teaching)
        return graph.apply_all(op, x, self.layer.value(graph), *inputs, name="loss")
