"""Estimates a job's time from a few products and a copy on each device, and profiles it afterwards."""

import functools
import math
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import DType, Shape
from nbllm.graph import branches, experts, fused, ops, recurrent
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.planning.placement import Placed
from nbllm.runtime.backend import Backend
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program, Timing
from nbllm.runtime.scheduler import Placement, schedule

#: A larger product runs at about the same speed as one of this size.
PROBE_TOKENS = 512
#: A scan takes as long for each element of its state as a product takes for so many operations.
SCAN_COST = 8
_WITHOUT_WEIGHTS = (
    ops.AttentionOp,
    recurrent.DeltaRule,
    recurrent.DeltaRuleBackward,
    recurrent.Scan,
    recurrent.ScanBackward,
)
LARGEST_PROBE = 2048
#: Attention works on whole tiles, which costs as much as if each token saw this many more.
ATTENTION_PADDING = 80
#: A thin product, such as LoRA's, moves its bytes at about half the speed of a copy.
THIN_PRODUCT_COST = 2

#: Speeds by a device's description and the kind of work. They are kept so that the plans of one program rest
#: on the same speeds.
_measured: dict[tuple[object, ...], float] = {}


def _operations(node: Node, seen: float, scored: float) -> float:
    """Counts the floating-point operations of a node's products.

    A token attends to `seen` others, and the share `scored` reaches the head.
    """
    match node.op:
        case ops.Linear() | ops.LinearBackwardInput():
            return 2 * node.inputs[0].shape[0] * math.prod(node.inputs[1].shape)
        case branches.LinearWithBranch() | branches.LinearBackwardInputWithBranch():
            return 2 * node.inputs[0].shape[0] * (node.inputs[1].size + node.inputs[3].size)
        case fused.Joined():
            return 2 * node.inputs[0].shape[0] * sum(x.size for x in node.inputs[1 : 1 + node.op.parts])
        case ops.LinearBackwardWeight():
            return 2 * node.inputs[0].shape[0] * math.prod(node.outputs[0].shape)
        case experts.ExpertLinear() | experts.ExpertLinearBackwardInput():
            return 2 * math.prod(node.inputs[0].shape) * node.outputs[0].shape[1]
        case experts.ExpertLinearBackwardWeight():
            return 2 * math.prod(node.inputs[0].shape) * node.inputs[1].shape[1]
        case ops.OutputLoss() | ops.OutputLossBackward() | ops.OutputLossBackwardInput():
            products = 3 if isinstance(node.op, ops.OutputLossBackward) else min(2, len(node.outputs) - 1)
            weights = products * node.inputs[1].size
            teachers = node.inputs[5].size if node.op.teaching else 0
            return 2 * scored * node.inputs[0].shape[0] * (weights + teachers)
        case ops.OutputLossBackwardBand():
            return 2 * scored * node.inputs[0].shape[0] * 2 * node.inputs[1].size
        case ops.Attention() | ops.AttentionBackward():
            products = 2 if isinstance(node.op, ops.Attention) else 5
            return 2 * products * seen * math.prod(node.inputs[0].shape)
        case recurrent.DeltaRule() | recurrent.DeltaRuleBackward():
            products, values = (3, 2) if isinstance(node.op, recurrent.DeltaRule) else (6, 0)
            tokens, width = node.inputs[values].shape
            return 2 * products * tokens * width**2 / node.inputs[-2].shape[1]
        case recurrent.Scan() | recurrent.ScanBackward():
            scans = 1 if isinstance(node.op, recurrent.Scan) else 3
            k, v = node.inputs[-4:-2]
            return SCAN_COST * scans * v.size * k.shape[1] / node.op.groups
    return 0


def _traffic(node: Node) -> int:
    """Counts the bytes that a node must read and write."""
    if isinstance(node.op, ops.GetRows | ops.GetRowsBackward):  # they touch few rows of the table
        return 2 * min(x.nbytes for x in node.tensors if len(x.shape) == 2)
    return sum(tensor.nbytes for tensor in node.tensors + node.updated)


def _seconds_alone(backend: Backend, node: Node) -> float:
    pins = dict.fromkeys(node.tensors, backend.buffer_type)
    # Memory that was never written is one shared page of zeros, which reads too fast.
    clearing: list[Node] = [Node(ops.Zero(), (x,)) for x in node.inputs if x.dtype is DType.F32]
    graphs = {"clear": Graph(clearing), "probe": Graph([node] * 4)}
    program = Program(plan_memory(schedule(graphs, Placement([backend], pins))))
    program.run("clear")
    return statistics.median(timeit.repeat(functools.partial(program.run, "probe"), number=1, repeat=5)) / 4


