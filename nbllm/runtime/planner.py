"""Gives every tensor an offset in its buffer type's arena, so peak memory is known before any is allocated.

An arena holds the lasting tensors, then the temporaries, which all graphs overlay, then scratch space.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from nbllm.graph.extent import PARTS, Extent
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import BufferType, aligned
from nbllm.runtime.scheduler import Schedule

SCRATCH = "scratch"
#: The kernels that work on a tensor of this size fill a card, so nothing would run beside them.
LARGE_BYTES = 2**24


class _FreeList:
    """Best-fit allocation in a range that grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (start, stop), in order, never touching

    def take(self, size: int) -> int:
        fitting = [(stop - start, at) for at, (start, stop) in enumerate(self._holes) if stop - start >= size]
        if fitting:
            start, stop = self._holes.pop(min(fitting)[1])
            if start + size < stop:
                bisect.insort(self._holes, (start + size, stop))
            return start
        start = self._holes.pop()[0] if self._holes and self._holes[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        stop = start + size
        at = bisect.bisect(self._holes, (start, start))
        if at < len(self._holes) and self._holes[at][0] == stop:
            stop = self._holes.pop(at)[1]
        if at > 0 and self._holes[at - 1][1] == start:
            at -= 1
            start = self._holes.pop(at)[0]
        self._holes.insert(at, (start, stop))


@dataclass
class MemoryPlan:
    schedule: Schedule
    #: Bytes by buffer type and purpose.
    usage: dict[BufferType, Counter[str]]
    lasting: dict[Tensor, int]
    #: Offsets by graph, since a tensor that two graphs compute may lie in different places.
    temporaries: dict[str, dict[Tensor, int]]

    def size(self, buffer_type: BufferType) -> int:
        return self.usage.get(buffer_type, Counter()).total()

    def scratch_offset(self, buffer_type: BufferType) -> int:
        return self.size(buffer_type) - self.usage[buffer_type][SCRATCH]

    @property
    def total(self) -> int:
        return sum(map(self.size, self.usage))


def plan_memory(schedule: Schedule) -> MemoryPlan:
    usage: dict[BufferType, Counter[str]] = defaultdict(Counter)
    lasting = {}
    for tensor, home in schedule.homes.items():
        if tensor.role is not Role.TEMPORARY:
            lasting[tensor] = usage[home].total()
            usage[home][tensor.role.value] += aligned(tensor.nbytes, home.alignment)
    lasting_end = Counter({home: sizes.total() for home, sizes in usage.items()})

    temporaries = {}
    for name, splits in schedule.splits.items():
        rests = Counter({split.backend.buffer_type: split.backend.overlap for split in splits})
        steps = [node.tensors for split in splits for node in split.nodes]
        offsets, sizes = _overlay(steps, schedule.homes, rests)
        temporaries[name] = {
            tensor: lasting_end[schedule.homes[tensor]] + at for tensor, at in offsets.items()
        }
        for home, size in sizes.items():
            usage[home] |= Counter({Role.TEMPORARY.value: size})
        for split in splits:
            scratches = map(split.backend.scratch, at_every_extent(split.nodes))
            alignment = split.backend.buffer_type.alignment
            needs = (sum(aligned(part.nbytes, alignment) for part in parts) for parts in scratches)
            usage[split.backend.buffer_type] |= Counter({SCRATCH: max(needs, default=0)})
    return MemoryPlan(schedule, dict(usage), lasting, temporaries)


def at_every_extent(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields the nodes at full size, and at every shorter extent.

    A shorter product may need more scratch space, because a card divides it into more parts.
    """
    yield from nodes
    # A model repeats its blocks, so few of its nodes differ in anything that scratch space depends on.
    distinct = {(x.op, x.trains, *((each.shape, each.dtype) for each in x.tensors)): x for x in nodes}
    for parts in range(1, PARTS):
        yield from map(Extent(parts, parts).node, distinct.values())


def _overlay(
    steps: Sequence[Sequence[Tensor]], homes: Mapping[Tensor, BufferType], rests: Counter[BufferType]
) -> tuple[dict[Tensor, int], dict[BufferType, int]]:
    """Finds offsets and total sizes for the temporaries.

    Each is held from its first step until a rest after its last.
    """
    uses = [dict.fromkeys(tensor.root for tensor in step if tensor.role is Role.TEMPORARY) for step in steps]
    freed_after = defaultdict(list)
    for tensor, last in {tensor: at for at, tensors in enumerate(uses) for tensor in tensors}.items():
        rest = rests[homes[tensor]] if tensor.nbytes < LARGE_BYTES else 0
        freed_after[last + rest].append(tensor)
    ranges: dict[BufferType, _FreeList] = defaultdict(_FreeList)
    offsets = {}
    for at, tensors in enumerate(uses):
        for tensor in tensors:
            if tensor not in offsets:
                offsets[tensor] = ranges[homes[tensor]].take(aligned(tensor.nbytes, homes[tensor].alignment))
        for tensor in freed_after[at]:
            ranges[homes[tensor]].give_back(offsets[tensor], aligned(tensor.nbytes, homes[tensor].alignment))
    return offsets, {home: free_list.size for home, free_list in ranges.items()}
