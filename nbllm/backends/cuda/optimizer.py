"""Optimizer steps. Each also adds Σg² to `squares`, which shows a non-finite gradient for free."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import WARPS, ZERO, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@device
def _add_up(squares: OutFloats, own: Any, slots: OutFloats) -> None:
    total = block_sum(own, slots)
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(squares, 0, total)


@kernel
def adamw(
    weight: Out,
    mean: Out,
    variance: Out,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    new_mean: float,
    new_variance: float,
    epsilon: float,
) -> None:
    """`new_mean` is 1 − β₁ and `new_variance` is 1 − β₂."""
    slots = cuda.shared.array(WARPS, float32)
    step_size, kept, unbias_variance, total = rates[0] * rates[2], rates[1], rates[3], ZERO
    for i in range(cuda.blockIdx.x, weight.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, weight.shape[1], THREADS):
            w, m, v, g = (
                weight[i, j],
                mean[i, j],
                variance[i, j],
                gradient[i, j],
            )  # all loads before any store
            m, v = m + (g - m) * new_mean, v + (g * g - v) * new_variance
            mean[i, j], variance[i, j] = m, v
            weight[i, j] = w * kept - m * step_size / (math.sqrt(v * unbias_variance) + epsilon)
            total += g * g
    _add_up(squares, total, slots)


@kernel
def sgd(weight: Out, squares: OutFloats, gradient: In, rates: Floats) -> None:
    slots = cuda.shared.array(WARPS, float32)
    learning_rate, kept, total = rates[0], rates[1], ZERO
    for i in range(cuda.blockIdx.x, weight.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, weight.shape[1], THREADS):
            g = gradient[i, j]
            weight[i, j] = weight[i, j] * kept - g * learning_rate
            total += g * g
    _add_up(squares, total, slots)


@implements(ops.AdamW)
def _adamw(node: Node[ops.AdamW], *arrays: CardArray) -> Launch:
    *updated, squares, gradient, rates = arrays
    matrices, constants = (
        [each.as_matrix() for each in updated],
        (1 - node.op.beta1, 1 - node.op.beta2, node.op.epsilon),
    )
    return adamw.bind_rows(gradient.rows, *matrices, squares, gradient.as_matrix(), rates, *constants)


@implements(ops.Sgd)
def _sgd(node: Node, weight: CardArray, squares: CardArray, gradient: CardArray, rates: CardArray) -> Launch:
    return sgd.bind_rows(gradient.rows, weight.as_matrix(), squares, gradient.as_matrix(), rates)
