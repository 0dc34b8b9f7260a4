"""The attention ops, in float32 or on tensor cores."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy import float32

from nbllm.backends.cuda.access import (
    ANY,
    CHUNKED,
    are_chunked,
    bind_copy,
    bind_runs,
    for_each_access,
    load_value,
    own_run,
    store_value,
)
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32
from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray, Workspace, takes_workspace
from nbllm.backends.cuda.gemm.decoding import as_bf16
from nbllm.backends.cuda.gemm.matmul import bind_sum
from nbllm.backends.cuda.ops import attention_kernels as exact
from nbllm.backends.cuda.ops import flash
from nbllm.backends.cuda.ops.attention_kernels import COLUMNS, OWN_ROWS
from nbllm.backends.cuda.reductions import LOG2_E, WARPS, ZERO, block_sum, team_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, OutFloats
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


def _make_delta(access: Any) -> Callable[..., None]:
    width = access.WIDTH

    def attention_delta(
        delta: OutMatrix,
        logs: OutMatrix,
        dy: Matrix,
        y: Matrix,
        logsumexp: Matrix,
        size: Int32,
        log_team: Int32,
    ) -> None:
        """delta (H, T) = dy · y within each head, which the softmax's gradient subtracts.

        Any `logs` get the log-sum-exp in base 2.
        """
        slots = cuda.shared.array(WARPS, float32)
        t, head, start, first, end = own_run(y, size, width, log_team)
        products = ZERO
        j = first
        while j < end:
            upstream = access.load(dy, t, j)
            results = access.load(y, t, j)
            for i in range(width):
                products += upstream[i] * results[i]
            j = int32(j + (width << log_team))
        products = team_sum(products, log_team, slots)
        if first == start and end:
            store_value(delta, head, t, products)
            if logs.rows:
                store_value(logs, head, t, load_value(logsumexp, head, t) * LOG2_E)

    return attention_delta


_DELTA = for_each_access(_make_delta)


@kernel
def sinks_backward(dsinks: OutFloats, delta: In, logsumexp: In, sinks: Floats) -> None:
    """Computes the gradient of the sinks, with a block for each head."""
    slots = cuda.shared.array(WARPS, float32)
    head = cuda.blockIdx.x
    part = ZERO
    for t in range(cuda.threadIdx.x, delta.shape[1], THREADS):
        part -= math.exp(sinks[head] - logsumexp[head, t]) * delta[head, t]
    total = block_sum(part, slots)
    if cuda.threadIdx.x == 0:
        dsinks[head] = total


def _delta(
    work: Workspace, dy: CardArray, y: CardArray, logsumexp: CardArray, logs: CardArray | None = None
) -> CardArray:
    delta = work.take(logsumexp.rows, y.rows)
    size = y.columns // logsumexp.rows
    access = CHUNKED if size % CHUNKED.WIDTH == 0 and are_chunked(dy, y) else ANY
    work.add(bind_runs(_DELTA[access], access.WIDTH, y, size, delta, logs, dy, y, logsumexp, size))
    return delta


def _suits_tensor_cores(node: Node[ops.AttentionOp]) -> bool:
    """Says whether the bf16 kernels can run the node.

    Heads must be whole chunks, and the kernels have no ALiBi, which only old models use.
    """
    op = node.op
    has_slopes = node.inputs[-1].dtype is DType.F32 and not op.has_sinks
    return op.head_size % CHUNKED.WIDTH == 0 and op.head_size <= flash.LARGEST_HEAD and not has_slopes


def _if_suited(*positions: int) -> Callable[[Node[ops.AttentionOp]], Sequence[int]]:
    return lambda node: positions if _suits_tensor_cores(node) else ()


@contextmanager
def _in_bf16(work: Workspace, *results: CardArray) -> Iterator[list[CardArray]]:
    """Gives matrices that the bf16 kernels can write, and afterwards copies any that are stand-ins."""
    written = [
        each if are_chunked(each) else work.take(each.rows, each.columns, DType.BF16) for each in results
    ]
    yield written
    work.add(*(bind_copy(*pair) for pair in zip(results, written, strict=True) if pair[0] is not pair[1]))


def _exact_grid(op: ops.AttentionOp, q: CardArray) -> tuple[int, ...]:
    return q.columns // op.head_size, -(-q.rows // OWN_ROWS), -(-op.head_size // COLUMNS)


def _bind_exact(
    op: ops.AttentionOp, y: CardArray, logsumexp: CardArray, past: CardArray, *inputs: CardArray
) -> Launch:
    q, k, v = inputs[:3]
    by_head = op.slopes_and_sinks(inputs[6:], y.nothing(float32))
    matrices = [each.as_bytes() for each in (q, k, v)]
    constants = q.columns // k.columns, op.head_size, op.scale, op.cap
    return exact.attention.bind(
        _exact_grid(op, q), y, logsumexp, past, *matrices, *inputs[3:6], *by_head, *constants
    )


@implements(ops.CachedAttention)
def _cached_attention(node: Node[ops.Attention], *arrays: CardArray) -> Launch:
    """Binds attention over the KV cache, in float32 like the cache itself. Every prefix is empty."""
    y, logsumexp, past, q, k, v, starts, *by_head = arrays
    return _bind_exact(node.op, y, logsumexp, past, q, k, v, starts, starts, starts, *by_head)


@implements(ops.Attention, takes_workspace, narrow=_if_suited(0, 2, 3, 4))
def _attention(
    node: Node[ops.Attention], y: CardArray, logsumexp: CardArray, *inputs: CardArray, work: Workspace
) -> Launch:
    if work.products != "bf16" or not _suits_tensor_cores(node):
        return _bind_exact(node.op, y, logsumexp, y.nothing(), *inputs)
    matrices = [as_bf16(work, each) for each in inputs[:3]]
    sinks = inputs[6] if node.op.has_sinks else None
    with _in_bf16(work, y) as (written,):
        work.add(flash.bind_forward(node.op, written, logsumexp, [*matrices, *inputs[3:6], sinks]))
    return work.launches


@implements(ops.AttentionBackward, takes_workspace, narrow=_if_suited(0, 1, 2, 3, 4, 6, 7, 8))
def _attention_backward(node: Node[ops.AttentionBackward], *arrays: CardArray, work: Workspace) -> Launch:
    dq, dk, dv, dy, y, logsumexp, q, k, v, *masking = arrays
    op = node.op
    ranges = masking[:3]
    if work.products == "bf16" and _suits_tensor_cores(node):
        in_bf16 = [as_bf16(work, each) for each in (dy, q, k, v)]
        logs = work.take(logsumexp.rows, y.rows)
        delta = _delta(work, in_bf16[0], y, logsumexp, logs)
        with _in_bf16(work, dq, dk, dv) as written:
            work.add(flash.bind_backward(op, written, [*in_bf16, logs, delta, *ranges]))
        return work.launches
    group = q.columns // k.columns
    delta = _delta(work, dy, y, logsumexp)
    slopes, _ = op.slopes_and_sinks(masking[3:], y.nothing(float32))
    matrices = [each.as_bytes() for each in (dy, q, k, v)]
    common = *matrices, logsumexp, delta, *ranges, slopes, group, op.head_size, op.scale, op.cap
    dk_parts = work.take(group * k.rows, k.columns)
    dv_parts = work.take(group * k.rows, k.columns)
    return work.add(
        exact.attention_backward_queries.bind(_exact_grid(op, q), dq, *common),
        exact.attention_backward_keys.bind(_exact_grid(op, q), dk_parts, dv_parts, *common),
        bind_sum(dk, dk_parts),
        bind_sum(dv, dv_parts),
    )


@implements(ops.SinksBackward, takes_workspace, narrow=lambda _: (1, 2))
def _sinks_backward(node: Node, *arrays: CardArray, work: Workspace) -> Launch:
    dsinks, dy, y, logsumexp, sinks = arrays
    delta = _delta(work, dy, y, logsumexp)
    return work.add(sinks_backward.bind((logsumexp.rows,), dsinks, delta, logsumexp, sinks))