def _product_speed(backend: Backend, shape: Shape, weights: DType, trains: bool) -> float:
    """Measures a product's operations a second.

    The weights' shape and type, and the purpose, choose the kernel.
    """
    rows, columns = (min(int(size), LARGEST_PROBE) for size in shape[-2:])
    key = str(backend), rows, columns, weights, trains
    if key not in _measured:
        x, y = (Tensor("probe", (PROBE_TOKENS, size), role=Role.STATE) for size in (columns, rows))
        weight = Tensor("probe", (rows, columns), weights, Role.STATE)
        product = Node(ops.Linear(), (y,), (x, weight), trains=trains)
        _measured[key] = _operations(product, 0, 0) / _seconds_alone(backend, product)
    return _measured[key]


def float32_speed(threads: int) -> float:
    """Measures the operations a second of the CPU's float32 products."""
    return _product_speed(CpuBackend(threads), (LARGEST_PROBE, LARGEST_PROBE), DType.F32, False)


def _copy_speed(backend: Backend) -> float:
    """Measures the bytes that a copy moves in a second."""
    key = (str(backend),)
    if key not in _measured:
        source, target = (Tensor("probe", (2**12, 2**12), role=Role.STATE) for _ in range(2))
        copy = Node(ops.Copy(), (target,), (source,))
        _measured[key] = _traffic(copy) / _seconds_alone(backend, copy)
    return _measured[key]


def _node_seconds(node: Node, backend: Backend, seen: float, scored: float) -> float:
    moving = _traffic(node) / _copy_speed(backend)
    operations = _operations(node, seen + ATTENTION_PADDING, scored)
    if not operations:
        return moving
    if isinstance(node.op, _WITHOUT_WEIGHTS):
        may_use_bf16 = node.trains and not isinstance(backend, CpuBackend)
        speed = _product_speed(backend, (PROBE_TOKENS, PROBE_TOKENS), DType.F32, may_use_bf16)
    else:
        is_gradient = isinstance(node.op, ops.LinearBackwardWeight | experts.ExpertLinearBackwardWeight)
        weight = node.outputs[0] if is_gradient else node.inputs[1]
        speed = _product_speed(backend, weight.shape, weight.dtype, node.trains)
    return max(operations / speed, THIN_PRODUCT_COST * moving)


def graph_timer(placed: Placed, seen: float, scored: float) -> Callable[[str], float] | None:
    """Returns a function that estimates a graph's seconds by name, or None if a card is only assumed.

    A token attends to `seen` others, and the share `scored` reaches the head.
    """
    # An assumed card refuses at once, before the CPU is timed for nothing.
    cards_first = sorted(placed.backends, key=lambda backend: isinstance(backend, CpuBackend))
    try:
        for backend in cards_first:
            _copy_speed(backend)
    except NotImplementedError:
        return None

    @functools.cache
    def seconds(graph: str) -> float:
        splits = placed.memory.schedule.splits[graph]
        return sum(_node_seconds(node, x.backend, seen, scored) for x in splits for node in x.nodes)

    return seconds


@dataclass(frozen=True, kw_only=True)
class OpProfile:
    op: str
    device: str
    calls: int
    seconds: float
    #: Totals over all the calls. `operations` counts only those of products.
    operations: float
    bytes: int


def profile_of(timings: list[Timing] | None, windows: Windows) -> list[OpProfile] | None:
    """Sums the timings by op and device, the slowest first.

    The work of attention is that of an average window.
    """
    if timings is None:
        return None
    # A timed node has the rows that it ran on, so the head's are those that are scored.
    shape = windows.mean_context, 1.0
    groups = defaultdict(list)
    for timing in (timing for timing in timings if timing.calls):
        groups[timing.node.op.name, timing.backend.name].append(timing)
    profiles = [
        OpProfile(
            op=op,
            device=device,
            calls=sum(each.calls for each in group),
            seconds=sum(each.seconds for each in group),
            operations=sum(each.calls * _operations(each.node, *shape) for each in group),
            bytes=sum(each.calls * _traffic(each.node) for each in group),
        )
        for (op, device), group in groups.items()
    ]
    return sorted(profiles, key=lambda each: -each.seconds)
