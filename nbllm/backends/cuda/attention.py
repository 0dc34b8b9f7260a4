"""Causal attention in tiles, with an online softmax, so that no T × T matrix exists.

A block owns 32 rows of one head and 64 of its columns, and walks over the tiles of other rows that they
meet. Its 8 × 16 threads each hold 4 × 2 scores of a tile and 4 × 4 sums of the result, so a row of scores
lies in half a warp. Heads pass through shared memory 64 columns at a time, and may have any size.

The backward pass is two kernels of the same form, one owning queries and one keys, so it needs no atomics.
"""

import math
from typing import Any

from numpy import float32, int32

from nbllm.backends.cuda.compiler import device, hardware, implements, kernel
from nbllm.backends.cuda.matmul import bind_sum
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, WARP, WARPS, ZERO, lanes_max, lanes_sum, larger
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.cuda.weights import F32, read_float_quad
from nbllm.backends.signatures import Bytes, Floats, In, Ints, Out
from nbllm.dtypes import Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch, in_turn

ROWS, COLUMNS, TILE_THREADS = 32, 64, 128
# The block's own rows, the other rows, and their weights. The padding spreads rows over the banks.
OWN, OTHER, WEIGHTS = 0, ROWS, 2 * ROWS
SHARED_SHAPE = (3 * ROWS, COLUMNS + 4)
LOWEST = float32(-1e38)  # finite, so that a tile that is wholly masked gives no ∞ − ∞


def tile_kernel(function: Any) -> kernel:
    return kernel(function, TILE_THREADS, blocks=3)


@device
def _place() -> tuple[int, int]:
    """This thread has rows y … y + 3. In them it has the scores x and x + 16, and the columns 4x … 4x + 3."""
    return cuda.threadIdx.x // 16 * 4, cuda.threadIdx.x % 16


@device
def _clear(values: Out) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            values[i, j] = ZERO


@device
def _load(shared: Out, top: int, source: Bytes, first: int, head: int, size: int, column: int) -> None:
    y, x = _place()
    for i in range(4):
        quad = read_float_quad(
            source, F32, first + y + i, head * size + column + 4 * x, len(source), (head + 1) * size
        )
        hardware.store_quad(shared, top + y + i, 4 * x, quad)


@device
def _dots(
    dots: Out, shared: Out, own: tuple[Bytes, int, int], other: tuple[Bytes, int, int], size: int
) -> None:
    """dots = own · otherᵀ, where each is a matrix, its first row and its head."""
    y, x = _place()
    _clear(dots)
    for column in range(0, size, COLUMNS):
        cuda.syncthreads()
        _load(shared, OWN, own[0], own[1], own[2], size, column)
        _load(shared, OTHER, other[0], other[1], other[2], size, column)
        cuda.syncthreads()
        for d in range(0, min(COLUMNS, size - column), 4):
            for j in range(2):
                b = hardware.load_quad(shared, OTHER + x + 16 * j, d)
                for i in range(4):
                    a = hardware.load_quad(shared, OWN + y + i, d)
                    dots[i, j] = dots[i, j] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@device
def _mix(sums: Out, shared: Out, weights: In, other: tuple[Bytes, int, int], size: int) -> None:
    """sums += weights · the block's columns of `other`."""
    y, x = _place()
    column = cuda.blockIdx.z * COLUMNS
    cuda.syncthreads()
    for i in range(4):
        for j in range(2):
            shared[WEIGHTS + y + i, x + 16 * j] = weights[i, j]
    _load(shared, OTHER, other[0], other[1], other[2], size, column)
    cuda.syncthreads()
    if column + 4 * x < size:
        for row in range(0, ROWS, 4):
            a, b = (
                hardware.load_quad(shared, OTHER + row, 4 * x),
                hardware.load_quad(shared, OTHER + row + 1, 4 * x),
            )
            c, d = (
                hardware.load_quad(shared, OTHER + row + 2, 4 * x),
                hardware.load_quad(shared, OTHER + row + 3, 4 * x),
            )
            for i in range(4):
                w = hardware.load_quad(shared, WEIGHTS + y + i, row)
                for j in range(4):
                    sums[i, j] = sums[i, j] + w[0] * a[j] + w[1] * b[j] + w[2] * c[j] + w[3] * d[j]


@device
def _write(target: Out, sums: In, first: int, head: int, size: int) -> None:
    y, x = _place()
    column = cuda.blockIdx.z * COLUMNS + 4 * x
    for i in range(4):
        for j in range(4):
            if first + y + i < len(target) and column + j < size:
                target[first + y + i, head * size + column + j] = sums[i, j]


