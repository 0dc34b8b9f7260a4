"""What a run would do, for --dry-run."""

from dataclasses import dataclass

from nbllm.graph import ops
from nbllm.training.job import Job


@dataclass(frozen=True, kw_only=True)
class FinetunePlan:
    status: str
    output: str
    steps: int
    tokens_trained: int
    trainable_parameters: int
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


def outline(job: Job) -> FinetunePlan:
    memory, weights = job.choice.placed.memory, job.step.network.weights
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
    return FinetunePlan(
        status="planned",
        output=str(job.output),
        steps=job.data.steps,
        tokens_trained=job.data.tokens_trained(),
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
