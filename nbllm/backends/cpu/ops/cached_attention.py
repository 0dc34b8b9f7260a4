"""Attention over a KV cache. In decoding a sequence has one query, which would fill one lane of a tile."""

import math

import numpy as np

from nbllm.backends.cpu.compiler import implements, subroutine
from nbllm.backends.cpu.ops.attention import NONE_BY_HEAD, bind_attention, forward_scratch
from nbllm.backends.cpu.simd.vector import broadcast, exp, lane_numbers, load, splat, store, sum_lanes, where
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Floats, In, Ints, Out, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@subroutine
def _attend_one(
    y: Out, scores: Out, q: In, k: In, v: In, scale: float, slope: float, cap: float, sink: float
) -> None:
    """Attends with one query of one head.

    y and q are (1, D), k and v (keys, D), and scores (1, keys). A sink of −∞ is none.
    """
    keys = len(k)
    peak = sink
    totals = splat(0.0)
    for i in range(keys):
        products = splat(0.0)
        for j in range(0, q.shape[1], WIDTH):
            products = products + load(q, 0, j) * load(k, i, j)
        score = sum_lanes(products) * scale
        scores[0, i] = (cap * math.tanh(score / cap) if cap else score) + slope * (i + 1 - keys)
        peak = max(peak, scores[0, i])
    for i in range(0, keys, WIDTH):
        weights = where(lane_numbers() < float(keys - i), exp(load(scores, 0, i) - peak), 0.0)
        store(scores, 0, i, weights)
        totals = totals + weights
    total = sum_lanes(totals) + np.float32(math.exp(sink - peak))
    for j in range(0, q.shape[1], WIDTH):
        sums = splat(0.0)
        for i in range(keys):
            sums = sums + broadcast(scores, 0, i) * load(v, i, j)
        store(y, 0, j, sums / total)


@kernel
def decode_attention(
    tasks: range,
    worker: int,
    y: Out,
    places: Ints,
    q: In,
    k: In,
    v: In,
    starts: Ints,
    slopes: Floats,
    sinks: Floats,
    scores: Scratch,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """Shapes: y, q (T, H·D); k, v (rows, KV·D)."""
    group = q.shape[1] // k.shape[1]
    heads = q.shape[1] // size
    for task in tasks:
        t, head = divmod(task, heads)
        keys = slice(starts[t], places[t] + 1)
        own = slice(head * size, (head + 1) * size)
        shared = slice(head // group * size, (head // group + 1) * size)
        weights = scores[worker, :, : places[t] + 1 - starts[t]]
        slope = slopes[head] if len(slopes) else 0.0
        sink = sinks[head] if len(sinks) else -math.inf
        _attend_one(
            y[t:, own], weights, q[t:, own], k[keys, shared], v[keys, shared], scale, slope, cap, sink
        )


def _decode_scratch(node: Node, workers: int) -> list[Shape]:
    return [(workers, 1, node.inputs[2].shape[0])]


@implements(ops.DecodeAttention, _decode_scratch)
def _decode_attention(node: Node[ops.DecodeAttention], y: Array, *arrays: Array) -> Launch:
    *inputs, scores = arrays
    op = node.op
    by_head = node.op.slopes_and_sinks(inputs[5:], NONE_BY_HEAD)
    return decode_attention.bind(
        y, *inputs[:5], *by_head, scores, op.head_size, op.scale, op.cap, tasks=y.size // op.head_size
    )


@implements(ops.CachedAttention, forward_scratch)
def _cached_attention(node: Node[ops.CachedAttention], *arrays: Array) -> Launch:
    *first, starts = arrays[:7]
    return bind_attention(node.op, *first, starts, starts, starts, *arrays[7:])  # every prefix is empty
