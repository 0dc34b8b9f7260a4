"""Where a job's time will go, from one product and one copy on each device, and where it went."""

import functools
import timeit
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.windows import Windows
from nbllm.graph import cost, ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.planning.placement import Placed
from nbllm.runtime.backend import Backend
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program, Timing
from nbllm.runtime.scheduler import Placement, schedule

#: Attention's many small products reach about half of a large one's speed.
ATTENTION_COST = 2

#: By a device's description, so that the plans of one program rest on the same speeds.
_measured: dict[str, tuple[float, float]] = {}


def _operations(node: Node, seen: float, scored: float) -> float:
    is_attention = isinstance(node.op, ops.Attention | ops.AttentionBackward)
    return cost.operations(node, seen, scored) * (ATTENTION_COST if is_attention else 1)


def _measure(backend: Backend) -> tuple[float, float]:
    """Operations a second in a product, and bytes a second in a copy."""
    x, weight, y = (Tensor("probe", (rows, 1152), role=Role.STATE) for rows in (512, 1152, 512))
    source, target = (Tensor("probe", (2**12, 2**12), role=Role.STATE) for _ in range(2))
    product, copy = Node(ops.Linear(), (y,), (x, weight)), Node(ops.Copy(), (target,), (source,))
    graphs = {"product": Graph([product] * 4), "copy": Graph([copy, Node(ops.Copy(), (source,), (target,))])}
    pins = dict.fromkeys((x, weight, y, source, target), backend.buffer_type)
    program = Program(plan_memory(schedule(graphs, Placement([backend], pins))))
    seconds = [
        sorted(timeit.repeat(functools.partial(program.run, x), number=1, repeat=7))[3] for x in graphs
    ]
    return 4 * _operations(product, 0, 0) / seconds[0], 2 * cost.traffic(copy) / seconds[1]


def _speeds(backend: Backend) -> tuple[float, float]:
    if str(backend) not in _measured:
        _measured[str(backend)] = _measure(backend)
    return _measured[str(backend)]


def graph_timer(placed: Placed, seen: float, scored: float) -> Callable[[str], float] | None:
    """Gives the seconds of a graph by its name, or is None for a card that is only assumed.

    A token attends to `seen` others, and the share `scored` reaches the head.
    """
    # An assumed card refuses at once, before the CPU is timed for nothing.
    cards_first = sorted(placed.backends, key=lambda backend: isinstance(backend, CpuBackend))
    try:
        speeds = {backend: _speeds(backend) for backend in cards_first}
    except NotImplementedError:
        return None

    @functools.cache
    def seconds(graph: str) -> float:
        return sum(
            max(
                _operations(node, seen, scored) / speeds[split.backend][0],
                cost.traffic(node) / speeds[split.backend][1],
            )
            for split in placed.memory.schedule.splits[graph]
            for node in split.nodes
        )

    return seconds


@dataclass(frozen=True, kw_only=True)
class OpProfile:
    op: str
    device: str
    calls: int
    seconds: float
    #: Over all the calls. `operations` counts only those of products.
    operations: float
    bytes: int


def profile_of(timings: list[Timing] | None, windows: Windows) -> list[OpProfile] | None:
    """The slowest first. The work of attention is that of an average one of `windows`."""
    if timings is None:
        return None
    # A timed node has the rows that it ran on, so the head's are those that are scored.
    shape, groups = (windows.mean_context, 1.0), defaultdict(list)
    for timing in (timing for timing in timings if timing.calls):
        groups[timing.node.op.name, timing.backend.name].append(timing)
    profiles = [
        OpProfile(
            op=op,
            device=device,
            calls=sum(each.calls for each in group),
            seconds=sum(each.seconds for each in group),
            operations=sum(each.calls * cost.operations(each.node, *shape) for each in group),
            bytes=sum(each.calls * cost.traffic(each.node) for each in group),
        )
        for (op, device), group in groups.items()
    ]
    return sorted(profiles, key=lambda each: -each.seconds)
