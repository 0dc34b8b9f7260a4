"""Causal attention in float32 tiles, with an online softmax, so that no T × T matrix exists.

A block owns 32 rows of one head and 64 of its columns, and walks over the tiles of 32 other rows that they
meet. Its 8 × 16 threads each hold 4 × 2 scores of a tile and 4 × 4 sums of the result, so a row of scores
lies in half a warp. Heads pass through shared memory 64 columns at a time, and may have any size.

The backward pass is two kernels of the same form, one owning queries and one keys, so it needs no atomics.
Every grid is (heads, row tiles, column tiles).
"""

import math
from collections.abc import Callable
from typing import Any

from numpy import float32, int32

from nbllm.backends.cuda.compiler import device, hardware, kernel
from nbllm.backends.cuda.gemm.tile import clear
from nbllm.backends.cuda.ops.activation import soft_cap
from nbllm.backends.cuda.reductions import INFINITY, LOWEST, ONE, ZERO, barrier, lanes_max, lanes_sum, larger
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.cuda.weights import F32, Quad, read_float_quad
from nbllm.backends.signatures import Bytes, Floats, In, Ints, Out

TILE_THREADS = 128
OWN_ROWS = 32
OTHER_ROWS = 32
COLUMNS = 64
#: The threads that share a row of scores.
LANES = 16

# The part that one thread holds of a tile's scores and of the result.
HELD_ROWS = 4
HELD_SCORES = 2
HELD_SUMS = 4
SCORES = HELD_ROWS, HELD_SCORES
SUMS = HELD_ROWS, HELD_SUMS

# Where the block's own rows, the other rows and their weights begin in shared memory.
OWN = 0
OTHER = OWN_ROWS
WEIGHTS = OWN_ROWS + OTHER_ROWS
#: The padding spreads rows over the banks.
SHARED = WEIGHTS + OWN_ROWS, COLUMNS + 4

#: A matrix, a tile's first row in it, and a head.
Rows = tuple[Bytes, int, int]
#: Each query's start of its sample, and the start and the stop of the prefix that it shares.
Ranges = tuple[Ints, Ints, Ints]


@device
def _own_row(thread: int, i: int) -> int:
    return thread // 16 * 4 + i


@device
def _other_row(thread: int, j: int) -> int:
    return thread % 16 + 16 * j


@device
def _sum_column(thread: int, j: int) -> int:
    return thread % 16 * 4 + j


@device
def _read_head(rows: Rows, size: int, row: int, column: int) -> Quad:
    """Reads a quad of a head, with zeros past the matrix's end and the head's."""
    source, first, head = rows
    return read_float_quad(source, F32, first + row, head * size + column, len(source), (head + 1) * size)


@device
def _load(shared: Out, top: int, rows: Rows, size: int, column: int, thread: int) -> None:
    y = _own_row(thread, 0)
    x = _sum_column(thread, 0)
    for i in range(4):
        hardware.store_quad(shared, top + y + i, x, _read_head(rows, size, y + i, column + x))


@device
def _dots(scores: Out, shared: Out, own: Rows, other: Rows, size: int, thread: int) -> None:
    """scores = own · otherᵀ."""
    clear(scores)
    for column in range(0, size, COLUMNS):
        barrier()
        _load(shared, OWN, own, size, column, thread)
        _load(shared, OTHER, other, size, column, thread)
        barrier()
        for d in range(0, min(COLUMNS, size - column), 4):
            for j in range(2):
                b = hardware.load_quad(shared, OTHER + _other_row(thread, j), d)
                for i in range(4):
                    a = hardware.load_quad(shared, OWN + _own_row(thread, i), d)
                    scores[i, j] = scores[i, j] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@device
def _mix(sums: Out, shared: Out, weights: In, other: Rows, size: int, column: int, thread: int) -> None:
    """sums += weights · the columns of `other` from `column` on."""
    y = _own_row(thread, 0)
    x = _sum_column(thread, 0)
    barrier()
    for i in range(4):
        for j in range(2):
            shared[WEIGHTS + y + i, _other_row(thread, j)] = weights[i, j]
    _load(shared, OTHER, other, size, column, thread)
    barrier()
    if column + x < size:
        for row in range(0, OTHER_ROWS, 4):
            at = OTHER + row
            a = hardware.load_quad(shared, at, x)
            b = hardware.load_quad(shared, at + 1, x)
            c = hardware.load_quad(shared, at + 2, x)
            d = hardware.load_quad(shared, at + 3, x)
            for i in range(4):
                w = hardware.load_quad(shared, WEIGHTS + y + i, row)
                for j in range(4):
                    sums[i, j] = sums[i, j] + w[0] * a[j] + w[1] * b[j] + w[2] * c[j] + w[3] * d[j]


