"""Causal attention in tiles, with an online softmax, so that no T × T matrix exists.

A block owns some rows of one head and 64 of its columns, and walks over the tiles of 32 other rows that they
meet. Heads pass through shared memory 64 columns at a time, and may have any size. The backward pass is two
kernels of the same form, one owning queries and one keys, so it needs no atomics. Every grid is
(heads, row tiles, column tiles).

A `tile` is a module with the two products. It says which scores and sums a thread holds.
"""

import math
from collections.abc import Callable
from typing import Any

from numpy import float32, int32

from nbllm.backends.cuda.activation import soft_cap
from nbllm.backends.cuda.attention_tile import COLUMNS, OTHER_ROWS
from nbllm.backends.cuda.compiler import device
from nbllm.backends.cuda.reductions import INFINITY, ONE, ZERO, lanes_max, lanes_sum, larger
from nbllm.backends.cuda.tile import clear
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.signatures import Bytes, Floats, In, Ints, Out

LOWEST = float32(-1e38)  # finite, so that a tile that is wholly masked gives no ∞ − ∞
#: For each query: the start of its sample, and the start and the stop of the prefix that it shares.
Ranges = tuple[Ints, Ints, Ints]


@device
def _distance(query: int, key: int, ranges: Ranges, past: int) -> int:
    """In tokens. It is negative if the query does not see the key."""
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
    """The keys that lie between the prefixes of so many queries and the sample of the first."""
    starts, prefix_starts, prefix_stops = ranges
    start, stop = int(prefix_starts[first]), int(starts[first])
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
    """The last queries have the most keys, so their blocks go first."""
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


