"""RMSNorm and LayerNorm. x, y and their gradients are (T, H·D); weight and bias are (D); stats is (T, 2H).

A team takes one token's D columns: a warp if they are few, or else a block.
"""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARP, WARPS, ZERO, block_sum, lanes_sum
from nbllm.backends.cuda.rows import zero
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

NAN = float32("nan")
WIDEST_FOR_A_WARP = 256
#: The tokens that one block of `sum_tokens` adds up.
SUMMED_TOKENS = 64


@device
def _place(size: int) -> tuple[int, int, int]:
    """The token, the thread's place in its team, and the team's size."""
    thread = int(cuda.threadIdx.x)
    if size > WIDEST_FOR_A_WARP:
        return int(cuda.blockIdx.x), thread, THREADS
    return cuda.blockIdx.x * WARPS + thread // WARP, thread % WARP, WARP


@device
def _team_sum(value: Any, team: int, slots: OutFloats) -> Any:
    return lanes_sum(value, WARP) if team == WARP else block_sum(value, slots)


@kernel
def norm(y: Out, stats: Out, x: In, weight: Floats, bias: Floats, epsilon: float, centered: bool) -> None:
    """The grid is (groups of tokens, heads)."""
    slots, (t, lane, team) = cuda.shared.array(WARPS, float32), _place(len(weight))
    head, size, total, squares = cuda.blockIdx.y, len(weight), ZERO, ZERO
    if t >= len(x):
        return
    for j in range(lane, size if centered else 0, team):
        total += x[t, head * size + j]
    mean = _team_sum(total, team, slots) / float32(size)
    for j in range(lane, size, team):
        squares += (x[t, head * size + j] - mean) * (x[t, head * size + j] - mean)
    squares = _team_sum(squares, team, slots)
    # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
    scale = ONE / math.sqrt(squares / float32(size) + epsilon) if squares < INFINITY else NAN
    if lane == 0:
        stats[t, 2 * head], stats[t, 2 * head + 1] = mean, scale
    for j in range(lane, size, team):
        scaled = (x[t, head * size + j] - mean) * scale * weight[j]
        y[t, head * size + j] = scaled + bias[j] if len(bias) else scaled


@kernel
def norm_backward_input(
    dx: Out, dy: In, x: In, stats: In, weight: Floats, centered: bool, accumulate: bool
) -> None:
    slots, (t, lane, team) = cuda.shared.array(WARPS, float32), _place(len(weight))
    head, size, total, products = cuda.blockIdx.y, len(weight), ZERO, ZERO
    if t >= len(x):
        return
    mean, scale, start = stats[t, 2 * head], stats[t, 2 * head + 1], head * size
    for j in range(lane, size, team):
        g = dy[t, start + j] * weight[j]
        total, products = total + g, products + g * (x[t, start + j] - mean)
    shift = _team_sum(total, team, slots) / float32(size) if centered else ZERO
    along_x = _team_sum(products, team, slots) / float32(size) * scale * scale
    for j in range(lane, size, team):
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


def _grid(stats: CardArray, weight: CardArray) -> tuple[int, int]:
    return stats.rows if weight.shape[0] > WIDEST_FOR_A_WARP else -(-stats.rows // WARPS), stats.shape[1] // 2


@implements(ops.Norm)
def _norm(node: Node[ops.Norm], *arrays: CardArray) -> Launch:
    no_bias = [arrays[3][:0]] * (len(node.inputs) == 2)
    return norm.bind(_grid(arrays[1], arrays[3]), *arrays, *no_bias, node.op.epsilon, node.op.centered)


@implements(ops.NormBackwardInput)
def _backward_input(node: Node[ops.NormBackwardInput], *arrays: CardArray) -> Launch:
    return norm_backward_input.bind(_grid(arrays[3], arrays[4]), *arrays, node.op.centered, node.accumulate)


@implements(ops.NormBackwardWeight)
@implements(ops.BiasBackward)
def _sum_tokens(node: Node, total: CardArray, dy: CardArray, *normalized: CardArray) -> Launch:
    grid = -(-dy.rows // SUMMED_TOKENS), -(-dy.shape[1] // WARP)
    add = sum_tokens.bind(grid, total, dy, *(normalized or (dy, dy[:0])))
    return add if node.accumulate else InTurn([zero.bind_rows(1, total.as_matrix()), add])