@device
def _sees(query: int, key: int, starts: Ints, past: int) -> bool:
    return key <= past + query and query < len(starts) and starts[query] <= key


@device
def _first_query() -> int:
    """The last queries have the most keys, so their blocks go first."""
    return (cuda.gridDim.y - 1 - cuda.blockIdx.y) * ROWS  # type: ignore[no-any-return]


@tile_kernel
def attention(
    y: Out,
    logsumexp: Out,
    cached: Ints,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    starts: Ints,
    slopes: Floats,
    group: int,
    size: int,
    scale: float,
) -> None:
    """y, q (T, H·D); k, v (T, KV·D), after any cached[0] rows; logsumexp (H, T).

    The grid is (heads, row tiles, column tiles).
    """
    shared = cuda.shared.array(SHARED_SHAPE, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array((4, 2), float32)
    sums = cuda.local.array((4, 4), float32)
    peaks = cuda.local.array(4, float32)
    totals = cuda.local.array(4, float32)
    head, first, (row, x) = int(cuda.blockIdx.x), _first_query(), _place()
    slope = slopes[head] / scale if len(slopes) else ZERO  # for a score that is not scaled yet
    past = int(cached[0]) if len(cached) else 0
    k, v = k[: past + len(starts)], v[: past + len(starts)]  # later rows may hold anything
    _clear(sums)
    for i in range(4):
        peaks[i], totals[i] = LOWEST, ZERO
    for key in range(int(starts[first]), past + min(first + ROWS, len(starts)), ROWS):
        _dots(scores, shared, (q, first, head), (k, key, head // group), size)
        for i in range(4):
            for j in range(2):
                scores[i, j] -= slope * float32(int32(past + first + row + i - key - x - 16 * j))
                if not _sees(first + row + i, key + x + 16 * j, starts, past):
                    scores[i, j] = -INFINITY
            peak = larger(lanes_max(larger(scores[i, 0], scores[i, 1]), 16), peaks[i])
            correction, peaks[i] = math.exp((peaks[i] - peak) * scale), peak
            for j in range(2):
                scores[i, j] = math.exp((scores[i, j] - peak) * scale)
            totals[i] = totals[i] * correction + scores[i, 0] + scores[i, 1]
            for j in range(4):
                sums[i, j] *= correction
        _mix(sums, shared, scores, (v, key, head // group), size)
    for i in range(4):
        total = lanes_sum(totals[i], 16)
        if first + row + i < len(starts):
            for j in range(4):
                sums[i, j] /= total
            if x == 0 and cuda.blockIdx.z == 0:
                logsumexp[head, first + row + i] = peaks[i] * scale + math.log(total)
    _write(y, sums, first, head, size)


@kernel
def attention_delta(delta: Out, dy: In, y: In, size: int) -> None:
    """delta (H, T) = dy · y within each head, which the softmax's gradient subtracts. A warp takes each."""
    heads, tokens = delta.shape
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    for t in range(cuda.blockIdx.x, tokens, cuda.gridDim.x):
        for head in range(warp, heads, WARPS):
            products = ZERO
            for j in range(head * size + lane, (head + 1) * size, WARP):
                products += dy[t, j] * y[t, j]
            products = lanes_sum(products, WARP)
            if lane == 0:
                delta[head, t] = products


@device
def _softmax_backward(
    scores: Out,
    dscores: Out,
    at: tuple[int, int],
    stats: tuple[In, In, Ints, Floats],
    head: int,
    query: int,
    key: int,
    scale: float,
) -> None:
    """Turns a score into its probability, and the gradient of that into the gradient of the score."""
    logsumexp, delta, starts, slopes = stats
    if _sees(query, key, starts, 0):
        bias = slopes[head] * float32(int32(key - query)) if len(slopes) else ZERO
        scores[at] = math.exp(scores[at] * scale + bias - logsumexp[head, query])
        dscores[at] = scores[at] * (dscores[at] - delta[head, query]) * scale
    else:
        scores[at] = dscores[at] = ZERO


@tile_kernel
def attention_backward_queries(
    dq: Out,
    dy: Bytes,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    logsumexp: In,
    delta: In,
    starts: Ints,
    slopes: Floats,
    group: int,
    size: int,
    scale: float,
) -> None:
    shared = cuda.shared.array(SHARED_SHAPE, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array((4, 2), float32)
    dscores = cuda.local.array((4, 2), float32)
    sums = cuda.local.array((4, 4), float32)
    head, first, (row, x), stats = (
        int(cuda.blockIdx.x),
        _first_query(),
        _place(),
        (logsumexp, delta, starts, slopes),
    )
    _clear(sums)
    for key in range(int(starts[first]), min(first + ROWS, len(starts)), ROWS):
        _dots(scores, shared, (q, first, head), (k, key, head // group), size)
        _dots(dscores, shared, (dy, first, head), (v, key, head // group), size)
        for i in range(4):
            for j in range(2):
                _softmax_backward(
                    scores, dscores, (i, j), stats, head, first + row + i, key + x + 16 * j, scale
                )
        _mix(sums, shared, dscores, (k, key, head // group), size)
    _write(dq, sums, first, head, size)


@tile_kernel
def attention_backward_keys(
    dk: Out,
    dv: Out,
    dy: Bytes,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    logsumexp: In,
    delta: In,
    starts: Ints,
    slopes: Floats,
    group: int,
    size: int,
    scale: float,
) -> None:
    """dk, dv (group·T, KV·D) stack each query head's share. The scores have a row for each key."""
    shared = cuda.shared.array(SHARED_SHAPE, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array((4, 2), float32)
    dscores = cuda.local.array((4, 2), float32)
    dk_sums = cuda.local.array((4, 4), float32)
    dv_sums = cuda.local.array((4, 4), float32)
    head, first, (row, x) = int(cuda.blockIdx.x), cuda.blockIdx.y * ROWS, _place()
    kv_head, stats = head // group, (logsumexp, delta, starts, slopes)
    _clear(dk_sums)
    _clear(dv_sums)
    for query in range(first, len(starts), ROWS):
        if starts[query] >= first + ROWS:
            break
        _dots(scores, shared, (k, first, kv_head), (q, query, head), size)
        _dots(dscores, shared, (v, first, kv_head), (dy, query, head), size)
        for i in range(4):
            for j in range(2):
                _softmax_backward(
                    scores, dscores, (i, j), stats, head, query + x + 16 * j, first + row + i, scale
                )
        _mix(dv_sums, shared, scores, (dy, query, head), size)
        _mix(dk_sums, shared, dscores, (q, query, head), size)
    top = head % group * len(starts)
    _write(dk[top : top + len(starts)], dk_sums, first, kv_head, size)
    _write(dv[top : top + len(starts)], dv_sums, first, kv_head, size)


def _grid(owned: CardArray, size: int) -> tuple[int, ...]:
    return owned.shape[1] // size, -(-owned.rows // ROWS), -(-size // COLUMNS)


@implements(ops.Attention)
@implements(ops.CachedAttention)
def _attention(node: Node[ops.Attention], y: CardArray, logsumexp: CardArray, *inputs: CardArray) -> Launch:
    past, q, k, v, starts, *slopes = (
        inputs if isinstance(node.op, ops.CachedAttention) else (y.nothing(), *inputs)
    )
    size, matrices = node.op.head_size, [each.as_bytes() for each in (q, k, v)]
    constants = *(slopes or [y.nothing(float32)]), q.shape[1] // k.shape[1], size, node.op.scale
    return attention.bind(_grid(y, size), y, logsumexp, past, *matrices, starts, *constants)


def _backward_scratch(node: Node, _: int) -> list[Shape]:
    (tokens, width), kv_width = node.outputs[0].shape, node.outputs[1].shape[1]
    return [node.inputs[2].shape, *[(width // kv_width * tokens, kv_width)] * 2]


@implements(ops.AttentionBackward, _backward_scratch)
def _attention_backward(node: Node[ops.AttentionBackward], *arrays: CardArray) -> Launch:
    dq, dk, dv, dy, y, logsumexp, q, k, v, starts, *slopes, delta, dk_parts, dv_parts = arrays
    size, matrices = node.op.head_size, [each.as_bytes() for each in (dy, q, k, v)]
    constants = *(slopes or [y.nothing(float32)]), q.shape[1] // k.shape[1], size, node.op.scale
    common = (*matrices, logsumexp, delta, starts, *constants)
    return in_turn(
        [
            attention_delta.bind_rows(y.rows, delta, dy, y, size),
            attention_backward_queries.bind(_grid(dq, size), dq, *common),
            attention_backward_keys.bind(_grid(dq, size), dk_parts, dv_parts, *common),
            bind_sum(dk, dk_parts),
            bind_sum(dv, dv_parts),
        ]
    )
