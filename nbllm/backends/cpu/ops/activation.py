"""Activations, gated or not. Every matrix is (T, C), except that `up` is empty where there is no gate."""

from nbllm.backends.cpu.compiler import implements, inline
from nbllm.backends.cpu.simd.vector import Vector, absolute, exp, load, splat, store, where
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Out
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.graph.ops import GELU_CUBIC, GELU_LINEAR, QUICK_GELU_SLOPE
from nbllm.runtime.backend import Launch

SILU, GELU, SQUARED_RELU, CLAMP, SOFT_CAP, SIGMOID, SOFTPLUS, CLAMPED_QUICK_GELU, EXP, RELU = map(
    int, ops.Curve
)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def soft_cap(x: Vector, limit: float) -> Vector:
    """Computes limit · tanh(x / limit), as tanh u = 2 · sigmoid(2u) − 1."""
    return (sigmoid(x * (2 / limit)) * 2.0 - 1.0) * limit


@inline
def _softplus(x: Vector) -> Vector:
    """log(1 + z) = 2 · artanh(u) with u = z / (2 + z), whose series is short for z = exp(−|x|)."""
    z = exp(0.0 - absolute(x))
    u = z / (2.0 + z)
    series = splat(0.0)
    for power in range(15, 0, -2):
        series = series * u * u + 2 / power
    return where(x < 0.0, 0.0, x) + series * u


@inline
def _value_and_slope(x: Vector, curve: int, limit: float) -> tuple[Vector, Vector]:
    if curve == RELU:
        return where(x < 0.0, 0.0, x), where(x < 0.0, 0.0, 1.0)
    if curve == SQUARED_RELU:
        positive = where(x < 0.0, 0.0, x)
        return positive * positive, positive * 2.0
    if curve == CLAMP:
        beyond = splat(limit) < absolute(x)
        return where(beyond, where(x < 0.0, -limit, limit), x), where(beyond, 0.0, 1.0)
    if curve == SOFT_CAP:
        capped = soft_cap(x, limit)
        return capped, 1.0 - capped * capped * (1 / (limit * limit))
    if curve == SIGMOID:
        return sigmoid(x), sigmoid(x) * sigmoid(0.0 - x)
    if curve == SOFTPLUS:
        return _softplus(x), sigmoid(x)
    if curve == EXP:
        return exp(x), exp(x)
    if curve == CLAMPED_QUICK_GELU:
        u = where(splat(limit) < x, limit, x)
        s = sigmoid(u * QUICK_GELU_SLOPE)
        return u * s, where(splat(limit) < x, 0.0, s * (1.0 + u * (1.0 - s) * QUICK_GELU_SLOPE))
    inner = x
    inner_slope = splat(1.0)
    if curve == GELU:
        cubic = x * x * GELU_CUBIC
        inner = x * (cubic + GELU_LINEAR)
        inner_slope = cubic * 3.0 + GELU_LINEAR
    s = sigmoid(inner)
    return x * s, s * (1.0 + x * (1.0 - s) * inner_slope)


@kernel
def activation(tasks: range, y: Out, x: In, up: In, curve: int, limit: float) -> None:
    for t in tasks:
        for j in range(0, y.shape[1], WIDTH):
            value, _ = _value_and_slope(load(x, t, j), curve, limit)
            store(y, t, j, value * load(up, t, j) if len(up) else value)


@kernel
def activation_backward(
    tasks: range, dx: Out, dup: Out, dy: In, x: In, up: In, curve: int, limit: float
) -> None:
    for t in tasks:
        for j in range(0, dy.shape[1], WIDTH):
            value, slope = _value_and_slope(load(x, t, j), curve, limit)
            d = load(dy, t, j)
            store(dx, t, j, d * slope * load(up, t, j) if len(up) else d * slope)
            if len(up):
                store(dup, t, j, d * value)


@implements(ops.Activation)
def _activation(node: Node[ops.Activation], y: Array, x: Array, *up: Array) -> Launch:
    return activation.bind(y, x, *(up or [x[:0]]), int(node.op.curve), node.op.limit)


@implements(ops.ActivationBackward)
def _activation_backward(node: Node[ops.ActivationBackward], *arrays: Array) -> Launch:
    if len(node.outputs) == 1:
        dx, dy, x = arrays
        arrays = dx, dx[:0], dy, x, x[:0]
    return activation_backward.bind(*arrays, int(node.op.curve), node.op.limit)
