"""Estimates a run's time from its graphs, and from the speed of one product and one copy on each device."""

import functools
import math
import timeit

from nbllm.evaluation.scoring import SCORE
from nbllm.graph import experts, ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import Backend
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.training.job import Job

#: Attention's many small products reach about half of a large one's speed.
ATTENTION_COST = 2
#: L-BFGS usually accepts its first trial.
TRIALS_PER_ITERATION = 1.2


def _operations(node: Node, seen: float, scored: float) -> float:
    """A token attends to `seen` others, and the share `scored` of the rows reaches the head."""
    match node.op:
        case ops.Linear() | ops.LinearBackwardInput():
            return 2 * node.inputs[0].shape[0] * math.prod(node.inputs[1].shape)
        case ops.LinearBackwardWeight():
            return 2 * node.inputs[0].shape[0] * math.prod(node.outputs[0].shape)
        case experts.ExpertLinear() | experts.ExpertLinearBackwardInput():
            return 2 * math.prod(node.inputs[0].shape) * node.outputs[0].shape[1]
        case experts.ExpertLinearBackwardWeight():
            return 2 * math.prod(node.inputs[0].shape) * node.inputs[1].shape[1]
        case ops.OutputLoss() | ops.OutputLossBackward() | ops.OutputLossBackwardInput():
            products = len(node.outputs) - 1
            return 2 * products * scored * node.inputs[0].shape[0] * math.prod(node.inputs[1].shape)
        case ops.Attention() | ops.AttentionBackward():
            products = 2 if isinstance(node.op, ops.Attention) else 5
            return ATTENTION_COST * 2 * products * seen * math.prod(node.inputs[0].shape)
    return 0


def _bytes(node: Node) -> int:
    if isinstance(node.op, ops.GetRows | ops.GetRowsBackward):  # they touch few rows of the table
        return 2 * min(x.nbytes for x in node.tensors if len(x.shape) == 2)
    return sum(tensor.nbytes for tensor in node.tensors + node.updated)


def _speeds(backend: Backend) -> tuple[float, float]:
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
    return 4 * _operations(product, 0, 0) / seconds[0], 2 * _bytes(copy) / seconds[1]


def estimate_seconds(job: Job) -> tuple[float, float] | None:
    """Of one step, and of scoring the held-out and watched data. None for a card that is only assumed."""
    placed, data, step = job.choice.placed, job.data, job.step
    try:
        speeds = {backend: _speeds(backend) for backend in placed.backends}
    except NotImplementedError:
        return None
    seen, scored = data.training.mean_context, data.training.targets.mean() / data.window_length

    @functools.cache
    def seconds(graph: str) -> float:
        return sum(
            max(
                _operations(node, seen, scored) / speeds[split.backend][0],
                _bytes(node) / speeds[split.backend][1],
            )
            for split in placed.memory.schedule.splits[graph]
            for node in split.nodes
        )

    passes = TRIALS_PER_ITERATION if job.settings.optimizer == "lbfgs" else 1
    batches = sum(math.ceil(len(windows) / step.windows_at_once) for windows in data.scored.values())
    return passes * sum(map(seconds, step.graph_order(data.windows_per_step))), batches * seconds(SCORE)
