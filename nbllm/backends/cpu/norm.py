"""RMSNorm. x, y and their gradients are (T, C); weight is (1, C) and scale is (T)."""

import math

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import load, splat, store, sum_lanes
from nbllm.backends.signatures import Floats, In, Out, OutFloats
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def rms_norm(y: Out, scale: OutFloats, x: In, weight: In, epsilon: float) -> None:
    tokens, channels = x.shape
    for t in prange(tokens):
        squares = splat(0.0)
        for j in range(0, channels, WIDTH):
            squares = squares + load(x, t, j) * load(x, t, j)
        total = sum_lanes(squares)
        # An overflow must surface as NaN. Its inverse is zero, which would pass for a result.
        inverse = 1.0 / math.sqrt(total / channels + epsilon) if total < math.inf else math.nan
        scale[t] = inverse
        for j in range(0, channels, WIDTH):
            store(y, t, j, load(x, t, j) * inverse * load(weight, 0, j))


@kernel
def rms_norm_backward_input(dx: Out, dy: In, x: In, scale: Floats, weight: In, accumulate: bool) -> None:
    tokens, channels = x.shape
    for t in prange(tokens):
        inverse, products = scale[t], splat(0.0)
        for j in range(0, channels, WIDTH):
            products = products + load(dy, t, j) * load(weight, 0, j) * load(x, t, j)
        along_x = sum_lanes(products) / channels * inverse * inverse
        for j in range(0, channels, WIDTH):
            term = (load(dy, t, j) * load(weight, 0, j) - load(x, t, j) * along_x) * inverse
            store(dx, t, j, load(dx, t, j) + term if accumulate else term)


@kernel
def rms_norm_backward_weight(dweight: Out, dy: In, x: In, scale: Floats, accumulate: bool) -> None:
    tokens, channels = x.shape
    for vector in prange((channels + WIDTH - 1) // WIDTH):
        j = np.int64(vector) * WIDTH
        total = splat(0.0)
        for t in range(tokens):
            total = total + load(dy, t, j) * load(x, t, j) * scale[t]
        store(dweight, 0, j, load(dweight, 0, j) + total if accumulate else total)


@implements(ops.RmsNorm)
def _rms_norm(node: Node[ops.RmsNorm], y: Array, scale: Array, x: Array, weight: Array) -> Launch:
    return rms_norm.bind(y, scale, x, weight[None], node.op.epsilon)


@implements(ops.RmsNormBackwardInput)
def _backward_input(node: Node, dx: Array, dy: Array, x: Array, scale: Array, weight: Array) -> Launch:
    return rms_norm_backward_input.bind(dx, dy, x, scale, weight[None], node.accumulate)


@implements(ops.RmsNormBackwardWeight)
def _backward_weight(node: Node, dweight: Array, dy: Array, x: Array, scale: Array) -> Launch:
    return rms_norm_backward_weight.bind(dweight[None], dy, x, scale, node.accumulate)
