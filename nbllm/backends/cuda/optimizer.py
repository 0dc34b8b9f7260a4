"""Optimizer steps, on tensors laid out as one long row. A block takes THREADS elements at a time."""

import math
from collections.abc import Sequence
from typing import Any

from numpy import float32, int64, uint16, uint32

from nbllm.backends.cuda.compiler import THREADS, device, hardware, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import WARPS, ZERO, block_max, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F32, decode
from nbllm.backends.registry import UPDATED
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import Floats, In, Ints, Out, OutBytes, OutFloats, OutInts
from nbllm.dtypes import rounding
from nbllm.dtypes.rounding import LARGEST_MEAN, LARGEST_VARIANCE, MOMENT_BLOCK
from nbllm.graph import updates
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

assert THREADS == MOMENT_BLOCK

bitwise = compiled_copy(rounding, device)


@device
def _first_element() -> Any:
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x


@device
def _add_up(squares: OutFloats, own: Any, slots: OutFloats) -> None:
    total = block_sum(own, slots)
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(squares, 0, total)


@device
def _bits_of(value: Any) -> Any:
    return int64(float32(value).view(uint32))


@device
def _from_bits(bits: Any) -> Any:
    return uint32(bits).view(float32)


@device
def _move(weight: OutBytes, dtype: int, j: int, kept: float, change: Any, first_draw: int) -> None:
    if dtype == F32:
        floats = hardware.row_as(weight, 0, float32)
        floats[j] = floats[j] * kept - change
    else:
        halves = hardware.row_as(weight, 0, uint16)
        moved = decode.decode_bf16(halves[j]) * kept - change
        halves[j] = bitwise.round_to_bf16(_bits_of(moved), bitwise.scramble(first_draw + j))


@device
def _adam(g: Any, m: Any, v: Any, rates: Floats, constants: tuple[float, ...]) -> tuple[Any, ...]:
    """The new moments, and the weight's change."""
    new_mean, new_variance, epsilon = constants
    m, v = m + (g - m) * new_mean, v + (g * g - v) * new_variance
    return m, v, m * (rates[0] * rates[3]) / (math.sqrt(v * rates[4]) + epsilon)


@kernel
def sgd(
    weight: OutBytes,
    dtype: int,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    velocity: Out,
    momentum: float,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    total, first_draw = ZERO, bitwise.scramble(int64(key[0]) ^ stream)
    for j in range(_first_element(), gradient.shape[1], cuda.gridDim.x * THREADS):
        g = direction = gradient[0, j] * rates[2]
        if momentum > ZERO:
            direction = velocity[0, j] = velocity[0, j] * momentum + g
        _move(weight, dtype, j, rates[1], direction * rates[0], first_draw)
        total += g * g
    _add_up(squares, total, slots)


@kernel
def adamw(
    weight: OutBytes,
    dtype: int,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    mean: Out,
    variance: Out,
    new_mean: float,
    new_variance: float,
    epsilon: float,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    total, first_draw = ZERO, bitwise.scramble(int64(key[0]) ^ stream)
    for j in range(_first_element(), gradient.shape[1], cuda.gridDim.x * THREADS):
        g = gradient[0, j] * rates[2]
        m, v, change = _adam(g, mean[0, j], variance[0, j], rates, (new_mean, new_variance, epsilon))
        _move(weight, dtype, j, rates[1], change, first_draw)
        mean[0, j], variance[0, j] = m, v
        total += g * g
    _add_up(squares, total, slots)


@kernel
def adamw_8bit(
    weight: OutBytes,
    dtype: int,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    codes: OutBytes,
    floors: OutInts,
    new_mean: float,
    new_variance: float,
    epsilon: float,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    total, first_draw = ZERO, bitwise.scramble(int64(key[0]) ^ stream)
    for j in range(_first_element(), codes.shape[1], cuda.gridDim.x * THREADS):
        at, m, v = j // MOMENT_BLOCK * 2, ZERO, ZERO
        if j < gradient.shape[1]:
            g = gradient[0, j] * rates[2]
            m = _from_bits(bitwise.decode_mean(int64(codes[0, j]), int64(floors[at])))
            v = _from_bits(bitwise.decode_variance(int64(codes[1, j]), int64(floors[at + 1])))
            m, v, change = _adam(g, m, v, rates, (new_mean, new_variance, epsilon))
            _move(weight, dtype, j, rates[1], change, first_draw)
            total += g * g
        noise = bitwise.scramble(j + ~first_draw)
        m, v = bitwise.round_moment(_bits_of(m), noise), bitwise.round_moment(_bits_of(v), noise >> 16)
        mean_floor = bitwise.floor_below(_bits_of(block_max(abs(_from_bits(m)), slots)), LARGEST_MEAN)
        variance_floor = bitwise.floor_below(_bits_of(block_max(_from_bits(v), slots)), LARGEST_VARIANCE)
        codes[0, j], codes[1, j] = (
            bitwise.encode_mean(m, mean_floor),
            bitwise.encode_variance(v, variance_floor),
        )
        if cuda.threadIdx.x == 0:
            floors[at], floors[at + 1] = mean_floor, variance_floor
    _add_up(squares, total, slots)


@kernel
def dot(result: OutFloats, a: In, b: In) -> None:
    slots = cuda.shared.array(WARPS, float32)
    total = ZERO
    for j in range(_first_element(), a.shape[1], cuda.gridDim.x * THREADS):
        total += a[0, j] * b[0, j]
    _add_up(result, total, slots)


@kernel
def combine(y: Out, x: In, factors: Floats) -> None:
    for j in range(_first_element(), y.shape[1], cuda.gridDim.x * THREADS):
        y[0, j] = x[0, j] * factors[1] + (y[0, j] * factors[0] if factors[0] != ZERO else ZERO)


def _common(node: Node[updates.Update], arrays: Sequence[CardArray]) -> tuple[Any, ...]:
    """The number of blocks, and the arguments that every step begins with."""
    weight, dtype = arrays[0].flat().as_bytes(), int(node.outputs[0].dtype)
    squares, gradient, rates, key = arrays[-4:]
    return _blocks(gradient), weight, dtype, squares, gradient.flat(), rates, key, node.op.stream


def _blocks(array: CardArray) -> int:
    return -(-math.prod(array.shape) // THREADS)


@implements(updates.Sgd, weight=UPDATED)
def _sgd(node: Node[updates.Sgd], *arrays: CardArray) -> Launch:
    # Without momentum there is no velocity, and any other array stands in for it.
    return sgd.bind_rows(*_common(node, arrays), arrays[1].flat(), node.op.momentum)


@implements(updates.AdamW, weight=UPDATED)
def _adamw(node: Node[updates.AdamW], *arrays: CardArray) -> Launch:
    return adamw.bind_rows(*_common(node, arrays), arrays[1].flat(), arrays[2].flat(), *node.op.constants)


@implements(updates.AdamW8bit, weight=UPDATED)
def _adamw_8bit(node: Node[updates.AdamW8bit], *arrays: CardArray) -> Launch:
    return adamw_8bit.bind_rows(*_common(node, arrays), arrays[1], arrays[2], *node.op.constants)


@implements(updates.Dot)
def _dot(node: Node, total: CardArray, a: CardArray, b: CardArray) -> Launch:
    return dot.bind_rows(_blocks(a), total, a.flat(), b.flat())


@implements(updates.Combine)
def _combine(node: Node, y: CardArray, x: CardArray, factors: CardArray) -> Launch:
    return combine.bind_rows(_blocks(y), y.flat(), x.flat(), factors)
