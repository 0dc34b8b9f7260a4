"""Causal attention in tiles, with an online softmax, so that no T × T matrix exists.

Scores are held transposed, a row per key and a lane per query. Then the softmax needs no sums across
lanes, and K and V are always the micro-kernel's left operand, which it reads in place with no packing.
"""

import math

import numpy as np

from nbllm.backends.cpu.compiler import implements, inline, subroutine
from nbllm.backends.cpu.gemm.tile import TILE_ROWS, copy_block, fill_block, multiply, transpose_block
from nbllm.backends.cpu.ops.activation import soft_cap
from nbllm.backends.cpu.partition import padded
from nbllm.backends.cpu.simd.vector import exp, lane_numbers, load, maximum, splat, store, sum_lanes, where
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Floats, In, Ints, Out, OutFloats, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

QUERIES = padded(32)
KEYS = 16 * TILE_ROWS
FEWEST_LOTS = 16
LOWEST = -1e38  # finite, so that a tile that is wholly masked gives no ∞ − ∞
NONE_BY_HEAD = np.zeros(0, np.float32)
NO_PAST = np.zeros(1, np.int32)

# The rows of a worker's (STATS, QUERIES) statistics.
STATS = 5
START, PREFIX_START, PREFIX_STOP, PEAK, TOTAL = range(STATS)
# The backward pass reuses two of them.
LOGSUMEXP = PEAK
DELTA = TOTAL  # dy · y


@subroutine
def _note_ranges(stats: Out, starts: Ints, prefix_starts: Ints, prefix_stops: Ints, first: int) -> None:
    """Records in `stats` the ranges of keys that each query sees, from the query `first` on."""
    for i in range(stats.shape[1]):
        stats[START, i] = starts[first + i]
        stats[PREFIX_START, i] = prefix_starts[first + i]
        stats[PREFIX_STOP, i] = prefix_stops[first + i]


