"""The table of --profile."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .output import table

if TYPE_CHECKING:
    from nbllm.planning.profile import OpProfile


def describe_profile(profile: list[OpProfile] | None) -> list[str]:
    if not profile:
        return []
    rows, total = [["Op", "Device", "Calls", "Seconds", "Share", "Speed"]], sum(x.seconds for x in profile)
    for each in profile:
        work, unit = (each.operations, "GFLOP/s") if each.operations else (each.bytes, "GB/s")
        times = f"{each.calls:,}", f"{each.seconds:.3f}", f"{each.seconds / total:.1%}"
        rows.append([each.op, each.device, *times, f"{work / each.seconds / 1e9:,.1f} {unit}"])
    return [*table(rows), ""]
