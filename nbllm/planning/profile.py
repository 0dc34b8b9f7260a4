"""Where a job's time went, for --profile."""

from collections import defaultdict
from dataclasses import dataclass

from nbllm.datasets.windows import Windows
from nbllm.graph import cost
from nbllm.runtime.program import Timing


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
    """The slowest first. The work of attention and of the head is that of an average one of `windows`."""
    if timings is None:
        return None
    shape, groups = (windows.mean_context, windows.targets.mean() / windows.longest), defaultdict(list)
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
