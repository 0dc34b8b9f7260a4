"""RMSNorm and LayerNorm. x, y and their gradients are (T, H·D); weight and bias are (D); stats is (T, 2H).

A team of threads takes one token's D columns. It reads them again for each pass, which the cache serves.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import (
    ANY,
    CHUNKED,
    CHUNKED_FLOATS,
    are_chunked,
    bind_runs,
    for_each_access,
    own_run,
    row_address,
)
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix, int32
from nbllm.backends.cuda.compiler import device, hardware, implements, kernel
from nbllm.backends.cuda.driver.card import TENSOR_CORES, WARP
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.rows import bind_zero
from nbllm.backends.cuda.reductions import INFINITY, WARPS, ZERO, team_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import OutFloats
from nbllm.dtypes import DType
from nbllm.graph import fused, ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

NAN = float32("nan")
#: The tokens that one block of `sum_tokens` adds up.
SUMMED_TOKENS = 64


def _make_norm(access: Any) -> Callable[..., None]:
    width = access.WIDTH

    def norm(
        y: OutMatrix,
        stats: OutMatrix,
        x: Matrix,
        weight: Matrix,
        bias: Matrix,
        epsilon: float,
        centered: bool,
        log_team: Int32,
    ) -> None:
        slots = cuda.shared.array(WARPS, float32)
        values = cuda.local.array(width, float32)
        t, head, start, first, end = own_run(x, weight.columns, width, log_team)
        step = int32(width << log_team)
        share = ptx.reciprocal(float32(weight.columns))
        mean = squares = ZERO
        if centered:
            j = first
            while j < end:
                for value in access.load(x, t, j):
                    mean += value
                j = int32(j + step)
            mean = team_sum(mean, log_team, slots) * share
        j = first
        while j < end:
            for value in access.load(x, t, j):
                squares += (value - mean) * (value - mean)
            j = int32(j + step)
        squares = team_sum(squares, log_team, slots)
        # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
        scale = ptx.inverse_root(squares * share + epsilon) if squares < INFINITY else NAN
        if first == start and end:
            statistics = hardware.at_address(row_address(stats, t) + 8 * head, 2, float32)
            statistics[0] = mean
            statistics[1] = scale
        j = first
        while j < end:
            given = access.load(x, t, j)
            weights = access.load_floats(weight, 0, int32(j - start))
            for i in range(width):
                values[i] = (given[i] - mean) * scale * weights[i]
            if bias.rows:
                biases = access.load_floats(bias, 0, int32(j - start))
                for i in range(width):
                    values[i] += biases[i]
            access.store(y, t, j, values)
            j = int32(j + step)

    return norm


@device
def _mean_and_scale(stats: Matrix, t: int, head: int) -> tuple[Any, Any]:
    statistics = hardware.at_address(row_address(stats, t) + 8 * head, 2, float32)
    return statistics[0], statistics[1]


def _make_backward_input(access: Any) -> Callable[..., None]:
    width = access.WIDTH

    def norm_backward_input(
        dx: OutMatrix,
        dy: Matrix,
        x: Matrix,
        stats: Matrix,
        weight: Matrix,
        addend: Matrix,
        centered: bool,
        log_team: Int32,
    ) -> None:
        slots = cuda.shared.array(WARPS, float32)
        values = cuda.local.array(width, float32)
        t, head, start, first, end = own_run(x, weight.columns, width, log_team)
        step = int32(width << log_team)
        share = ptx.reciprocal(float32(weight.columns))
        mean, scale = _mean_and_scale(stats, t, head)
        total = products = ZERO
        j = first
        while j < end:
            given = access.load(x, t, j)
            upstream = access.load(dy, t, j)
            weights = access.load_floats(weight, 0, int32(j - start))
            for i in range(width):
                total += upstream[i] * weights[i]
                products += upstream[i] * weights[i] * (given[i] - mean)
            j = int32(j + step)
        shift = team_sum(total, log_team, slots) * share if centered else ZERO
        along_x = team_sum(products, log_team, slots) * share * scale * scale
        j = first
        while j < end:
            others = access.load(addend if addend.rows else x, t, j)
            given = access.load(x, t, j)
            upstream = access.load(dy, t, j)
            weights = access.load_floats(weight, 0, int32(j - start))
            for i in range(width):
                term = (upstream[i] * weights[i] - shift - (given[i] - mean) * along_x) * scale
                values[i] = term + others[i] if addend.rows else term
            access.store(dx, t, j, values)
            j = int32(j + step)

    return norm_backward_input


def _make_sum_tokens(access: Any) -> Callable[..., None]:
    width = access.WIDTH
    shared_shape = WARPS, width, WARP

    def sum_tokens(total: OutFloats, dy: Matrix, x: Matrix, stats: Matrix) -> None:
        """Adds dy, times any normalized x, to total (D), in no fixed order.

        The grid is (runs of tokens, runs of columns). Lanes share the columns, and warps the tokens.
        """
        partial = cuda.shared.array(shared_shape, float32)
        own = cuda.local.array(width, float32)
        warp = cuda.threadIdx.x // WARP
        lane = cuda.threadIdx.x % WARP
        first = cuda.blockIdx.x * SUMMED_TOKENS
        j = width * (cuda.blockIdx.y * WARP + lane)
        head = j // len(total)
        for i in range(width):
            own[i] = ZERO
        for t in range(first + warp, min(first + SUMMED_TOKENS, dy.rows) if j < dy.columns else 0, WARPS):
            upstream = access.load(dy, t, j)
            if x.rows:
                given = access.load(x, t, j)
                mean, scale = _mean_and_scale(stats, t, head)
                for i in range(width):
                    own[i] += upstream[i] * (given[i] - mean) * scale
            else:
                for i in range(width):
                    own[i] += upstream[i]
        for i in range(width):
            partial[warp, i, lane] = own[i]
        cuda.syncthreads()
        if warp < width and j < dy.columns:
            summed = ZERO
            for other in range(WARPS):
                summed += partial[other, warp, lane]
            cuda.atomic.add(total, j + warp - head * len(total), summed)

    return sum_tokens


_NORM = for_each_access(_make_norm)
_NORM[CHUNKED_FLOATS] = kernel(_make_norm(CHUNKED_FLOATS), variant="_f32", oldest=TENSOR_CORES)
_BACKWARD_INPUT = for_each_access(_make_backward_input)
_SUM_TOKENS = for_each_access(_make_sum_tokens)


def _access(size: int, *activations: CardArray | None) -> Any:
    return CHUNKED if size % CHUNKED.WIDTH == 0 and are_chunked(*activations) else ANY


@implements(ops.Norm, narrow=lambda _: (0, 2))
def _norm(node: Node[ops.Norm], y: CardArray, stats: CardArray, x: CardArray, *vectors: CardArray) -> Launch:
    weight, bias = (*vectors, None)[:2]
    size = vectors[0].columns
    access = _access(size, y, x)
    if size % CHUNKED_FLOATS.WIDTH == 0 and are_chunked(y, x, dtype=DType.F32) and y.card.has_tensor_cores:
        access = CHUNKED_FLOATS
    arguments = y, stats, x, weight, bias, node.op.epsilon, node.op.centered
    return bind_runs(_NORM[access], access.WIDTH, x, size, *arguments)


@implements(ops.NormBackwardInput, narrow=lambda _: (0, 1, 2))
@implements(fused.NormBackwardInputPlus, narrow=lambda _: (0, 1, 2, 5))
def _backward_input(node: Node[ops.NormBackwardInput], *arrays: CardArray) -> Launch:
    dx, dy, x, stats, weight, *addends = arrays
    addend = dx if node.accumulate else next(iter(addends), None)
    access = _access(weight.columns, dx, dy, x, addend)
    arguments = dx, dy, x, stats, weight, addend, node.op.centered
    return bind_runs(_BACKWARD_INPUT[access], access.WIDTH, x, weight.columns, *arguments)


@implements(ops.NormBackwardWeight, narrow=lambda _: (1, 2))
@implements(ops.BiasBackward, narrow=lambda _: [1])
def _sum_tokens(node: Node, total: CardArray, dy: CardArray, *normalized: CardArray) -> Launch:
    x, stats = normalized or (None, None)
    access = _access(total.columns, dy, x)
    grid = -(-dy.rows // SUMMED_TOKENS), -(-dy.columns // (WARP * access.WIDTH))
    add = _SUM_TOKENS[access].bind(grid, total, dy, x, stats)
    return add if node.accumulate else InTurn([bind_zero(total), add])
