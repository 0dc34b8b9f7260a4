"""A step that several ranks divide. Each takes some of its windows, and updates one part of every weight."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array, element_of
from nbllm.graph import ops, passes
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch
from nbllm.training.exchange import Exchange, in_buckets, parts_of
from nbllm.training.objectives.base import Runner
from nbllm.training.optimizers.base import UPDATE, ElementWise
from nbllm.training.step import GRADIENTS, Step

if TYPE_CHECKING:
    from nbllm.cluster.mpi import MpiRanks

#: The graph of every micro-batch but a step's last, which alone sends its gradients.
ACCUMULATE = "accumulate"


class ShardedStep(Step):
    optimizer: ElementWise

    def _build(self, accumulate: bool) -> None:
        self._ranks = cast("MpiRanks", cluster.current())
        self._exchange = Exchange(self._ranks)
        #: Every rank's part of each tensor of the optimizer's state.
        self._parts: dict[Tensor, list[Tensor]] = {}
        graph, gradients = self._backward(summed=accumulate)
        # In the order in which the backward pass ends with them.
        groups = list(in_buckets(self.weights.trained[::-1]))
        sends, updates, own_sums = list[list[Node]](), list[list[Node]](), list[Tensor]()
        for weights in groups:
            send, sums = self._exchange.summing([gradients[weight] for weight in weights])
            sends.append([send])
            updates += map(self._update_of_part, weights, sums)
            own_sums += filter(None, sums)
        self._update_afterwards(updates, own_sums)
        self.graphs[UPDATE].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values() if accumulate]
        self.graphs[UPDATE].nodes += map(self._exchange.sharing, groups)
        self.graphs[GRADIENTS] = passes.prune(passes.interleave(graph, sends, in_order=True))
        if accumulate:
            self.graphs[ACCUMULATE] = passes.prune(graph)

    def _update_of_part(self, weight: Tensor, gradient: Tensor | None) -> list[Node]:
        """A rank may have no part of a small weight, and then no gradient."""
        parts, rank, nodes = parts_of(weight.size, self._ranks.size), self._ranks.rank, list[Node]()
        states = [self.optimizer.state(weight, part) for part in parts]
        if gradient:
            nodes, states[rank] = self.optimizer.update(weight, gradient, parts[rank])
            self._offload(states[rank])
        for place, whole in enumerate(self.optimizer.state(weight)):
            self.optimizer_state.append(whole)
            self._parts[whole] = [state[place] for state in states]
        return nodes

    def _batches(self, done: int, runner: Runner) -> Iterator[tuple[str, Batch]]:
        """A rank with no window runs an empty batch, whose gradient is zero."""
        *earlier, last = list(self.objective.batches(done, runner)) or [Batch([], runner.rows)]
        for batch in earlier:
            yield ACCUMULATE, batch
        yield GRADIENTS, last
        self._exchange.finish()

    def graph_order(self, windows: int) -> list[str]:
        order = super().graph_order(math.ceil(windows / self._ranks.size))
        earlier = order.count(GRADIENTS) - 1
        return [ACCUMULATE] * earlier + order[earlier:]

    def read(self, program: Program, tensor: Tensor) -> Array:
        """Parts join along their last axis."""
        if (parts := self._parts.get(tensor)) is None:
            return program.read(tensor)
        own = parts[self._ranks.rank]
        values = program.read(own) if own.size else np.empty(0, element_of(own.dtype))
        collected = self._ranks.collect(values.reshape(-1), [part.size for part in parts])
        if not self._ranks.is_first:
            return values
        return np.hstack([x.reshape(part.shape) for x, part in zip(collected, parts, strict=True)]).reshape(
            tensor.shape
        )

    def restore(self, program: Program, tensor: Tensor, values: Array | None) -> None:
        whole = np.empty(tensor.shape, element_of(tensor.dtype)) if values is None else np.array(values)
        self._ranks.broadcast(whole)
        if (parts := self._parts.get(tensor)) is None:
            program.write(tensor, whole)
        elif (own := parts[self._ranks.rank]).size:
            start = sum(part.shape[-1] for part in parts[: self._ranks.rank])
            program.write(own, whole.reshape(*own.shape[:-1], -1)[..., start : start + own.shape[-1]])
