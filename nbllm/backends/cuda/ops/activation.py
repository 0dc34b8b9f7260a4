"""Activations, gated or not. Every matrix is (T, C), except that `up` is left out where there is no gate."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import ANY, CHUNKED, are_chunked, bind_pieces, own_piece
from nbllm.backends.cuda.arguments import Int32, Matrix, OutMatrix
from nbllm.backends.cuda.compiler import device, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.reductions import LOG2_E, ONE, ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.registry import every_tensor
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

SILU, GELU, SQUARED_RELU, CLAMP, SOFT_CAP, SIGMOID, SOFTPLUS, CLAMPED_QUICK_GELU, EXP, RELU = map(
    int, ops.Curve
)
GELU_LINEAR = float32(ops.GELU_LINEAR)
GELU_CUBIC = float32(ops.GELU_CUBIC)
QUICK_GELU_SLOPE = float32(ops.QUICK_GELU_SLOPE)
TWO = float32(2)
THREE = float32(3)


@device
def sigmoid(x: Any) -> Any:
    return ptx.reciprocal(ONE + ptx.exp2(-LOG2_E * x))


@device
def soft_cap(x: Any, limit: float) -> Any:
    """Computes limit · tanh(x / limit), as tanh u = 2 · sigmoid(2u) − 1. A limit of zero is none."""
    return (TWO * sigmoid(TWO * x / limit) - ONE) * limit if limit > ZERO else x


@device
def _value_and_slope(x: Any, curve: int, limit: float) -> tuple[Any, Any]:
    if curve == RELU:
        return (ZERO, ZERO) if x < ZERO else (x, ONE)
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
    inner = x
    inner_slope = ONE
    if curve == GELU:
        cubic = x * x * GELU_CUBIC
        inner = x * (cubic + GELU_LINEAR)
        inner_slope = cubic * THREE + GELU_LINEAR
    s = sigmoid(inner)
    return x * s, s * (ONE + x * (ONE - s) * inner_slope)


def _make_kernels(access: Any, known: ops.Curve | None = None) -> tuple[kernel, kernel]:
    """Makes the forward and the backward kernel, for every curve or for one `known` curve."""
    width = access.WIDTH
    known_curve = -1 if known is None else int(known)

    def activation(y: OutMatrix, x: Matrix, up: Matrix, curve: int, limit: float, log_team: Int32) -> None:
        t, j = own_piece(width, log_team)
        if t < y.rows and j < y.columns:
            values = cuda.local.array(width, float32)
            given = access.load(x, t, j)
            ups = access.load(up if up.rows else x, t, j)
            for i in range(width):
                value, _ = _value_and_slope(given[i], curve if known_curve < 0 else known_curve, limit)
                values[i] = value * ups[i] if up.rows else value
            access.store(y, t, j, values)

    def activation_backward(
        dx: OutMatrix,
        dup: OutMatrix,
        dy: Matrix,
        x: Matrix,
        up: Matrix,
        curve: int,
        limit: float,
        log_team: Int32,
    ) -> None:
        t, j = own_piece(width, log_team)
        if t < dx.rows and j < dx.columns:
            of_x = cuda.local.array(width, float32)
            of_up = cuda.local.array(width, float32)
            given = access.load(x, t, j)
            ups = access.load(up if up.rows else x, t, j)
            upstream = access.load(dy, t, j)
            for i in range(width):
                value, slope = _value_and_slope(given[i], curve if known_curve < 0 else known_curve, limit)
                of_x[i] = upstream[i] * slope * ups[i] if up.rows else upstream[i] * slope
                of_up[i] = upstream[i] * value
            access.store(dx, t, j, of_x)
            if up.rows:
                access.store(dup, t, j, of_up)

    variant = access.VARIANT + ("" if known is None else f"_{known.name.lower()}")
    forward = kernel(activation, variant=variant, oldest=access.OLDEST)
    return forward, kernel(activation_backward, variant=variant, oldest=access.OLDEST)


_FOR_ANY = _make_kernels(ANY)
#: Eight copies of every curve would be too long a loop to unroll, so only the common ones go by chunks.
_FOR_CHUNKS = {curve: _make_kernels(CHUNKED, curve) for curve in (ops.Curve.SILU, ops.Curve.GELU)}


def _bind(op: ops.Activation | ops.ActivationBackward, *arrays: CardArray | None) -> Launch:
    by_chunks = op.curve in _FOR_CHUNKS and are_chunked(*arrays)
    forward, backward = _FOR_CHUNKS[op.curve] if by_chunks else _FOR_ANY
    function = forward if isinstance(op, ops.Activation) else backward
    return bind_pieces(function, CHUNKED.WIDTH if by_chunks else 1, *arrays, int(op.curve), op.limit)


@implements(ops.Activation, narrow=every_tensor)
def _activation(
    node: Node[ops.Activation], y: CardArray, x: CardArray, up: CardArray | None = None
) -> Launch:
    return _bind(node.op, y, x, up)


@implements(ops.ActivationBackward, narrow=every_tensor)
def _activation_backward(node: Node[ops.ActivationBackward], *arrays: CardArray) -> Launch:
    if len(node.outputs) == 2:
        return _bind(node.op, *arrays)
    dx, dy, x = arrays
    return _bind(node.op, dx, None, dy, x, None)
