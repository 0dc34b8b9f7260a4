"""A step that several ranks divide. Each takes some of its windows, and updates one part of every weight.

Gradients and weights move in buckets of one size. A bucket has a row for each rank, and that rank's parts of
some tensors flow through the row end to end, so small tensors share a message and large ones fill several.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array, element_of
from nbllm.dtypes.rounding import MOMENT_BLOCK
from nbllm.graph import ops, passes
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import InTurn, Launch
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch
from nbllm.training.objective import Runner
from nbllm.training.optimizers.base import UPDATE, OneOp
from nbllm.training.step import GRADIENTS, Step

if TYPE_CHECKING:
    from nbllm.cluster.mpi import MpiRanks


#: The graph of every micro-batch but a step's last, which alone sends its gradients.
ACCUMULATE = "accumulate"
#: A bucket fits the cache, unless its rows would be too short to repay a message.
BUCKET_BYTES = 2**22
SHORTEST_ROW = 2**17
#: So many buckets are under way while the backward pass goes on.
BUCKETS = 4
#: A rank, a place in its row of a bucket, and the bytes of a tensor that belong there.
Piece = tuple[int, slice, Array]


def parts_of(size: int, ranks: int) -> list[range]:
    """Each rank's elements, in whole blocks of the 8-bit moments. The first rank's are never empty."""
    blocks = -(-size // MOMENT_BLOCK)
    bounds = [min(size, -(-blocks * rank // ranks) * MOMENT_BLOCK) for rank in range(ranks + 1)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def in_buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    for tensor in tensors:
        if group and sum(each.nbytes for each in (*group, tensor)) > BUCKET_BYTES:
            yield group
            group = []
        group.append(tensor)
    yield group


class Exchange:
    def __init__(self, ranks: MpiRanks) -> None:
        self._ranks = ranks
        self._row = max(SHORTEST_ROW, BUCKET_BYTES // ranks.size // 64 * 64)
        self._memory = Tensor("buckets", (BUCKETS, ranks.size * self._row // 4), role=Role.EXCHANGED)
        self._under_way = deque[tuple[Any, Launch | None]]()
        self._turns = itertools.cycle(range(BUCKETS))

    def summing(self, gradients: Sequence[Tensor]) -> tuple[Node, list[Tensor | None]]:
        """A node that starts to sum these over the ranks, and this rank's part of each sum, if it has any."""
        parts = [parts_of(each.size, self._ranks.size) for each in gradients]
        *starts, total = itertools.accumulate((max(map(len, each)) for each in parts), initial=0)
        sums = Tensor("summed_gradients", (total,), role=Role.EXCHANGED)
        sizes = (len(each[self._ranks.rank]) for each in parts)
        own = [sums.rows(at, at + size) if size else None for at, size in zip(starts, sizes, strict=True)]
        return Node(ops.SumGradients(self._bind_summing), (self._memory, sums), tuple(gradients)), own

    def sharing(self, weights: Sequence[Tensor]) -> Node:
        """A node that gives every rank the others' parts of these."""
        return Node(ops.ShareWeights(self._bind_sharing), (self._memory, *weights))

    def completing(self, wholes: Sequence[Tensor], own: Sequence[Tensor | None]) -> list[Node]:
        """Nodes that fill each of `wholes` from all the ranks' parts, of which these are this rank's."""
        op = ops.ShareWeights(functools.partial(self._bind_completing, len(wholes)))
        filling = Node(op, (self._memory, *wholes), tuple(filter(None, own)))
        return [*(Node(ops.Zero(), (whole,)) for whole in wholes), filling]

    def finish(self, left: int = 0) -> None:
        while len(self._under_way) > left:
            self._ranks.wait(self._under_way[0][0])
            if afterwards := self._under_way.popleft()[1]:
                afterwards()

    def _layout(self, arrays: Sequence[Array]) -> Iterator[tuple[slice, list[Piece]]]:
        """Gives the bytes of a rank's stream that each bucket carries, and what they are."""
        placed = []
        total = 0
        for flat in (array.reshape(-1) for array in arrays):
            parts = [flat[x.start : x.stop].view(np.uint8) for x in parts_of(len(flat), self._ranks.size)]
            placed += [(rank, total, part) for rank, part in enumerate(parts)]
            total += max(map(len, parts))
        for start in range(0, total, self._row):
            stop = min(total, start + self._row)
            pieces = []
            for rank, at, part in placed:
                if (first := max(start, at)) < (last := min(stop, at + len(part))):
                    pieces.append((rank, slice(first - start, last - start), part[first - at : last - at]))
            yield slice(start, stop), pieces

    def _filled(self, memory: Array, span: slice, pieces: Sequence[Piece]) -> Array:
        self.finish(BUCKETS - 1)
        size = self._ranks.size * (span.stop - span.start)
        bucket: Array = memory[next(self._turns)].view(np.uint8)[:size].reshape(self._ranks.size, -1)
        for rank, place, values in pieces:
            bucket[rank, place] = values
        return bucket

    def _bind_summing(self, memory: Array, sums: Array, *gradients: Array) -> Launch:
        def start(span: slice, pieces: list[Piece]) -> None:
            rows = self._filled(memory, span, pieces).view(np.float32)
            request = self._ranks.start_summing(sums.view(np.uint8)[span].view(np.float32), rows)
            self._under_way.append((request, None))
            request.Test()  # MPI moves data only while it is called

        return self._for_each_bucket(start, gradients)

    def _bind_sharing(self, memory: Array, *weights: Array) -> Launch:
        def start(span: slice, pieces: list[Piece]) -> None:
            bucket = self._filled(memory, span, [x for x in pieces if x[0] == self._ranks.rank])

            def unpack() -> None:
                for rank, place, values in pieces:
                    if rank != self._ranks.rank:
                        values[:] = bucket[rank, place]

            self._under_way.append((self._ranks.start_sharing(bucket), unpack))

        return InTurn([self._for_each_bucket(start, weights), self.finish])

    def _bind_completing(self, count: int, memory: Array, *arrays: Array) -> Launch:
        wholes = arrays[:count]
        own = arrays[count:]
        places = []
        for whole in wholes:
            if part := parts_of(whole.size, self._ranks.size)[self._ranks.rank]:
                places.append(whole.reshape(-1)[part.start : part.stop])
        copies = [functools.partial(np.copyto, *pair) for pair in zip(places, own, strict=True)]
        return InTurn([*copies, self._bind_sharing(memory, *wholes)])

    def _for_each_bucket(self, start: Callable[..., None], arrays: Sequence[Array]) -> Launch:
        return InTurn([functools.partial(start, *each) for each in self._layout(arrays)])


