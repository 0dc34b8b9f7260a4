"""Shows the plan of `nbllm finetune --dry-run`."""

from __future__ import annotations

import datetime
import itertools
import math
import re
from typing import TYPE_CHECKING

from nbllm.units import format_bytes as size

from .output import table

if TYPE_CHECKING:
    from nbllm import FinetunePlan

MOST_SPLITS_SHOWN = 9


def _ranges(numbers: list[int]) -> str:
    groups = itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])
    runs = [[number for _, number in run] for _, run in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _abbreviate(names: list[str], all_names: list[str]) -> str:
    """Folds the blocks' names into the likes of blk.0-7.ffn_up, or blk.0-7.* for whole blocks."""

    def parts_by_block(names: list[str]) -> dict[int, list[str]]:
        parts: dict[int, list[str]] = {}
        for match in filter(None, (re.fullmatch(r"blk\.(\d+)\.(.*?)(\.weight)?", name) for name in names)):
            parts.setdefault(int(match[1]), []).append(match[2])
        return parts

    whole = parts_by_block(all_names)
    blocks = dict[str, list[int]]()
    for block, parts in parts_by_block(names).items():
        for part in ["*"] if len(parts) == len(whole[block]) else parts:
            blocks.setdefault(part, []).append(block)
    others = [name.removesuffix(".weight") for name in names if not name.startswith("blk.")]
    return ", ".join([*(f"blk.{_ranges(numbers)}.{part}" for part, numbers in blocks.items()), *others])


def _placement(plan: FinetunePlan) -> list[str]:
    all_names = [name for names in plan.placement.values() for name in names]
    route = " -> ".join(plan.splits[:MOST_SPLITS_SHOWN])
    if len(plan.splits) > MOST_SPLITS_SHOWN:
        route += " -> ..."
    return [
        f"Placement, with -ngl {plan.gpu_layers}:",
        *table([[f"  {name}", _abbreviate(names, all_names)] for name, names in plan.placement.items()]),
        "",
        f"Splits in a step: {len(plan.splits):,} ({route})",
        f"Copies in a step: {plan.copies:,} ({size(plan.copied_bytes)})",
        "",
    ]


def _duration(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=math.ceil(seconds))


def describe(plan: FinetunePlan) -> list[str]:
    uses_a_card = any(name.startswith("CUDA") for name in plan.buffers)
    purposes = sorted({purpose for usage in plan.buffers.values() for purpose in usage}, reverse=True)
    memory = [
        [name, size(sum(usage.values())), *(size(usage[each]) if each in usage else "-" for each in purposes)]
        for name, usage in plan.buffers.items()
    ]
    seconds = plan.estimated_seconds
    time = "" if seconds is None else f", in about {_duration(seconds)}"
    slow_merge = (
        f"If the tuning is large, merging it takes about {_duration(plan.error_feedback_seconds)} more."
    )
    verdict = "fits" if plan.fits else "does not fit"
    return [
        f"Would train {plan.trainable_parameters:,} parameters on {plan.tokens_trained:,} target tokens "
        f"in {plan.steps:,} steps, on {' and '.join(plan.devices)}{time}.",
        *([slow_merge] if plan.error_feedback_seconds else []),
        f"Memory: {size(plan.planned_memory_mib * 2**20)} in all, which {verdict}, "
        f"with {plan.micro_batch_size:,} tokens at once and {'' if plan.recompute else 'no '}recomputation.",
        "",
        *(_placement(plan) if uses_a_card else []),
        *table([["Buffer", "total", *purposes], *memory]),
    ]
