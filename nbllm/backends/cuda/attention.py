"""The attention ops, in float32 or on tensor cores."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda import attention_tile, tensor_attention_tile
from nbllm.backends.cuda.attention_kernels import make_kernels
from nbllm.backends.cuda.attention_tile import COLUMNS, TILE_THREADS
from nbllm.backends.cuda.card import TENSOR_CORES
from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.matmul import bind_sum
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import WARP, WARPS, ZERO, block_sum, warp_dot
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.dtypes import Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch


class _Kernels:
    def __init__(self, tile: Any, **options: Any) -> None:
        self._rows = tile.OWN_ROWS
        self.forward, self.backward_queries, self.backward_keys = (
            kernel(function, TILE_THREADS, **options) for function in make_kernels(tile)
        )

    def grid(self, owned: CardArray, size: int) -> tuple[int, ...]:
        return owned.shape[1] // size, -(-owned.rows // self._rows), -(-size // COLUMNS)


_FLOAT32 = _Kernels(attention_tile, blocks=3)
_BF16 = _Kernels(tensor_attention_tile, blocks=2, variant="_bf16", oldest=TENSOR_CORES)


@kernel
def attention_delta(delta: Out, dy: In, y: In, size: int) -> None:
    """delta (H, T) = dy · y within each head, which the softmax's gradient subtracts. A warp takes each."""
    heads, tokens = delta.shape
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    for t in range(cuda.blockIdx.x, tokens, cuda.gridDim.x):
        for head in range(warp, heads, WARPS):
            products = warp_dot(dy, y, t, head * size, size, lane)
            if lane == 0:
                delta[head, t] = products


@kernel
def sinks_backward(dsinks: OutFloats, delta: In, logsumexp: In, sinks: Floats) -> None:
    """A block takes each head."""
    slots = cuda.shared.array(WARPS, float32)
    head, part = cuda.blockIdx.x, ZERO
    for t in range(cuda.threadIdx.x, delta.shape[1], THREADS):
        part -= math.exp(sinks[head] - logsumexp[head, t]) * delta[head, t]
    total = block_sum(part, slots)
    if cuda.threadIdx.x == 0:
        dsinks[head] = total


@implements(ops.Attention)
@implements(ops.CachedAttention)
def _attention(
    node: Node[ops.Attention], y: CardArray, logsumexp: CardArray, *inputs: CardArray, bf16: bool = False
) -> Launch:
    if isinstance(node.op, ops.CachedAttention):
        past, q, k, v, starts, *by_head = inputs
        prefix_starts = prefix_stops = starts  # every prefix is empty
    else:
        q, k, v, starts, prefix_starts, prefix_stops, *by_head = inputs
        past = y.nothing()
    ranges = starts, prefix_starts, prefix_stops
    size, matrices = node.op.head_size, [each.as_bytes() for each in (q, k, v)]
    slopes, sinks = node.op.slopes_and_sinks(by_head, y.nothing(float32))
    constants = slopes, sinks, q.shape[1] // k.shape[1], size, node.op.scale, node.op.cap
    kernels = _BF16 if bf16 else _FLOAT32
    return kernels.forward.bind(kernels.grid(y, size), y, logsumexp, past, *matrices, *ranges, *constants)


def _backward_scratch(node: Node, _: int) -> list[Shape]:
    (tokens, width), kv_width = node.outputs[0].shape, node.outputs[1].shape[1]
    return [node.inputs[2].shape, *[(width // kv_width * tokens, kv_width)] * 2]


@implements(ops.AttentionBackward, _backward_scratch)
def _attention_backward(node: Node[ops.AttentionBackward], *arrays: CardArray, bf16: bool = False) -> Launch:
    dq, dk, dv, dy, y, logsumexp, q, k, v, *masking, delta, dk_parts, dv_parts = arrays
    ranges, (slopes, _) = masking[:3], node.op.slopes_and_sinks(masking[3:], y.nothing(float32))
    size, matrices = node.op.head_size, [each.as_bytes() for each in (dy, q, k, v)]
    constants = slopes, q.shape[1] // k.shape[1], size, node.op.scale, node.op.cap
    common, kernels = (*matrices, logsumexp, delta, *ranges, *constants), _BF16 if bf16 else _FLOAT32
    return InTurn(
        [
            attention_delta.bind_rows(y.rows, delta, dy, y, size),
            kernels.backward_queries.bind(kernels.grid(dq, size), dq, *common),
            kernels.backward_keys.bind(kernels.grid(dq, size), dk_parts, dv_parts, *common),
            bind_sum(dk, dk_parts),
            bind_sum(dv, dv_parts),
        ]
    )


@implements(ops.SinksBackward, lambda node, _: [node.inputs[2].shape])
def _sinks_backward(node: Node, *arrays: CardArray) -> Launch:
    dsinks, dy, y, logsumexp, sinks, delta = arrays
    heads = logsumexp.rows
    return InTurn(
        [
            attention_delta.bind_rows(y.rows, delta, dy, y, y.shape[1] // heads),
            sinks_backward.bind((heads,), dsinks, delta, logsumexp, sinks),
        ]
    )