@device
def _distance(query: int, key: int, ranges: Ranges, past: int) -> int:
    """The distance in tokens from a key to a query, which is negative if the query does not see the key."""
    starts, prefix_starts, prefix_stops = ranges
    if query >= len(starts):
        return -1
    if starts[query] <= key:
        return past + query - key
    if prefix_starts[query] <= key < prefix_stops[query]:
        return past + query - int(starts[query]) + int(prefix_stops[query]) - key
    return -1


@device
def _unseen_keys(ranges: Ranges, first: int, rows: int) -> tuple[int, int]:
    """The keys that lie between the prefixes of `rows` queries and the sample of the first."""
    starts, prefix_starts, prefix_stops = ranges
    start = int(prefix_starts[first])
    stop = int(starts[first])
    for query in range(first, min(first + rows, len(starts))):
        if prefix_starts[query] >= stop:
            break
        start = max(start, int(prefix_stops[query]))
    return start, stop


@device
def _skip(key: int, unseen: tuple[int, int]) -> int:
    return unseen[1] if unseen[0] <= key < unseen[1] else key


@device
def _place() -> tuple[int, int, int]:
    """The thread, and the block's head and first column."""
    return int(cuda.threadIdx.x) & 127, int(cuda.blockIdx.x), cuda.blockIdx.z * COLUMNS


@device
def _first_query(rows: int) -> int:
    """The block's first query. The last queries have the most keys, so their blocks go first."""
    return (cuda.gridDim.y - 1 - cuda.blockIdx.y) * rows  # type: ignore[no-any-return]


@device
def _softmax_backward(
    scores: Out,
    dscores: Out,
    at: tuple[int, int],
    stats: tuple[In, In, Ranges, Any],
    head: int,
    query: int,
    key: int,
    scale: float,
    flattening: Any,
) -> None:
    """Turns a score into its probability, and the gradient of that into the gradient of the score.

    `flattening` is 1 / cap² for a score that has been capped, and otherwise zero.
    """
    logsumexp, delta, ranges, alibi_slope = stats
    distance = _distance(query, key, ranges, 0)
    if distance >= 0:
        bias = alibi_slope * float32(int32(-distance))
        score = scores[at] * scale
        slope = scale - scale * score * score * flattening
        scores[at] = math.exp(score + bias - logsumexp[head, query])
        dscores[at] = scores[at] * (dscores[at] - delta[head, query]) * slope
    else:
        scores[at] = dscores[at] = ZERO


def _tile_kernel(function: Callable[..., None]) -> kernel:
    return kernel(function, TILE_THREADS, blocks=3)


@device
def _write(target: Out, sums: In, first: int, head: int, size: int) -> None:
    thread, _, left = _place()
    for i in range(HELD_ROWS):
        for j in range(HELD_SUMS):
            row = first + _own_row(thread, i)
            column = left + _sum_column(thread, j)
            if row < len(target) and column < size:
                target[row, head * size + column] = sums[i, j]


@device
def _apply_cap(scores: Out, limit: float) -> None:
    """Caps the scores in a loop of its own, as the compiler would not unroll a longer one."""
    if limit > ZERO:
        for i in range(HELD_ROWS):
            for j in range(HELD_SCORES):
                scores[i, j] = soft_cap(scores[i, j], limit)