class ShardedStep(Step):
    optimizer: OneOp

    def _build(self, accumulate: bool) -> None:
        self._ranks = cast("MpiRanks", cluster.current())
        self._exchange = Exchange(self._ranks)
        #: Every rank's part of each tensor of the optimizer's state.
        self._parts: dict[Tensor, list[Tensor]] = {}
        graph, gradients = self._backward(summed=accumulate)
        # In the order in which the backward pass ends with them.
        groups = list(in_buckets(self.weights.trained[::-1]))
        sends = list[list[Node]]()
        updates = list[list[Node]]()
        own_sums = list[Tensor]()
        for weights in groups:
            send, sums = self._exchange.summing([gradients[weight] for weight in weights])
            sends.append([send])
            if self.optimizer.sharding == "elements":
                updates += map(self._update_of_part, weights, sums)
            else:
                updates.append(self._whole_updates(weights, sums))
            own_sums += filter(None, sums)
        self._update_afterwards(updates, own_sums)
        if self.optimizer.sharding == "tensors":  # each rank's Σg² must be that of its own parts
            self.graphs[UPDATE].nodes += self._summing_squares(own_sums)
        self.graphs[UPDATE].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values() if accumulate]
        self.graphs[UPDATE].nodes += map(self._exchange.sharing, groups)
        self.graphs[GRADIENTS] = passes.prune(passes.interleave(graph, sends, in_order=True))
        if accumulate:
            self.graphs[ACCUMULATE] = passes.prune(graph)

    def _whole_updates(self, weights: Sequence[Tensor], own_sums: Sequence[Tensor | None]) -> list[Node]:
        """Every rank makes these. Devices round differently, so only its own part of each result counts."""
        gradients = [Tensor(f"d({weight.name})", weight.shape) for weight in weights]
        nodes = self._exchange.completing(gradients, own_sums)
        for update, state in map(self.optimizer.update, weights, gradients):
            nodes += update
            self.optimizer_state += state
            self._offload(state)
        return nodes

    def _update_of_part(self, weight: Tensor, gradient: Tensor | None) -> list[Node]:
        """A rank may have no part of a small weight, and then no gradient."""
        parts = parts_of(weight.size, self._ranks.size)
        rank = self._ranks.rank
        nodes = list[Node]()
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
        *earlier, last = list(self._own_batches(done, runner)) or [Batch([], runner.rows)]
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
