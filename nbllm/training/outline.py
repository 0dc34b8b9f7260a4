"""What a run would do, for --dry-run."""

import math
from dataclasses import dataclass

from nbllm.graph import ops
from nbllm.training.endpoints import closing_passes
from nbllm.training.estimate import estimate_seconds
from nbllm.training.job import Job
from nbllm.training.pace import EVALUATION_SHARE, evaluation_intervals
from nbllm.units import parse_duration


@dataclass(frozen=True, kw_only=True)
class FinetunePlan:
    status: str
    output: str
    steps: int
    tokens_trained: int
    trainable_parameters: int
    #: Of training and held-out scoring. None if a card is only assumed.
    estimated_seconds: float | None
    #: All buffers, and the process around them.
    planned_memory_mib: float
    fits: bool
    #: Tokens in memory at once.
    micro_batch_size: int
    recompute: bool
    devices: list[str]
    gpu_layers: int
    #: The names of the weights in each buffer type.
    placement: dict[str, list[str]]
    #: In one step: the device of each run of ops between two changes of device.
    splits: list[str]
    #: In one step.
    copies: int
    copied_bytes: int
    #: Bytes by buffer type and purpose.
    buffers: dict[str, dict[str, int]]


def _steps_and_seconds(job: Job) -> tuple[int, float | None]:
    data, settings = job.data, job.settings
    if (estimate := estimate_seconds(job)) is None:
        return data.steps, None
    step, scoring = estimate[0], min(estimate[1], EVALUATION_SHARE * settings.max_seconds)
    apart = [
        each * step if isinstance(each, int) else parse_duration(each)
        for each in evaluation_intervals(settings, data.steps_per_epoch)
    ]
    between = min(filter(None, apart), default=math.inf)
    closing = closing_passes(job)
    affordable = (settings.max_seconds - (1 + closing) * scoring) / (step + scoring * step / between)
    steps = max(1, int(min(data.steps, affordable)))
    left = steps - job.saved.get("steps_done", 0)
    passes = closing + max(1, math.ceil(left * step / between - 1e-6))
    return steps, left * step + passes * scoring


def outline(job: Job) -> FinetunePlan:
    memory, weights = job.choice.placed.memory, job.step.weights
    homes, placement = memory.schedule.homes, dict[str, list[str]]()
    for name, weight in weights.items():
        placement.setdefault(homes[weight].name, []).append(name)
    splits = [
        split
        for graph in job.step.graph_order(job.data.windows_per_step)
        for split in memory.schedule.splits[graph]
    ]
    copied = [
        node.outputs[0].nbytes
        for split in splits
        for node in split.nodes
        if isinstance(node.op, ops.Transfer)
    ]
    steps, seconds = _steps_and_seconds(job)
    return FinetunePlan(
        status="planned",
        output=str(job.output),
        steps=steps,
        tokens_trained=job.data.tokens_trained(steps),
        estimated_seconds=seconds,
        trainable_parameters=job.trainable_parameters,
        planned_memory_mib=job.choice.planned_bytes / 2**20,
        fits=job.choice.runs,
        micro_batch_size=job.step.network.rows,
        recompute=job.step.recompute,
        devices=list(map(str, job.choice.placed.backends)),
        gpu_layers=job.choice.placed.gpu_layers,
        placement=placement,
        splits=[split.backend.name for split in splits],
        copies=len(copied),
        copied_bytes=sum(copied),
        buffers={buffer.name: dict(+usage) for buffer, usage in memory.usage.items()},
    )
