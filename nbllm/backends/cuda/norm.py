"""RMSNorm. x, y and their gradients are (T, C); weight is (C) and scale is (T)."""

import math

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARP, WARPS, ZERO, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

NAN = float32("nan")


@kernel
def rms_norm(y: Out, scale: OutFloats, x: In, weight: Floats, epsilon: float) -> None:
    slots = cuda.shared.array(WARPS, float32)
    tokens, channels = x.shape
    for t in range(cuda.blockIdx.x, tokens, cuda.gridDim.x):
        squares = ZERO
        for j in range(cuda.threadIdx.x, channels, THREADS):
            squares += x[t, j] * x[t, j]
        total = block_sum(squares, slots)
        # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
        inverse = ONE / math.sqrt(total / float32(channels) + epsilon) if total < INFINITY else NAN
        if cuda.threadIdx.x == 0:
            scale[t] = inverse
        for j in range(cuda.threadIdx.x, channels, THREADS):
            y[t, j] = x[t, j] * inverse * weight[j]


@kernel
def rms_norm_backward_input(dx: Out, dy: In, x: In, scale: Floats, weight: Floats, accumulate: bool) -> None:
    slots = cuda.shared.array(WARPS, float32)
    tokens, channels = x.shape
    for t in range(cuda.blockIdx.x, tokens, cuda.gridDim.x):
        inverse, products = scale[t], ZERO
        for j in range(cuda.threadIdx.x, channels, THREADS):
            products += dy[t, j] * weight[j] * x[t, j]
        along_x = block_sum(products, slots) / float32(channels) * inverse * inverse
        for j in range(cuda.threadIdx.x, channels, THREADS):
            term = (dy[t, j] * weight[j] - x[t, j] * along_x) * inverse
            dx[t, j] = dx[t, j] + term if accumulate else term


@kernel
def rms_norm_backward_weight(dweight: OutFloats, dy: In, x: In, scale: Floats, accumulate: bool) -> None:
    """A block sums 32 columns: a lane to a column, with the warps sharing out the tokens."""
    partial = cuda.shared.array((WARPS, WARP), float32)
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    j, total = cuda.blockIdx.x * WARP + lane, ZERO
    if j < len(dweight):
        for t in range(warp, x.shape[0], WARPS):
            total += dy[t, j] * x[t, j] * scale[t]
    partial[warp, lane] = total
    cuda.syncthreads()
    if warp == 0 and j < len(dweight):
        for other in range(1, WARPS):
            total += partial[other, lane]
        dweight[j] = dweight[j] + total if accumulate else total


@implements(ops.RmsNorm)
def _rms_norm(node: Node[ops.RmsNorm], *arrays: CardArray) -> Launch:
    return rms_norm.bind_rows(arrays[0].rows, *arrays, node.op.epsilon)


@implements(ops.RmsNormBackwardInput)
def _backward_input(node: Node, *arrays: CardArray) -> Launch:
    return rms_norm_backward_input.bind_rows(arrays[0].rows, *arrays, node.accumulate)


@implements(ops.RmsNormBackwardWeight)
def _backward_weight(node: Node, *arrays: CardArray) -> Launch:
    return rms_norm_backward_weight.bind((-(-arrays[0].shape[0] // WARP),), *arrays, node.accumulate)
