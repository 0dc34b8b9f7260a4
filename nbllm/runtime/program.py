"""A memory plan made real: arenas allocated, weights loaded and kernels bound. A run allocates nothing."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbllm import file_guards
from nbllm.dtypes import Array
from nbllm.graph.extent import WHOLE, Extent, follows_batch
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import CPU_MAPPED, Backend, DeviceArray, Launch, aligned
from nbllm.runtime.planner import MemoryPlan
from nbllm.runtime.scheduler import Split

#: A graph's bound kernels take about a kilobyte a node, so only this many shorter extents are kept.
KEPT_EXTENTS = 16
LARGE_SCRATCH = 4 * 2**20
type Bound = list[tuple[Backend, Sequence[Launch]]]


@dataclass
class Timing:
    node: Node
    backend: Backend
    calls: int = 0
    seconds: float = 0.0

    def timed(self, launch: Launch) -> Launch:
        def run() -> None:
            start = time.perf_counter()
            self.backend.run([launch])  # which waits for a card
            self.calls += 1
            self.seconds = self.seconds + time.perf_counter() - start

        return run


class Program:
    def __init__(self, plan: MemoryPlan, timings: list[Timing] | None = None) -> None:
        """Allocates, loads and binds the plan. Every node gets an entry in any `timings`."""
        self.plan = plan
        self._timings = timings
        self._homes = plan.schedule.homes
        self._arenas = {home: home.allocate(plan.size(home)) for home in plan.usage if home is not CPU_MAPPED}
        self._lasting = {tensor: self._set_up(tensor, offset) for tensor, offset in plan.lasting.items()}
        self._launches = {name: self._bind_graph(name, WHOLE) for name in plan.schedule.splits}
        #: The launches for shorter extents, in the order of their last use.
        self._shorter: dict[tuple[str, Extent], Bound] = {}

    def has(self, graph: str) -> bool:
        return graph in self._launches

    def run(self, graph: str, extent: Extent = WHOLE) -> None:
        for backend, launches in self._bound(graph, extent):
            backend.run(launches)
        file_guards.require_unchanged()  # the kernels may have read a mapped file

    def write(self, tensor: Tensor, values: Array) -> None:
        self._homes[tensor].write(self._lasting[tensor], values)

    def read(self, tensor: Tensor) -> Array:
        """The tensor's values, valid until the next run."""
        return self._homes[tensor].read(self._lasting[tensor])

    def _bound(self, graph: str, extent: Extent) -> Bound:
        """Returns a graph's launches.

        The first run at a shorter extent binds the kernels to that much of the same memory.
        """
        if extent == WHOLE:
            return self._launches[graph]
        bound = self._shorter.pop((graph, extent), None) or self._bind_graph(graph, extent)
        self._shorter[graph, extent] = bound
        if len(self._shorter) > KEPT_EXTENTS:
            del self._shorter[next(iter(self._shorter))]
        return bound

    def _view(self, tensor: Tensor, offset: int, extent: Extent = WHOLE) -> DeviceArray:
        home = self._homes[tensor]
        return home.view(self._arenas[home], offset, extent.tensor(tensor))

    def _set_up(self, tensor: Tensor, offset: int) -> DeviceArray:
        if tensor.load is None:
            return self._view(tensor, offset)
        if self._homes[tensor] is CPU_MAPPED:
            return tensor.load()
        array = self._view(tensor, offset)
        self._homes[tensor].write(array, tensor.load())
        return array

    def _bind_graph(self, name: str, extent: Extent) -> Bound:
        offsets = {tensor: offset for tensor, offset in self.plan.lasting.items() if follows_batch(tensor)}
        offsets |= self.plan.temporaries[name]
        arrays = self._lasting | {tensor: self._view(tensor, at, extent) for tensor, at in offsets.items()}
        splits = self.plan.schedule.splits[name]
        return [(split.backend, self._bind(split, arrays, extent)) for split in splits]

    def _bind(self, split: Split, arrays: dict[Tensor, DeviceArray], extent: Extent) -> Sequence[Launch]:
        backend = split.backend
        launches = []
        nodes = list(map(extent.node, split.nodes))
        for planned, node, scratch in zip(split.nodes, nodes, self._scratch(backend, nodes), strict=True):
            own = [arrays[each.base][each.index] if each.base else arrays[each] for each in planned.tensors]
            launches.append(backend.bind(node, own + scratch))
        if self._timings is None:
            return backend.capture(launches)
        timings = [Timing(node, backend) for node in nodes]
        self._timings += timings
        return list(map(Timing.timed, timings, launches))

    def _scratch(self, backend: Backend, nodes: Sequence[Node]) -> Iterator[list[DeviceArray]]:
        """Yields each node's scratch arrays.

        Nodes that may overlap go round the space. Others reuse its start, which is in the cache. So do nodes
        that need much of it, which on a card would otherwise decode weights long before their use.
        """
        home = backend.buffer_type
        start = offset = self.plan.scratch_offset(home)
        for parts in map(backend.scratch, nodes):
            sizes = (aligned(part.nbytes, home.alignment) for part in parts)
            *places, size = itertools.accumulate(sizes, initial=0)
            if not backend.overlap or size > LARGE_SCRATCH or offset + size > self.plan.size(home):
                offset = start
            yield [home.view(self._arenas[home], offset + at, x) for at, x in zip(places, parts, strict=True)]
            offset += size
