"""RMSNorm and LayerNorm. x, y and their gradients are (T, H·D); weight and bias are (D); stats is (T, 2H).

A warp takes one token's D columns at a time.
"""

import math

from numpy import float32

from nbllm.backends.cuda.compiler import implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARP, WARPS, ZERO, lanes_sum
from nbllm.backends.cuda.rows import zero
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

NAN = float32("nan")
#: The tokens that one block of `sum_tokens` adds up.
SUMMED_TOKENS = 64


@kernel
def norm(y: Out, stats: Out, x: In, weight: Floats, bias: Floats, epsilon: float, centered: bool) -> None:
    """The grid is (groups of tokens, heads)."""
    t, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    head, size, total, squares = cuda.blockIdx.y, len(weight), ZERO, ZERO
    if t >= len(x):
        return
    for j in range(lane, size if centered else 0, WARP):
        total += x[t, head * size + j]
    mean = lanes_sum(total, WARP) / float32(size)
    for j in range(lane, size, WARP):
        squares += (x[t, head * size + j] - mean) * (x[t, head * size + j] - mean)
    squares = lanes_sum(squares, WARP)
    # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
    scale = ONE / math.sqrt(squares / float32(size) + epsilon) if squares < INFINITY else NAN
    if lane == 0:
        stats[t, 2 * head], stats[t, 2 * head + 1] = mean, scale
    for j in range(lane, size, WARP):
        scaled = (x[t, head * size + j] - mean) * scale * weight[j]
        y[t, head * size + j] = scaled + bias[j] if len(bias) else scaled


@kernel
def norm_backward_input(
    dx: Out, dy: In, x: In, stats: In, weight: Floats, centered: bool, accumulate: bool
) -> None:
    t, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    head, size, total, products = cuda.blockIdx.y, len(weight), ZERO, ZERO
    if t >= len(x):
        return
    mean, scale, start = stats[t, 2 * head], stats[t, 2 * head + 1], head * size
    for j in range(lane, size, WARP):
        g = dy[t, start + j] * weight[j]
        total, products = total + g, products + g * (x[t, start + j] - mean)
    shift = lanes_sum(total, WARP) / float32(size) if centered else ZERO
    along_x = lanes_sum(products, WARP) / float32(size) * scale * scale
    for j in range(lane, size, WARP):
        term = (dy[t, start + j] * weight[j] - shift - (x[t, start + j] - mean) * along_x) * scale
        dx[t, start + j] = dx[t, start + j] + term if accumulate else term


@kernel
def sum_tokens(total: OutFloats, dy: In, x: In, stats: In) -> None:
    """Adds dy, times the normalized x unless `stats` is empty, to total (D), in no fixed order.

    The grid is (runs of tokens, runs of 32 columns). A lane has a column, and the warps share out the tokens.
    """
    partial = cuda.shared.array((WARPS, WARP), float32)
    warp, lane = cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    first, j, own = cuda.blockIdx.x * SUMMED_TOKENS, cuda.blockIdx.y * WARP + lane, ZERO
    head = j // len(total)
    if j < dy.shape[1]:
        for t in range(first + warp, min(first + SUMMED_TOKENS, len(dy)), WARPS):
            own += dy[t, j] * ((x[t, j] - stats[t, 2 * head]) * stats[t, 2 * head + 1] if len(stats) else ONE)
    partial[warp, lane] = own
    cuda.syncthreads()
    if warp == 0 and j < dy.shape[1]:
        for other in range(1, WARPS):
            own += partial[other, lane]
        cuda.atomic.add(total, j - head * len(total), own)


def _grid(stats: CardArray) -> tuple[int, int]:
    return -(-stats.rows // WARPS), stats.shape[1] // 2


@implements(ops.Norm)
def _norm(node: Node[ops.Norm], *arrays: CardArray) -> Launch:
    no_bias = [arrays[3][:0]] * (len(node.inputs) == 2)
    return norm.bind(_grid(arrays[1]), *arrays, *no_bias, node.op.epsilon, node.op.centered)


@implements(ops.NormBackwardInput)
def _backward_input(node: Node[ops.NormBackwardInput], *arrays: CardArray) -> Launch:
    return norm_backward_input.bind(_grid(arrays[3]), *arrays, node.op.centered, node.accumulate)


@implements(ops.NormBackwardWeight)
@implements(ops.BiasBackward)
def _sum_tokens(node: Node, total: CardArray, dy: CardArray, *normalized: CardArray) -> Launch:
    grid = -(-dy.rows // SUMMED_TOKENS), -(-dy.shape[1] // WARP)
    add = sum_tokens.bind(grid, total, dy, *(normalized or (dy, dy[:0])))
    return add if node.accumulate else InTurn([zero.bind_rows(1, total.as_matrix()), add])