def make_kernels(tile: Any) -> tuple[Callable[..., None], ...]:
    """The forward kernel, and those for the gradients of the queries and of the keys and values."""
    (shared_shape, element), rows, lanes = tile.SHARED, tile.OWN_ROWS, tile.LANES
    scores_shape, sums_shape = tile.SCORES, tile.SUMS
    (held_rows, held_scores), held_sums = scores_shape, sums_shape[1]

    @device
    def write(target: Out, sums: In, first: int, head: int, size: int) -> None:
        thread, _, left = _place()
        for i in range(held_rows):
            for j in range(held_sums):
                row, column = first + tile.own_row(thread, i), left + tile.sum_column(thread, j)
                if row < len(target) and column < size:
                    target[row, head * size + column] = sums[i, j]

    @device
    def apply_cap(scores: Out, limit: float) -> None:
        """In a loop of its own, as the compiler would not unroll a longer one."""
        if limit > ZERO:
            for i in range(held_rows):
                for j in range(held_scores):
                    scores[i, j] = soft_cap(scores[i, j], limit)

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
        """y, q (T, H·D); k, v (T, KV·D), after any cached[0] rows; logsumexp (H, T)."""
        shared = cuda.shared.array(shared_shape, element, alignment=QUAD_ALIGNED)
        scores, sums = cuda.local.array(scores_shape, float32), cuda.local.array(sums_shape, float32)
        peaks, totals = cuda.local.array(held_rows, float32), cuda.local.array(held_rows, float32)
        (thread, head, column), first = _place(), _first_query(rows)
        # These are for scores that are not scaled yet.
        slope, limit = slopes[head] / scale if len(slopes) else ZERO, cap / scale
        past = int(cached[0]) if len(cached) else 0
        k, v = k[: past + len(starts)], v[: past + len(starts)]  # later rows may hold anything
        clear(sums)
        for i in range(held_rows):
            peaks[i] = sinks[head] / scale if len(sinks) else LOWEST
            totals[i] = ONE if len(sinks) and thread % lanes == 0 else ZERO
        ranges = starts, prefix_starts, prefix_stops
        unseen = _unseen_keys(ranges, first, rows)
        first_key = _skip(int(prefix_starts[first]), unseen)
        while first_key < past + min(first + rows, len(starts)):
            tile.dots(scores, shared, (q, first, head), (k, first_key, head // group), size, thread)
            apply_cap(scores, limit)
            for i in range(held_rows):
                query, peak = first + tile.own_row(thread, i), peaks[i]
                for j in range(held_scores):
                    distance = _distance(query, first_key + tile.other_row(thread, j), ranges, past)
                    scores[i, j] -= slope * float32(int32(distance))
                    if distance < 0:
                        scores[i, j] = -INFINITY
                    peak = larger(scores[i, j], peak)
                peak = lanes_max(peak, lanes)
                correction, peaks[i] = math.exp((peaks[i] - peak) * scale), peak
                totals[i] *= correction
                for j in range(held_scores):
                    scores[i, j] = math.exp((scores[i, j] - peak) * scale)
                    totals[i] += scores[i, j]
                for j in range(held_sums):
                    sums[i, j] *= correction
            tile.mix(sums, shared, scores, (v, first_key, head // group), size, column, thread)
            first_key = _skip(first_key + OTHER_ROWS, unseen)
        for i in range(held_rows):
            query, total = first + tile.own_row(thread, i), lanes_sum(totals[i], lanes)
            if query < len(starts):
                for j in range(held_sums):
                    sums[i, j] /= total
                if thread % lanes == 0 and column == 0:
                    logsumexp[head, query] = peaks[i] * scale + math.log(total)
        write(y, sums, first, head, size)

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
        shared = cuda.shared.array(shared_shape, element, alignment=QUAD_ALIGNED)
        scores, dscores = cuda.local.array(scores_shape, float32), cuda.local.array(scores_shape, float32)
        sums = cuda.local.array(sums_shape, float32)
        (thread, head, column), first = _place(), _first_query(rows)
        ranges = starts, prefix_starts, prefix_stops
        kv_head, stats = head // group, (logsumexp, delta, ranges, slopes[head] if len(slopes) else ZERO)
        limit, flattening = cap / scale, ONE / (cap * cap) if cap > ZERO else ZERO
        clear(sums)
        unseen = _unseen_keys(ranges, first, rows)
        first_key = _skip(int(prefix_starts[first]), unseen)
        while first_key < min(first + rows, len(starts)):
            tile.dots(scores, shared, (q, first, head), (k, first_key, kv_head), size, thread)
            apply_cap(scores, limit)
            tile.dots(dscores, shared, (dy, first, head), (v, first_key, kv_head), size, thread)
            for i in range(held_rows):
                for j in range(held_scores):
                    query, key = first + tile.own_row(thread, i), first_key + tile.other_row(thread, j)
                    _softmax_backward(scores, dscores, (i, j), stats, head, query, key, scale, flattening)
            tile.mix(sums, shared, dscores, (k, first_key, kv_head), size, column, thread)
            first_key = _skip(first_key + OTHER_ROWS, unseen)
        write(dq, sums, first, head, size)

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
        shared = cuda.shared.array(shared_shape, element, alignment=QUAD_ALIGNED)
        scores, dscores = cuda.local.array(scores_shape, float32), cuda.local.array(scores_shape, float32)
        dk_sums, dv_sums = cuda.local.array(sums_shape, float32), cuda.local.array(sums_shape, float32)
        (thread, head, column), first = _place(), cuda.blockIdx.y * rows
        ranges = starts, prefix_starts, prefix_stops
        kv_head, stats = head // group, (logsumexp, delta, ranges, slopes[head] if len(slopes) else ZERO)
        limit, flattening = cap / scale, ONE / (cap * cap) if cap > ZERO else ZERO
        clear(dk_sums)
        clear(dv_sums)
        for first_query in range(first, len(starts), OTHER_ROWS):
            if prefix_starts[first_query] >= first + rows:
                break
            if _skip(first, _unseen_keys(ranges, first_query, OTHER_ROWS)) >= first + rows:
                continue
            tile.dots(scores, shared, (k, first, kv_head), (q, first_query, head), size, thread)
            apply_cap(scores, limit)
            tile.dots(dscores, shared, (v, first, kv_head), (dy, first_query, head), size, thread)
            for i in range(held_rows):
                for j in range(held_scores):
                    query, key = first_query + tile.other_row(thread, j), first + tile.own_row(thread, i)
                    _softmax_backward(scores, dscores, (i, j), stats, head, query, key, scale, flattening)
            tile.mix(dv_sums, shared, scores, (dy, first_query, head), size, column, thread)
            tile.mix(dk_sums, shared, dscores, (q, first_query, head), size, column, thread)
        top = head % group * len(starts)
        write(dk[top : top + len(starts)], dk_sums, first, kv_head, size)
        write(dv[top : top + len(starts)], dv_sums, first, kv_head, size)

    return attention, attention_backward_queries, attention_backward_keys
