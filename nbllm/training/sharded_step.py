"""A step that several ranks divide. Each takes some of its windows, and updates one part of every weight."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array, element_of
from nbllm.evaluation.scores import Score
from nbllm.graph import ops, passes
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.program import Program
from nbllm.text.batches import in_groups
from nbllm.training.exchange import Exchange, in_buckets, parts_of
from nbllm.training.optimizers import update_for
from nbllm.training.step import GRADIENTS, UPDATE, DescentStep, Task

if TYPE_CHECKING:
    from nbllm.cluster.mpi import MpiRanks

#: The graph of every micro-batch but a step's last, which alone sends its gradients.
ACCUMULATE = "accumulate"


class ShardedStep(DescentStep):
    def _build(self, accumulate: bool) -> None:
        self._ranks = cast("MpiRanks", cluster.current())
        self._exchange = Exchange(self._ranks)
        #: Every rank's part of each tensor of the optimizer's state.
        self._parts: dict[Tensor, list[Tensor]] = {}
        graph, gradients = self._backward(summed=accumulate)
        groups, sends, updates = list(in_buckets(self.weights.trained[::-1])), [], list[Node]()
        for weights in groups:  # in the order in which the backward pass ends with them
            send, sums = self._exchange.summing([gradients[weight] for weight in weights])
            sends.append(send)
            updates += filter(None, map(self._update_of_part, weights, sums))
        self._plan_update(updates)
        self.graphs[UPDATE].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values() if accumulate]
        self.graphs[UPDATE].nodes += map(self._exchange.sharing, groups)
        self.graphs[GRADIENTS] = passes.prune(passes.interleave(graph, sends, in_order=True))
        if accumulate:
            self.graphs[ACCUMULATE] = passes.prune(graph)

    def _update_of_part(self, weight: Tensor, gradient: Tensor | None) -> Node | None:
        op, parts, rank = (
            update_for(weight, self._settings),
            parts_of(weight.size, self._ranks.size),
            self._ranks.rank,
        )
        states = [
            [replace(x, beside=weight) for x in op.state(Tensor(weight.name, (len(part),), role=Role.WEIGHT))]
            for part in parts
        ]
        self.optimizer_state += (whole := op.state(weight))
        self._parts.update(zip(whole, map(list, zip(*states, strict=True)), strict=True))
        op = replace(op, first=parts[rank].start)
        return self._update(op, weight, states[rank], gradient) if gradient else None

    def _run_gradients(self, program: Program, task: Task, reports: bool = False) -> Score:
        """A rank with no window runs an empty batch, whose gradient is zero."""
        self._weigh_targets(program, task)
        *earlier, last = [
            *in_groups(task.chosen[self._ranks.rank :: self._ranks.size], self.windows_at_once)
        ] or [[]]
        scores = [self._run_batch(program, ACCUMULATE, task, windows) for windows in earlier]
        scores.append(self._run_batch(program, GRADIENTS, task, last))
        self._exchange.finish()
        return sum(self._ranks.gather(sum(scores, Score())), Score())

    def _norm(self, program: Program) -> float:
        return math.sqrt(sum(self._ranks.gather(super()._norm(program) ** 2)))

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
