"""How a layer's weight is made of tensors: how it is applied, which of them train, and how they are saved."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nbllm.dtypes import Array, Shape
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph import ops
from nbllm.graph.graph import Graph, Op
from nbllm.graph.tensor import Tensor

#: Gives a tensor's values, from a program or a checkpoint.
type Reader = Callable[[Tensor], Array]


class Parametrization(Protocol):
    def parameters(self) -> list[Tensor]:
        """The tensors that train."""

    def apply(
        self, graph: Graph, op: Op, x: Tensor, bounds: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        """x times the weight, plus any addend. `op` is Linear, or ExpertLinear with the experts' bounds."""

    def look_up(self, graph: Graph, rows: Tensor) -> Tensor:
        """Takes those rows of the weight, as for an embedding."""

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        """What has trained, with the names and shapes that it has in a file."""


@dataclass(frozen=True)
class Frozen:
    weight: Tensor

    def parameters(self) -> list[Tensor]:
        return []

    def value(self, graph: Graph) -> Tensor:
        """The whole weight, as one tensor that an op can read."""
        return self.weight

    def apply(
        self, graph: Graph, op: Op, x: Tensor, bounds: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        inputs = filter(None, (x, self.value(graph), bounds, addend))
        return graph.apply(op, *inputs, name=self.weight.name.removesuffix(".weight"))

    def look_up(self, graph: Graph, rows: Tensor) -> Tensor:
        name = self.weight.name.removesuffix(".weight")
        return graph.apply(ops.GetRows(), self.value(graph), rows, name=name)

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        return {}


@dataclass(frozen=True)
class Dense(Frozen):
    """Every element trains."""

    #: A file has an axis for the experts, and the graph has their matrices one below the other.
    stored_shape: Shape

    def parameters(self) -> list[Tensor]:
        return [self.weight]

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        values = StoredTensor(self.weight.shape, self.weight.dtype, functools.partial(read, self.weight))
        return {self.weight.name: values.refolded(self.stored_shape)}


@dataclass(frozen=True)
class NegativeExponential(Dense):
    """A vector that is −exp(weight). Its logarithm trains, so no step can change its sign."""

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        def load() -> Array:
            with np.errstate(over="ignore"):  # the writer refuses what is not finite
                return np.asarray(-np.exp(read(self.weight).astype(np.float64)), np.float32)

        return {
            self.weight.name: StoredTensor(self.weight.shape, self.weight.dtype, load).refolded(
                self.stored_shape
            )
        }


@dataclass(frozen=True)
class Lora:
    """base + scale · b · a. It works on the activations, so no matrix of the weight's size is ever formed."""

    base: Parametrization
    a: Parametrization
    b: Parametrization
    scale: float

    def parameters(self) -> list[Tensor]:
        return self.base.parameters() + self.a.parameters() + self.b.parameters()

    def apply(
        self, graph: Graph, op: Op, x: Tensor, bounds: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        y = self.base.apply(graph, op, x, bounds, addend)
        narrow = self._scaled(graph, self.a.apply(graph, op, x, bounds))
        return self.b.apply(graph, op, narrow, bounds, addend=y)

    def look_up(self, graph: Graph, rows: Tensor) -> Tensor:
        y = self.base.look_up(graph, rows)
        narrow = self._scaled(graph, self.a.look_up(graph, rows))
        return self.b.apply(graph, ops.Linear(), narrow, addend=y)

    def _scaled(self, graph: Graph, x: Tensor) -> Tensor:
        return graph.apply(ops.Copy(self.scale), x, name=x.name)

    def export(self, read: Reader) -> dict[str, StoredTensor]:
        return self.base.export(read) | self.a.export(read) | self.b.export(read)