@inline
def _key_spans(stats: In, end: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Finds the two runs of keys that hold all that some queries see. The keys between are other samples'."""
    start = int(stats[START, 0])
    prefix_start = int(stats[PREFIX_START, 0])
    prefix_stop = prefix_start
    for i in range(stats.shape[1]):
        if stats[PREFIX_START, i] < start:
            prefix_stop = max(prefix_stop, int(stats[PREFIX_STOP, i]))
    return (prefix_start, min(prefix_stop, start)), (start, end)


@subroutine
def _masked_scores(
    scores: Out, keys: In, q_t: In, stats: In, first_key: int, first_query: int, slope: float, cap: float
) -> None:
    """scores (keys, queries) = keys · q_t − slope · distance, and −∞ where a query may not see a key.

    These scores are not scaled yet, and the slope and the cap are in their units.
    """
    multiply(scores, keys, q_t, scores, False)
    if cap:
        for i in range(scores.shape[0]):
            for j in range(0, scores.shape[1], WIDTH):
                store(scores, i, j, soft_cap(load(scores, i, j), cap))
    if not slope and stats[START, -1] <= first_key and first_key + len(keys) <= first_query + 1:
        return
    for j in range(0, scores.shape[1], WIDTH):
        start = load(stats, START, j)
        query = lane_numbers() + float(first_query + j)
        prefix_start = load(stats, PREFIX_START, j)
        prefix_stop = load(stats, PREFIX_STOP, j)
        skipped = (start - prefix_stop) * slope
        for i in range(scores.shape[0]):
            key = splat(float(first_key + i))
            score = load(scores, i, j) + (key - query) * slope
            in_prefix = where(
                key < prefix_start, -math.inf, where(key < prefix_stop, score + skipped, -math.inf)
            )
            in_sample = where(query < key, -math.inf, score)
            store(scores, i, j, where(key < start, in_prefix, in_sample))


@inline
def _slope(slopes: Floats, head: int, scale: float) -> float:
    """A head's ALiBi slope, in the units of a score that is not scaled yet."""
    return slopes[head] / scale if len(slopes) else 0.0


@subroutine
def _online_softmax(scores: Out, y_t: Out, stats: Out, scale: float) -> None:
    """Turns scores into weights relative to the running peak, and rescales what was summed before."""
    for j in range(0, scores.shape[1], WIDTH):
        peak = load(stats, PEAK, j)
        for i in range(scores.shape[0]):
            peak = maximum(load(scores, i, j), peak)
        correction = exp((load(stats, PEAK, j) - peak) * scale)
        total = load(stats, TOTAL, j) * correction
        for i in range(scores.shape[0]):
            weight = exp((load(scores, i, j) - peak) * scale)
            store(scores, i, j, weight)
            total = total + weight
        store(stats, PEAK, j, peak)
        store(stats, TOTAL, j, total)
        for i in range(y_t.shape[0]):
            store(y_t, i, j, load(y_t, i, j) * correction)


@subroutine
def _attend(
    y: Out,
    logsumexp: Out,
    q: In,
    k: In,
    v: In,
    stats: Out,
    first: int,
    scale: float,
    slope: float,
    cap: float,
    sink: Floats,
    work: Out,
) -> None:
    """Attends with one head.

    y and q are (queries, D), and k and v (T, D). The first query's own key is `first`.
    """
    queries, size = q.shape
    work = work[:, :queries]
    q_t = work[:size]
    y_t = work[size : 2 * size]
    transpose_block(q_t, q)
    fill_block(y_t, 0.0)
    fill_block(stats[PEAK : PEAK + 1], sink[0] / scale if len(sink) else LOWEST)
    fill_block(stats[TOTAL : TOTAL + 1], 1.0 if len(sink) else 0.0)
    for start, stop in _key_spans(stats, first + queries):
        for key in range(start, stop, KEYS):
            key_end = min(key + KEYS, stop)
            scores = work[2 * size :][: key_end - key]
            _masked_scores(scores, k[key:key_end], q_t, stats, key, first, slope, cap)
            _online_softmax(scores, y_t, stats, scale)
            multiply(y_t, v[key:key_end].T, scores, y_t, True)
    for j in range(0, queries, WIDTH):
        inverse = 1.0 / load(stats, TOTAL, j)
        for i in range(size):
            store(y_t, i, j, load(y_t, i, j) * inverse)
    transpose_block(y, y_t)
    for i in range(queries):
        logsumexp[0, i] = stats[PEAK, i] * scale + math.log(stats[TOTAL, i])


@kernel
def attention(
    tasks: range,
    worker: int,
    y: Out,
    logsumexp: Out,
    past: Ints,
    q: In,
    k: In,
    v: In,
    starts: Ints,
    prefix_starts: Ints,
    prefix_stops: Ints,
    slopes: Floats,
    sinks: Floats,
    work: Scratch,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """Shapes: y, q (T, H·D); k, v (past[0] + T, KV·D); logsumexp (H, T)."""
    tokens = len(q)
    group = q.shape[1] // k.shape[1]
    blocks = (tokens + QUERIES - 1) // QUERIES
    for task in tasks:
        head = task // blocks
        first = task % blocks * QUERIES
        rows = slice(first, first + QUERIES)
        own = slice(head * size, (head + 1) * size)
        shared = slice(head // group * size, (head // group + 1) * size)
        keys = k[:, shared]
        values = v[:, shared]
        slope = _slope(slopes, head, scale)
        stats = work[worker, :STATS, : tokens - first]
        _note_ranges(stats, starts, prefix_starts, prefix_stops, first)
        _attend(
            y[rows, own],
            logsumexp[head:, first:],
            q[rows, own],
            keys,
            values,
            stats,
            past[0] + first,
            scale,
            slope,
            cap / scale,
            sinks[head : head + 1],
            work[worker, STATS:],
        )


@subroutine
def _softmax_backward(scores: Out, dscores: Out, stats: In, scale: float, cap: float) -> None:
    """Turns scores into probabilities, and the gradient of those into the gradient of the scores."""
    for j in range(0, scores.shape[1], WIDTH):
        logsumexp = load(stats, LOGSUMEXP, j)
        delta = load(stats, DELTA, j)
        for i in range(scores.shape[0]):
            score = load(scores, i, j)
            probability = exp(score * scale - logsumexp)
            dscore = probability * (load(dscores, i, j) - delta) * scale
            if cap:  # the maximum keeps out the −∞ of a masked score
                dscore = dscore * maximum(1.0 - score * score * (1 / (cap * cap)), 0.0)
            store(scores, i, j, probability)
            store(dscores, i, j, dscore)


@subroutine
def _attend_backward(
    dq: Out,
    sums: Out,
    dy: In,
    y: In,
    logsumexp: In,
    q: In,
    k: In,
    v: In,
    stats: Out,
    first: int,
    scale: float,
    slope: float,
    cap: float,
    work: Out,
    copies: Out,
) -> None:
    """Writes one head's dq, and adds to its dk and dv, which lie side by side in sums (T, 2D)."""
    queries, size = q.shape
    work = work[:, :queries]
    q_t = work[:size]
    dy_t = work[size : 2 * size]
    dq_t = work[2 * size : 3 * size]
    tiles = work[3 * size :]
    q_padded = copies[:QUERIES]
    dy_padded = copies[QUERIES:]
    transpose_block(q_t, q)
    transpose_block(dy_t, dy)
    copy_block(q_padded, q)
    copy_block(dy_padded, dy)
    fill_block(dq_t, 0.0)
    for i in range(queries):
        products = splat(0.0)
        for j in range(0, size, WIDTH):
            products = products + load(dy, i, j) * load(y, i, j)
        stats[LOGSUMEXP, i] = logsumexp[0, first + i]
        stats[DELTA, i] = sum_lanes(products)
    for start, stop in _key_spans(stats, first + queries):
        for key in range(start, stop, KEYS):
            key_end = min(key + KEYS, stop)
            scores = tiles[: key_end - key]
            dscores = tiles[KEYS : KEYS + key_end - key]
            dk = sums[key:key_end, :size]
            dv = sums[key:key_end, size:]
            _masked_scores(scores, k[key:key_end], q_t, stats, key, first, slope, cap)
            multiply(dscores, v[key:key_end], dy_t, dscores, False)
            _softmax_backward(scores, dscores, stats, scale, cap)
            multiply(dv, scores, dy_padded, dv, True)
            multiply(dk, dscores, q_padded, dk, True)
            multiply(dq_t, k[key:key_end].T, dscores, dq_t, True)
    transpose_block(dq, dq_t)


@kernel
def sum_lots(tasks: range, dk: Out, dv: Out, sums: Scratch) -> None:
    size = sums.shape[2] // 2
    lots = len(sums) * size // dk.shape[1]
    for head in range(len(sums) // lots):
        own = slice(head * size, (head + 1) * size)
        for t in tasks:
            for j in range(0, size, WIDTH):
                keys = values = splat(0.0)
                for lot in range(head * lots, (head + 1) * lots):
                    keys = keys + load(sums[lot], t, j)
                    values = values + load(sums[lot], t, size + j)
                store(dk[:, own], t, j, keys)
                store(dv[:, own], t, j, values)


@kernel
def attention_backward(
    tasks: range,
    worker: int,
    dq: Out,
    dy: In,
    y: In,
    logsumexp: In,
    q: In,
    k: In,
    v: In,
    starts: Ints,
    prefix_starts: Ints,
    prefix_stops: Ints,
    slopes: Floats,
    work: Scratch,
    copies: Scratch,
    sums: Scratch,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """Computes dq, and the parts of dk and dv.

    The queries of each KV head are dealt into lots, and each lot sums its own part of dk and dv.
    """
    tokens = len(q)
    group = q.shape[1] // k.shape[1]
    lots = len(sums) * size // k.shape[1]
    for lot in tasks:
        fill_block(sums[lot], 0.0)
        shared = slice(lot // lots * size, (lot // lots + 1) * size)
        for task in range(lot % lots, (tokens + QUERIES - 1) // QUERIES * group, lots):
            first = task // group * QUERIES
            head = lot // lots * group + task % group
            rows = slice(first, first + QUERIES)
            own = slice(head * size, (head + 1) * size)
            stats = work[worker, :STATS, : tokens - first]
            _note_ranges(stats, starts, prefix_starts, prefix_stops, first)
            _attend_backward(
                dq[rows, own],
                sums[lot],
                dy[rows, own],
                y[rows, own],
                logsumexp[head:],
                q[rows, own],
                k[:, shared],
                v[:, shared],
                stats,
                first,
                scale,
                _slope(slopes, head, scale),
                cap / scale,
                work[worker, STATS:],
                copies[worker],
            )


@kernel
def sinks_backward(tasks: range, dsinks: OutFloats, dy: In, y: In, logsumexp: In, sinks: Floats) -> None:
    size = y.shape[1] // len(sinks)
    for head in tasks:
        total = splat(0.0)
        own = slice(head * size, (head + 1) * size)
        for t in range(len(y)):
            probability = math.exp(sinks[head] - logsumexp[head, t])
            for j in range(0, size, WIDTH):
                total = total + load(dy[:, own], t, j) * load(y[:, own], t, j) * probability
        dsinks[head] = -sum_lanes(total)


def forward_scratch(node: Node[ops.Attention], workers: int) -> list[Shape]:
    return [(workers, STATS + 2 * node.op.head_size + KEYS, QUERIES)]


def _backward_scratch(node: Node[ops.AttentionBackward], workers: int) -> list[Shape]:
    size = node.op.head_size
    tokens, width = node.outputs[1].shape
    heads = width // size
    work = workers, STATS + 3 * size + 2 * KEYS, QUERIES
    # Enough lots that a slow worker's can be taken over, but no empty ones.
    wanted = math.ceil(max(FEWEST_LOTS, 2 * workers) / heads)
    lots = heads * min(wanted, math.ceil(tokens / QUERIES) * node.outputs[0].shape[1] // width)
    return [work, (workers, 2 * QUERIES, padded(size)), (lots, tokens, 2 * size)]


def bind_attention(op: ops.AttentionOp, y: Array, logsumexp: Array, past: Array, *arrays: Array) -> Launch:
    *inputs, work = arrays
    by_head = op.slopes_and_sinks(inputs[6:], NONE_BY_HEAD)
    constants = op.head_size, op.scale, op.cap
    tasks = len(logsumexp) * math.ceil(len(y) / QUERIES)
    return attention.bind(y, logsumexp, past, *inputs[:6], *by_head, work, *constants, tasks=tasks)


@implements(ops.Attention, forward_scratch)
def _attention(node: Node[ops.Attention], *arrays: Array) -> Launch:
    return bind_attention(node.op, *arrays[:2], NO_PAST, *arrays[2:])


@implements(ops.AttentionBackward, _backward_scratch)
def _attention_backward(node: Node[ops.AttentionBackward], *arrays: Array) -> Launch:
    op = node.op
    dq, dk, dv, *inputs, work, copies, sums = arrays
    slopes, _ = op.slopes_and_sinks(inputs[9:], NONE_BY_HEAD)
    constants = op.head_size, op.scale, op.cap
    by_lot = attention_backward.bind(dq, *inputs[:9], slopes, work, copies, sums, *constants, tasks=len(sums))
    return in_turn([by_lot, sum_lots.bind(dk, dv, sums)])


@implements(ops.SinksBackward)
def _sinks_backward(node: Node, *arrays: Array) -> Launch:
    return sinks_backward.bind(*arrays)
