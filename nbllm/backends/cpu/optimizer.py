"""Optimizer steps. Each also adds Σg² to `squares`, which shows a non-finite gradient for free."""

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, inline, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import Vector, absolute, load, splat, sqrt, store, sum_lanes, where
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@inline
def _flush(moment: Vector) -> Vector:
    """The moments of a rare token decay towards subnormal numbers, which are slow and change nothing."""
    return where(absolute(moment) < 1e-34, 0.0, moment)


@inline
def _add_up(squares: OutFloats, row_squares: OutFloats) -> None:
    total = 0.0
    for value in row_squares:
        total += value
    squares[0] += total


@kernel
def adamw(
    weight: Out,
    mean: Out,
    variance: Out,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    row_squares: OutFloats,
    new_mean: float,
    new_variance: float,
    epsilon: float,
) -> None:
    """`new_mean` is 1 − β₁ and `new_variance` is 1 − β₂: float32 holds those far better than the β."""
    step_size, kept, unbias_variance = rates[0] * rates[2], rates[1], rates[3]
    for i in prange(weight.shape[0]):
        total = splat(0.0)
        for j in range(0, weight.shape[1], WIDTH):
            g, m, v = load(gradient, i, j), load(mean, i, j), load(variance, i, j)
            m, v = _flush(m + (g - m) * new_mean), _flush(v + (g * g - v) * new_variance)
            store(mean, i, j, m)
            store(variance, i, j, v)
            store(
                weight,
                i,
                j,
                load(weight, i, j) * kept - m * step_size / (sqrt(v * unbias_variance) + epsilon),
            )
            total = total + g * g
        row_squares[i] = sum_lanes(total)
    _add_up(squares, row_squares)


@kernel
def sgd(weight: Out, squares: OutFloats, gradient: In, rates: Floats, row_squares: OutFloats) -> None:
    learning_rate, kept = rates[0], rates[1]
    for i in prange(weight.shape[0]):
        total = splat(0.0)
        for j in range(0, weight.shape[1], WIDTH):
            g = load(gradient, i, j)
            store(weight, i, j, load(weight, i, j) * kept - g * learning_rate)
            total = total + g * g
        row_squares[i] = sum_lanes(total)
    _add_up(squares, row_squares)


def _row_squares(node: Node, _: int) -> list[Shape]:
    return [node.outputs[0].shape[:-1] or (1,)]


@implements(ops.AdamW, _row_squares)
def _adamw(node: Node[ops.AdamW], *arrays: Array) -> Launch:
    weight, mean, variance, squares, gradient, rates, row_squares = arrays
    weight, mean, variance, gradient = np.atleast_2d(weight, mean, variance, gradient)
    constants = 1 - node.op.beta1, 1 - node.op.beta2, node.op.epsilon
    return adamw.bind(weight, mean, variance, squares, gradient, rates, row_squares, *constants)


@implements(ops.Sgd, _row_squares)
def _sgd(node: Node, weight: Array, squares: Array, gradient: Array, rates: Array, rows: Array) -> Launch:
    return sgd.bind(np.atleast_2d(weight), squares, np.atleast_2d(gradient), rates, rows)
