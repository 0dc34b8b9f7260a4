"""Attention for one new token of each sequence."""

import math
from typing import Any

from numpy import float32, int32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Matrix
from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.activation import soft_cap
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARPS, ZERO, block_max, block_sum, larger
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import dot_sixteen, eight_reader
from nbllm.backends.signatures import Floats, Ints, Out
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

#: The columns of a head that a block sums, and the groups of its threads that share the keys.
COLUMNS = 64
SHARES = 8 * THREADS // COLUMNS
_read_eight = eight_reader(DType.F32)


@device
def _dot(query: int, key: int, size: int) -> Any:
    total = ZERO
    for j in range(0, size, 16):  # two at a time, so that their trips to memory overlap
        keys = _read_eight(key, j, size) + _read_eight(key, j + 8, size)
        queries = _read_eight(query, j, size) + _read_eight(query, j + 8, size)
        total += dot_sixteen(queries, keys)
    return total


def decode_attention(
    y: Out,
    places: Ints,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    starts: Ints,
    slopes: Floats,
    sinks: Floats,
    size: int,
    scale: float,
    cap: float,
) -> None:
    """Shapes: y, q (T, H·D); k, v (rows, KV·D). The grid is (tokens, heads, runs of the head's columns).

    A thread scores one key of each tile. Then it sums eight columns of a share of the tile's values.
    """
    weights = cuda.shared.array(THREADS, float32)
    slots = cuda.shared.array(WARPS, float32)
    parts = cuda.shared.array((SHARES, COLUMNS), float32)
    sums = cuda.local.array(8, float32)
    thread = cuda.threadIdx.x
    t = cuda.blockIdx.x
    head = cuda.blockIdx.y
    kv_start = 4 * size * ptx.divide(head, ptx.divide(q.columns, k.columns))
    query = row_address(q, t) + 4 * size * head
    left = COLUMNS * cuda.blockIdx.z
    share = thread // (COLUMNS // 8)
    column = 8 * (thread % (COLUMNS // 8))
    slope = slopes[head] if len(slopes) else ZERO
    end = places[t] + 1
    peak, total = (sinks[head], ONE) if len(sinks) else (-INFINITY, ZERO)
    for i in range(8):
        sums[i] = ZERO
    for first in range(starts[t], end, THREADS):
        key = first + thread
        score = -INFINITY
        if key < end:
            product = _dot(query, row_address(k, key) + kv_start, size)
            score = soft_cap(product * scale, cap) + slope * float32(int32(key + 1 - end))
        new_peak = larger(block_max(score, slots), peak)
        correction = math.exp(peak - new_peak)
        peak = new_peak
        weights[thread] = math.exp(score - peak)
        total = total * correction + block_sum(weights[thread], slots)  # its barriers publish the weights
        for i in range(8):
            sums[i] *= correction
        for at in range(share, min(THREADS, end - first), SHARES):
            values = _read_eight(row_address(v, first + at) + kv_start, left + column, size)
            for i in range(8):
                sums[i] += weights[at] * values[i]
    for i in range(8):
        parts[share, column + i] = sums[i]
    cuda.syncthreads()
    if thread < COLUMNS and left + thread < size:
        mixed = ZERO
        for other in range(SHARES):
            mixed += parts[other, thread]
        y[t, head * size + left + thread] = mixed / total


_KERNEL = kernel(decode_attention, blocks=2)


@implements(ops.DecodeAttention)
def _decode_attention(node: Node[ops.DecodeAttention], y: CardArray, *inputs: CardArray) -> Launch:
    op = node.op
    by_head = node.op.slopes_and_sinks(inputs[5:], y.nothing(float32))
    grid = y.rows, y.columns // op.head_size, -(-op.head_size // COLUMNS)
    return _KERNEL.bind(grid, y, *inputs[:5], *by_head, op.head_size, op.scale, op.cap)
