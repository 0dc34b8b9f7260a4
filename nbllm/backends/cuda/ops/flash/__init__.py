"""Causal attention on tensor cores: bf16 in and out, with float32 sums.

The three kernels have one shape. A warp owns 16 rows, and tiles of the other side's rows stream through two
stages of shared memory. Scores never leave the registers, because mma's results lie just as its first operand
must. There are no atomics, so the gradients repeat.

    forward             owns q        streams k, v     y  += P · v
    backward_queries    owns q, dy    streams k, v     dq += dS · k
    backward_keys       owns k, v     streams q, dy    dv += Pᵀ · dy and dk += dSᵀ · q, over the group's heads

A query sees two ranges of keys: its own sample and a shared prefix. Each has a pass of its own over the same
loop, so that the loop tests one range.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbllm.backends.cuda.compiler import kernel
from nbllm.backends.cuda.driver.commands import SideBySide
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.flash.keys import make_backward_keys
from nbllm.backends.cuda.ops.flash.parts import ROWS, Tile
from nbllm.backends.cuda.ops.flash.queries import make_backward_queries, make_forward
from nbllm.graph.ops import AttentionOp
from nbllm.runtime.backend import Launch

#: The tiles of the forward pass, the queries' gradient and the keys'. None has more than 99 KiB of shared
#: memory.
TILES = (
    (Tile(64, 64, 64, 3), Tile(64, 64, 32, 3), Tile(64, 64, 64, 2)),
    (Tile(128, 64, 64, 2), Tile(128, 64, 32, 2), Tile(128, 64, 32, 2, is_resident=False)),
    (
        Tile(256, 32, 32, 2, is_resident=False),
        Tile(256, 16, 16, 2, is_resident=False),
        Tile(256, 16, 16, 2, is_resident=False, sharers=2),
    ),
)
LARGEST_HEAD = TILES[-1][0].size
#: No published model with a cap has smaller heads.
SMALLEST_CAPPED = 128


class Kernels(NamedTuple):
    forward: kernel
    backward_queries: kernel
    backward_keys: kernel
    sharers: int


KERNELS = {
    (forward.size, is_capped): Kernels(
        make_forward(forward, is_capped),
        make_backward_queries(queries, is_capped),
        make_backward_keys(keys, is_capped),
        keys.sharers,
    )
    for forward, queries, keys in TILES
    for is_capped in (False, True)
    if forward.size >= SMALLEST_CAPPED or not is_capped
}


def _kernels_for(op: AttentionOp) -> Kernels:
    return next(
        each
        for (size, is_capped), each in KERNELS.items()
        if size >= op.head_size and is_capped == bool(op.cap)
    )


def _constants(op: AttentionOp) -> tuple[int, float, float]:
    return op.head_size, op.scale, op.cap / op.scale


def _grid(op: AttentionOp, q: CardArray, k: CardArray) -> tuple[int, int, int]:
    return q.columns // k.columns, k.columns // op.head_size, -(-q.rows // ROWS)


def bind_forward(
    op: AttentionOp, y: CardArray, logsumexp: CardArray, inputs: Sequence[CardArray | None]
) -> Launch:
    """Binds the forward kernel. The inputs are q, k, v, the three ranges and the sinks."""
    q, k = inputs[:2]
    assert q and k
    return _kernels_for(op).forward.bind(_grid(op, q, k), y, logsumexp, *inputs, *_constants(op))


def bind_backward(op: AttentionOp, gradients: Sequence[CardArray], inputs: Sequence[CardArray]) -> Launch:
    """Binds both backward kernels.

    The inputs are dy, q, k, v, the base-2 log-sum-exp, delta with the same pitch, and the ranges.
    """
    dq, dk, dv = gradients
    kernels = _kernels_for(op)
    grid = _grid(op, dq, dk)
    return SideBySide(
        kernels.backward_keys.bind((*grid[1:], kernels.sharers), dk, dv, *inputs, *_constants(op)),
        kernels.backward_queries.bind(grid, dq, *inputs, *_constants(op)),
    )
