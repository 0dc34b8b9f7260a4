"""Divides a range into tasks or blocks."""

from nbllm.backends.cpu.compiler import inline
from nbllm.backends.cpu.target import WIDTH
from nbllm.dtypes import Array


def padded(columns: int) -> int:
    """Pads a row's length to whole vectors."""
    return -(-columns // WIDTH) * WIDTH


def vectors_in_a_row(matrix: Array) -> int:
    return padded(matrix.shape[1]) // WIDTH


def reshaped(scratch: Array, rows: int, columns: int) -> Array:
    """Views the start of each worker's matrix, in another shape."""
    return scratch.reshape(len(scratch), -1)[:, : rows * columns].reshape(-1, rows, columns)


@inline
def share(count: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal pieces of range(count), cut at multiples of `unit`."""
    units = (count + unit - 1) // unit
    return min(units * part // parts * unit, count), min(units * (part + 1) // parts * unit, count)


def block_size(count: int, unit: int, limit: int) -> int:
    """A multiple of `unit` up to `limit` that cuts `count` into even blocks, with no sliver at the end."""
    span = max(1, (count + limit - 1) // limit) * unit
    return max(1, (count + span - 1) // span) * unit