@_tile_kernel
def attention(
    y: Out,
    logsumexp: Out,
    cached: Ints,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    starts: Ints,
    prefix_starts: Ints,
    prefix_stops: Ints,
    slopes: Floats,
    sinks: Floats,
    group: int,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """Shapes: y, q (T, H·D); k, v (T, KV·D), after any cached[0] rows; logsumexp (H, T)."""
    shared = cuda.shared.array(SHARED, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array(SCORES, float32)
    sums = cuda.local.array(SUMS, float32)
    peaks = cuda.local.array(HELD_ROWS, float32)
    totals = cuda.local.array(HELD_ROWS, float32)
    thread, head, column = _place()
    first = _first_query(OWN_ROWS)
    # These are for scores that are not scaled yet.
    slope = slopes[head] / scale if len(slopes) else ZERO
    limit = cap / scale
    past = int(cached[0]) if len(cached) else 0
    k = k[: past + len(starts)]
    v = v[: past + len(starts)]  # later rows may hold anything
    clear(sums)
    for i in range(HELD_ROWS):
        peaks[i] = sinks[head] / scale if len(sinks) else LOWEST
        totals[i] = ONE if len(sinks) and thread % LANES == 0 else ZERO
    ranges = starts, prefix_starts, prefix_stops
    unseen = _unseen_keys(ranges, first, OWN_ROWS)
    first_key = _skip(int(prefix_starts[first]), unseen)
    while first_key < past + min(first + OWN_ROWS, len(starts)):
        _dots(scores, shared, (q, first, head), (k, first_key, head // group), size, thread)
        _apply_cap(scores, limit)
        for i in range(HELD_ROWS):
            query = first + _own_row(thread, i)
            peak = peaks[i]
            for j in range(HELD_SCORES):
                distance = _distance(query, first_key + _other_row(thread, j), ranges, past)
                scores[i, j] -= slope * float32(int32(distance))
                if distance < 0:
                    scores[i, j] = -INFINITY
                peak = larger(scores[i, j], peak)
            peak = lanes_max(peak, LANES)
            correction = math.exp((peaks[i] - peak) * scale)
            peaks[i] = peak
            totals[i] *= correction
            for j in range(HELD_SCORES):
                scores[i, j] = math.exp((scores[i, j] - peak) * scale)
                totals[i] += scores[i, j]
            for j in range(HELD_SUMS):
                sums[i, j] *= correction
        _mix(sums, shared, scores, (v, first_key, head // group), size, column, thread)
        first_key = _skip(first_key + OTHER_ROWS, unseen)
    for i in range(HELD_ROWS):
        query = first + _own_row(thread, i)
        total = lanes_sum(totals[i], LANES)
        if query < len(starts):
            for j in range(HELD_SUMS):
                sums[i, j] /= total
            if thread % LANES == 0 and column == 0:
                logsumexp[head, query] = peaks[i] * scale + math.log(total)
    _write(y, sums, first, head, size)


@_tile_kernel
def attention_backward_queries(
    dq: Out,
    dy: Bytes,
    q: Bytes,
    k: Bytes,
    v: Bytes,
    logsumexp: In,
    delta: In,
    starts: Ints,
    prefix_starts: Ints,
    prefix_stops: Ints,
    slopes: Floats,
    group: int,
    size: int,
    scale: float,
    cap: float,
) -> None:
    shared = cuda.shared.array(SHARED, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array(SCORES, float32)
    dscores = cuda.local.array(SCORES, float32)
    sums = cuda.local.array(SUMS, float32)
    thread, head, column = _place()
    first = _first_query(OWN_ROWS)
    ranges = starts, prefix_starts, prefix_stops
    kv_head = head // group
    stats = (logsumexp, delta, ranges, slopes[head] if len(slopes) else ZERO)
    limit = cap / scale
    flattening = ONE / (cap * cap) if cap > ZERO else ZERO
    clear(sums)
    unseen = _unseen_keys(ranges, first, OWN_ROWS)
    first_key = _skip(int(prefix_starts[first]), unseen)
    while first_key < min(first + OWN_ROWS, len(starts)):
        _dots(scores, shared, (q, first, head), (k, first_key, kv_head), size, thread)
        _apply_cap(scores, limit)
        _dots(dscores, shared, (dy, first, head), (v, first_key, kv_head), size, thread)
        for i in range(HELD_ROWS):
            for j in range(HELD_SCORES):
                query = first + _own_row(thread, i)
                key = first_key + _other_row(thread, j)
                _softmax_backward(scores, dscores, (i, j), stats, head, query, key, scale, flattening)
        _mix(sums, shared, dscores, (k, first_key, kv_head), size, column, thread)
        first_key = _skip(first_key + OTHER_ROWS, unseen)
    _write(dq, sums, first, head, size)


@_tile_kernel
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
    prefix_starts: Ints,
    prefix_stops: Ints,
    slopes: Floats,
    group: int,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """dk, dv (group·T, KV·D) stack each query head's share. The scores have a row for each key."""
    shared = cuda.shared.array(SHARED, float32, alignment=QUAD_ALIGNED)
    scores = cuda.local.array(SCORES, float32)
    dscores = cuda.local.array(SCORES, float32)
    dk_sums = cuda.local.array(SUMS, float32)
    dv_sums = cuda.local.array(SUMS, float32)
    thread, head, column = _place()
    first = cuda.blockIdx.y * OWN_ROWS
    ranges = starts, prefix_starts, prefix_stops
    kv_head = head // group
    stats = (logsumexp, delta, ranges, slopes[head] if len(slopes) else ZERO)
    limit = cap / scale
    flattening = ONE / (cap * cap) if cap > ZERO else ZERO
    clear(dk_sums)
    clear(dv_sums)
    for first_query in range(first, len(starts), OTHER_ROWS):
        if prefix_starts[first_query] >= first + OWN_ROWS:
            break
        if _skip(first, _unseen_keys(ranges, first_query, OTHER_ROWS)) >= first + OWN_ROWS:
            continue
        _dots(scores, shared, (k, first, kv_head), (q, first_query, head), size, thread)
        _apply_cap(scores, limit)
        _dots(dscores, shared, (v, first, kv_head), (dy, first_query, head), size, thread)
        for i in range(HELD_ROWS):
            for j in range(HELD_SCORES):
                query = first_query + _other_row(thread, j)
                key = first + _own_row(thread, i)
                _softmax_backward(scores, dscores, (i, j), stats, head, query, key, scale, flattening)
        _mix(dv_sums, shared, scores, (dy, first_query, head), size, column, thread)
        _mix(dk_sums, shared, dscores, (q, first_query, head), size, column, thread)
    top = head % group * len(starts)
    _write(dk[top : top + len(starts)], dk_sums, first, kv_head, size)
    _write(dv[top : top + len(starts)], dv_sums, first, kv_head, size)
