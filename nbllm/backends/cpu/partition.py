"""Dividing a range among workers or into blocks."""

from typing import Any

from nbllm.backends.cpu.compiler import inline
from nbllm.backends.cpu.target import WIDTH


def padded(columns: int) -> int:
    """A row length that whole vectors fill."""
    return -(-columns // WIDTH) * WIDTH


@inline
def share(count: int, unit: int, part: Any, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal pieces of range(count), cut at multiples of `unit`."""
    units = (count + unit - 1) // unit
    return min(units * part // parts * unit, count), min(units * (part + 1) // parts * unit, count)


@inline
def block_size(count: int, unit: int, limit: int) -> int:
    """A multiple of `unit` up to `limit` that cuts `count` into even blocks, with no sliver at the end."""
    span = max(1, (count + limit - 1) // limit) * unit
    return max(1, (count + span - 1) // span) * unit
