"""Divides a range among workers or into blocks."""

from typing import Any

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.simd.primitives import INT64, MatrixValue, primitive
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Out
from nbllm.dtypes import Array

#: The length of a worker's row of `claims`: a cache line, so that workers do not contend for one.
CLAIMS = 16
_FROM_THE_BACK = 1 << 32


def padded(columns: int) -> int:
    """Pads a row's length to whole vectors."""
    return -(-columns // WIDTH) * WIDTH


def reshaped(scratch: Array, rows: int, columns: int) -> Array:
    """Views the start of each worker's matrix, in another shape."""
    return scratch.reshape(len(scratch), -1)[:, : rows * columns].reshape(-1, rows, columns)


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


@primitive(types.int64)
def _fetch_and_add(build: ir.IRBuilder, claims: MatrixValue, row: ir.Value, amount: ir.Value) -> ir.Value:
    return build.atomic_rmw("add", claims.pointer(row, INT64(0), INT64), amount, "monotonic")


@primitive(types.int64)
def _fetch(build: ir.IRBuilder, claims: MatrixValue, row: ir.Value) -> ir.Value:
    return build.load_atomic(claims.pointer(row, INT64(0), INT64), "monotonic", 8)


@inline
def _taken(claim: int) -> int:
    return claim % _FROM_THE_BACK + claim // _FROM_THE_BACK


@subroutine
def next_task(claims: Out, worker: int, count: int) -> int:
    """Claims one of range(count) that nobody has taken, or returns -1.

    `claims` (workers, CLAIMS) starts as zeros. Cores differ in speed, by design or through their neighbours.
    So a worker takes its even share from the front, and then what is left of the others' from the back. No
    result may depend on who does a task.
    """
    for turn in range(len(claims)):
        owner = (worker + turn) % len(claims)
        start, stop = share(count, 1, owner, len(claims))
        if start + _taken(_fetch(claims, owner)) < stop:
            claim = _fetch_and_add(claims, owner, _FROM_THE_BACK if turn else 1)
            if start + _taken(claim) < stop:
                return int(stop - 1 - claim // _FROM_THE_BACK if turn else start + claim % _FROM_THE_BACK)
    return -1
