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

    def losses(self, graph: Graph, x: Tensor, targets: Tensor, count: Tensor) -> tuple[Tensor, ...]:
        """The loss and the top choice of each of the first `count` rows."""
        return graph.apply_all(ops.OutputLoss(self.cap), x, self.weight, targets, count, name="loss")
