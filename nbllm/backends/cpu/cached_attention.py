"""Attention over a KV cache. A single query would fill one lane of a tile, so it has a kernel of its own."""

import math

import numpy as np
from numba import prange

from nbllm.backends.cpu.attention import NO_SLOPES, attention, forward_scratch
from nbllm.backends.cpu.compiler import implements, kernel, subroutine
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import broadcast, exp, lane_numbers, load, splat, store, sum_lanes, where
from nbllm.backends.signatures import Floats, In, Ints, Out, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@subroutine
def _attend_one(y: Out, scores: Out, q: In, k: In, v: In, scale: float, slope: float) -> float:
    """One head. y and q are (1, D), k and v (keys, D), and scores (1, keys). It gives the logsumexp."""
    keys, peak, totals = len(k), -math.inf, splat(0.0)
    for i in range(keys):
        products = splat(0.0)
        for j in range(0, q.shape[1], WIDTH):
            products = products + load(q, 0, j) * load(k, i, j)
        scores[0, i] = sum_lanes(products) * scale + slope * (i + 1 - keys)
        peak = max(peak, scores[0, i])
    for i in range(0, keys, WIDTH):
        weights = where(lane_numbers() < float(keys - i), exp(load(scores, 0, i) - peak), 0.0)
        store(scores, 0, i, weights)
        totals = totals + weights
    total = sum_lanes(totals)
    for j in range(0, q.shape[1], WIDTH):
        sums = splat(0.0)
        for i in range(keys):
            sums = sums + broadcast(scores, 0, i) * load(v, i, j)
        store(y, 0, j, sums / total)
    return peak + math.log(total)


@kernel
def attention_of_one(
    y: Out,
    logsumexp: Out,
    past: Ints,
    q: In,
    k: In,
    v: In,
    starts: Ints,
    slopes: Floats,
    scores: Scratch,
    size: int,
    scale: float,
) -> None:
    group, first, end = q.shape[1] // k.shape[1], starts[0], past[0] + 1
    for worker in prange(len(scores)):
        # Neighbouring heads share their keys and values, so they share a worker.
        low, high = share(len(logsumexp), 1, np.int64(worker), len(scores))
        for head in range(low, high):
            own, shared = slice(head * size, (head + 1) * size), head // group * size
            logsumexp[head, 0] = _attend_one(
                y[:, own],
                scores[worker, :, : end - first],
                q[:, own],
                k[first:end, shared : shared + size],
                v[first:end, shared : shared + size],
                scale,
                slopes[head] if len(slopes) else 0.0,
            )


def _scratch(node: Node[ops.CachedAttention], workers: int) -> list[Shape]:
    _, q, k = node.inputs[:3]
    return [(workers, 1, k.shape[0])] if q.shape[0] == 1 else forward_scratch(node, workers)


@implements(ops.CachedAttention, _scratch)
def _cached_attention(node: Node[ops.CachedAttention], *arrays: Array) -> Launch:
    no_slopes, given = [NO_SLOPES] * (len(node.inputs) == 5), len(node.tensors)
    chosen = attention_of_one if len(arrays[0]) == 1 else attention
    return chosen.bind(*arrays[:given], *no_slopes, *arrays[given:], node.op.head_size, node.op.scale)
