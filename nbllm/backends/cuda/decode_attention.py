"""Attention for one new token of each sequence. A block takes one head of one token."""

import math

from numpy import float32, int32

from nbllm.backends.cuda.activation import soft_cap
from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARPS, ZERO, block_max, block_sum, larger
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Ints, Out
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def decode_attention(
    y: Out,
    places: Ints,
    q: In,
    k: In,
    v: In,
    starts: Ints,
    slopes: Floats,
    sinks: Floats,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """y, q (T, H·D); k, v (rows, KV·D). A thread scores one key of each tile, and then sums some columns."""
    weights = cuda.shared.array(THREADS, float32)
    slots = cuda.shared.array(WARPS, float32)
    thread, t, head = cuda.threadIdx.x, cuda.blockIdx.x, cuda.blockIdx.y
    own, shared = head * size, head // (q.shape[1] // k.shape[1]) * size
    slope, end = slopes[head] if len(slopes) else ZERO, places[t] + 1
    peak, total = (sinks[head], ONE) if len(sinks) else (-INFINITY, ZERO)
    for j in range(thread, size, THREADS):
        y[t, own + j] = ZERO
    for first in range(starts[t], end, THREADS):
        key, score = first + thread, -INFINITY
        if key < end:
            product = ZERO
            for j in range(size):
                product += q[t, own + j] * k[key, shared + j]
            score = soft_cap(product * scale, cap) + slope * float32(int32(key + 1 - end))
        new_peak = larger(block_max(score, slots), peak)
        correction, peak = math.exp(peak - new_peak), new_peak
        weights[thread] = math.exp(score - peak)
        total = total * correction + block_sum(weights[thread], slots)  # its barriers publish the weights
        for j in range(thread, size, THREADS):
            mixed = y[t, own + j] * correction
            for i in range(min(THREADS, end - first)):
                mixed += weights[i] * v[first + i, shared + j]
            y[t, own + j] = mixed
    for j in range(thread, size, THREADS):
        y[t, own + j] /= total


@implements(ops.DecodeAttention)
def _decode_attention(node: Node[ops.DecodeAttention], y: CardArray, *inputs: CardArray) -> Launch:
    op, by_head = node.op, node.op.slopes_and_sinks(inputs[5:], y.nothing(float32))
    grid = y.rows, y.shape[1] // op.head_size
    return decode_attention.bind(grid, y, *inputs[:5], *by_head, op.head_size, op.scale, op.cap)
