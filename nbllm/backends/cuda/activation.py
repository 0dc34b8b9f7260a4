"""Activations, gated or not. Every matrix is (T, C), except that `up` is empty where there is no gate."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ONE, ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import In, Out
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

SILU, GELU, SQUARED_RELU, CLAMP, SOFT_CAP, SIGMOID, SOFTPLUS, CLAMPED_QUICK_GELU, EXP = map(int, ops.Curve)
GELU_LINEAR, GELU_CUBIC = float32(ops.GELU_LINEAR), float32(ops.GELU_CUBIC)
QUICK_GELU_SLOPE = float32(ops.QUICK_GELU_SLOPE)
SATURATED, TWO, THREE = float32(-80), float32(2), float32(3)


@device
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + math.exp(-(SATURATED if x < SATURATED else x)))


@device
def soft_cap(x: Any, limit: float) -> Any:
    """tanh u = 2 · sigmoid(2u) − 1. A limit of zero is none."""
    return (TWO * sigmoid(TWO * x / limit) - ONE) * limit if limit > ZERO else x


@device
def _value_and_slope(x: Any, curve: int, limit: float) -> tuple[Any, Any]:
    if curve == SQUARED_RELU:
        positive = ZERO if x < ZERO else x
        return positive * positive, positive + positive
    if curve == CLAMP:
        return (-limit if x < ZERO else limit, ZERO) if abs(x) > limit else (x, ONE)
    if curve == SOFT_CAP:
        capped = soft_cap(x, limit)
        return capped, ONE - capped * capped / (limit * limit)
    if curve == SIGMOID:
        return sigmoid(x), sigmoid(x) * sigmoid(-x)
    if curve == SOFTPLUS:
        return (ZERO if x < ZERO else x) + math.log1p(math.exp(-abs(x))), sigmoid(x)
    if curve == EXP:
        return math.exp(x), math.exp(x)
    if curve == CLAMPED_QUICK_GELU:
        u = limit if x > limit else x
        s = sigmoid(u * QUICK_GELU_SLOPE)
        return u * s, ZERO if x > limit else s * (ONE + u * (ONE - s) * QUICK_GELU_SLOPE)
    inner, inner_slope = x, ONE
    if curve == GELU:
        cubic = x * x * GELU_CUBIC
        inner, inner_slope = x * (cubic + GELU_LINEAR), cubic * THREE + GELU_LINEAR
    s = sigmoid(inner)
    return x * s, s * (ONE + x * (ONE - s) * inner_slope)


@kernel
def activation(y: Out, x: In, up: In, curve: int, limit: float) -> None:
    for t in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            value, _ = _value_and_slope(x[t, j], curve, limit)
            y[t, j] = value * up[t, j] if len(up) else value


@kernel
def activation_backward(dx: Out, dup: Out, dy: In, x: In, up: In, curve: int, limit: float) -> None:
    for t in range(cuda.blockIdx.x, dy.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, dy.shape[1], THREADS):
            (value, slope), d = _value_and_slope(x[t, j], curve, limit), dy[t, j]
            dx[t, j] = d * slope * up[t, j] if len(up) else d * slope
            if len(up):
                dup[t, j] = d * value


@implements(ops.Activation)
def _activation(node: Node[ops.Activation], y: CardArray, x: CardArray, *up: CardArray) -> Launch:
    return activation.bind_rows(y.rows, y, x, *(up or [x[:0]]), int(node.op.curve), node.op.limit)


@implements(ops.ActivationBackward)
def _activation_backward(node: Node[ops.ActivationBackward], *arrays: CardArray) -> Launch:
    if len(node.outputs) == 1:
        dx, dy, x = arrays
        arrays = dx, dx[:0], dy, x, x[:0]
    return activation_backward.bind_rows(arrays[0].rows, *arrays, int(node.op.curve), node.op.limit)
