"""RMSNorm and LayerNorm. x, y and their gradients are (T, H·D), weight and bias (1, D), stats (T, 2H)."""

import math

from nbllm.backends.cpu.compiler import implements, subroutine
from nbllm.backends.cpu.partition import vectors_in_a_row
from nbllm.backends.cpu.simd.vector import lane_numbers, load, splat, store, sum_lanes, where
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Out
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@subroutine
def _normalize(
    y: Out, stats: Out, x: In, weight: In, bias: In, t: int, epsilon: float, centered: bool
) -> None:
    size = weight.shape[1]
    for head in range(x.shape[1] // size):
        own = slice(head * size, (head + 1) * size)
        source = x[:, own]
        sums = splat(0.0)
        squares = splat(0.0)
        for j in range(0, size if centered else 0, WIDTH):
            sums = sums + load(source, t, j)
        mean = sum_lanes(sums) / size
        for j in range(0, size, WIDTH):
            deviation = where(lane_numbers() < float(size - j), load(source, t, j) - mean, 0.0)
            squares = squares + deviation * deviation
        total = sum_lanes(squares)
        # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
        scale = 1.0 / math.sqrt(total / size + epsilon) if total < math.inf else math.nan
        stats[t, 2 * head] = mean
        stats[t, 2 * head + 1] = scale
        for j in range(0, size, WIDTH):
            scaled = (load(source, t, j) - mean) * scale * load(weight, 0, j)
            store(y[:, own], t, j, scaled + load(bias, 0, j) if len(bias) else scaled)


@kernel
def norm(
    tasks: range, y: Out, stats: Out, x: In, weight: In, bias: In, epsilon: float, centered: bool
) -> None:
    for t in tasks:
        _normalize(y, stats, x, weight, bias, t, epsilon, centered)


@subroutine
def _normalize_backward(
    dx: Out, dy: In, x: In, stats: In, weight: In, t: int, centered: bool, add: bool
) -> None:
    size = weight.shape[1]
    for head in range(x.shape[1] // size):
        own = slice(head * size, (head + 1) * size)
        target = dx[:, own]
        upstream = dy[:, own]
        source = x[:, own]
        mean = stats[t, 2 * head]
        scale = stats[t, 2 * head + 1]
        sums = splat(0.0)
        products = splat(0.0)
        for j in range(0, size, WIDTH):
            g = load(upstream, t, j) * load(weight, 0, j)
            sums = sums + g
            products = products + g * (load(source, t, j) - mean)
        shift = sum_lanes(sums) / size if centered else 0.0
        along_x = sum_lanes(products) / size * scale * scale
        for j in range(0, size, WIDTH):
            g = load(upstream, t, j) * load(weight, 0, j)
            term = (g - shift - (load(source, t, j) - mean) * along_x) * scale
            store(target, t, j, load(target, t, j) + term if add else term)


@kernel
def norm_backward_input(
    tasks: range, dx: Out, dy: In, x: In, stats: In, weight: In, centered: bool, accumulate: bool
) -> None:
    for t in tasks:
        _normalize_backward(dx, dy, x, stats, weight, t, centered, accumulate)


@kernel
def sum_tokens(tasks: range, total: Out, dy: In, x: In, stats: In, accumulate: bool) -> None:
    """total (1, D) sums dy over tokens and heads: times the normalized x, unless `stats` is empty."""
    size = total.shape[1]
    for vector in tasks:
        j = vector * WIDTH
        sums = splat(0.0)
        for head in range(dy.shape[1] // size):
            for t in range(len(dy)):
                term = load(dy, t, head * size + j)
                if len(stats):
                    term = term * (load(x, t, head * size + j) - stats[t, 2 * head]) * stats[t, 2 * head + 1]
                sums = sums + term
        store(total, 0, j, load(total, 0, j) + sums if accumulate else sums)


@implements(ops.Norm)
def _norm(node: Node[ops.Norm], y: Array, stats: Array, x: Array, weight: Array, *bias: Array) -> Launch:
    shift = bias[0][None] if bias else x[:0]
    return norm.bind(y, stats, x, weight[None], shift, node.op.epsilon, node.op.centered)


@implements(ops.NormBackwardInput)
def _backward_input(node: Node[ops.NormBackwardInput], *arrays: Array) -> Launch:
    return norm_backward_input.bind(*arrays[:4], arrays[4][None], node.op.centered, node.accumulate)


@implements(ops.NormBackwardWeight)
def _backward_weight(node: Node, dweight: Array, dy: Array, x: Array, stats: Array) -> Launch:
    return sum_tokens.bind(
        dweight[None], dy, x, stats, node.accumulate, tasks=vectors_in_a_row(dweight[None])
    )


@implements(ops.BiasBackward)
def _bias_backward(node: Node, dbias: Array, dy: Array) -> Launch:
    return sum_tokens.bind(dbias[None], dy, dy, dy[:0], node.accumulate, tasks=vectors_in_a_row(dbias[None]))
