"""Optimizer steps, as sweeps over whole tensors. A block takes THREADS elements at a time."""

import math
from collections.abc import Sequence
from typing import Any

from numpy import float32, int32, int64, uint8, uint16

from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.sweep import AT_A_TIME, Entry, Sweep
from nbllm.backends.cuda.reductions import WARPS, ZERO, block_max, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import BF16, F32, bits_of, bitwise, from_bits, read_float
from nbllm.backends.registry import UPDATED
from nbllm.backends.signatures import Floats, In, Ints, Out, OutFloats, Table
from nbllm.dtypes.rounding import LARGEST_MEAN, LARGEST_VARIANCE, MOMENT_BLOCK
from nbllm.graph import updates
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

assert THREADS == MOMENT_BLOCK

#: The columns of a step's table. The weight's state follows it.
SIZE, DTYPE, STREAM, FIRST, GRADIENT, WEIGHT = range(6)


@device
def _first_element() -> Any:
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x


@cooperative
def add_up(totals: OutFloats, place: int, own: Any, slots: OutFloats) -> None:
    total = block_sum(own, slots)
    if cuda.threadIdx.x == 0 and total != ZERO:
        cuda.atomic.add(totals, place, total)


@device
def _entry(table: Table, key: Ints) -> tuple[Any, ...]:
    """The block's row of the table, its gradient, and its weight for `move`."""
    entry = table[cuda.blockIdx.y]
    first_draw = bitwise.scramble(int64(key[0]) ^ entry[STREAM]) + entry[FIRST]
    weight = entry[WEIGHT], entry[SIZE], entry[DTYPE], first_draw
    return entry, hardware.at_address(entry[GRADIENT], entry[SIZE], float32), weight


@device
def _write_weight(weight: tuple[int, int, int, int], j: int, value: Any) -> None:
    address, size, dtype, first_draw = weight
    if dtype == F32:
        hardware.at_address(address, size, float32)[j] = value
    else:
        rounded = bitwise.round_to_bf16(bits_of(value), bitwise.scramble(first_draw + j))
        hardware.at_address(address, size, uint16)[j] = rounded


@device
def move(weight: tuple[int, int, int, int], j: int, kept: float, change: Any) -> None:
    _write_weight(weight, j, read_float(weight[0], weight[2], j) * kept - change)


@device
def _adam(g: Any, m: Any, v: Any, rates: Floats, constants: tuple[float, ...]) -> tuple[Any, ...]:
    """Returns the new moments, and the weight's change."""
    one_minus_beta1, one_minus_beta2, epsilon = constants
    m = m + (g - m) * one_minus_beta1
    v = v + (g * g - v) * one_minus_beta2
    return m, v, m * (rates[0] * rates[3]) / (math.sqrt(v * rates[4]) + epsilon)


@kernel
def sgd(table: Table, squares: OutFloats, rates: Floats, key: Ints, momentum: float) -> None:
    slots = cuda.shared.array(WARPS, float32)
    entry, gradient, weight = _entry(table, key)
    total = ZERO
    # Without momentum there is no velocity, and the last address is the weight's.
    velocity = hardware.at_address(entry[len(entry) - 1], entry[SIZE], float32)
    for j in range(_first_element(), entry[SIZE], cuda.gridDim.x * THREADS):
        g = direction = gradient[j] * rates[2]
        if momentum > ZERO:
            direction = velocity[j] = velocity[j] * momentum + g
        move(weight, j, rates[1], direction * rates[0])
        total += g * g
    add_up(squares, 0, total, slots)


@kernel
def adamw(
    table: Table,
    squares: OutFloats,
    rates: Floats,
    key: Ints,
    one_minus_beta1: float,
    one_minus_beta2: float,
    epsilon: float,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    entry, gradient, weight = _entry(table, key)
    total = ZERO
    mean = hardware.at_address(entry[WEIGHT + 1], entry[SIZE], float32)
    variance = hardware.at_address(entry[WEIGHT + 2], entry[SIZE], float32)
    constants = one_minus_beta1, one_minus_beta2, epsilon
    size = entry[SIZE]
    loaded = cuda.local.array((4, AT_A_TIME), float32)
    stretch = AT_A_TIME * THREADS
    for first in range(cuda.blockIdx.x * stretch + cuda.threadIdx.x, size, cuda.gridDim.x * stretch):
        for i in range(AT_A_TIME):
            j = min(first + i * THREADS, size - 1)
            loaded[0, i] = gradient[j]
            loaded[1, i] = mean[j]
            loaded[2, i] = variance[j]
        if weight[2] == F32:  # outside the loop, whose loads would otherwise wait for each other
            for i in range(AT_A_TIME):
                loaded[3, i] = read_float(weight[0], F32, min(first + i * THREADS, size - 1))
        else:
            for i in range(AT_A_TIME):
                loaded[3, i] = read_float(weight[0], BF16, min(first + i * THREADS, size - 1))
        for i in range(AT_A_TIME):
            at = first + i * THREADS
            if at < size:
                g = loaded[0, i] * rates[2]
                mean[at], variance[at], change = _adam(g, loaded[1, i], loaded[2, i], rates, constants)
                _write_weight(weight, at, loaded[3, i] * rates[1] - change)
                total += g * g
    add_up(squares, 0, total, slots)


@kernel
def adamw_8bit(
    table: Table,
    squares: OutFloats,
    rates: Floats,
    key: Ints,
    one_minus_beta1: float,
    one_minus_beta2: float,
    epsilon: float,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    entry, gradient, weight = _entry(table, key)
    total = ZERO
    first_draw = weight[3]
    padded = (entry[SIZE] + MOMENT_BLOCK - 1) // MOMENT_BLOCK * MOMENT_BLOCK
    means = hardware.at_address(entry[WEIGHT + 1], padded, uint8)
    variances = hardware.at_address(entry[WEIGHT + 2], padded, uint8)
    floors = hardware.at_address(entry[WEIGHT + 3], padded // MOMENT_BLOCK * 2, int32)
    for j in range(_first_element(), padded, cuda.gridDim.x * THREADS):
        at = j // MOMENT_BLOCK * 2
        m = v = ZERO
        if j < entry[SIZE]:
            g = gradient[j] * rates[2]
            m = from_bits(bitwise.decode_mean(int64(means[j]), int64(floors[at])))
            v = from_bits(bitwise.decode_variance(int64(variances[j]), int64(floors[at + 1])))
            m, v, change = _adam(g, m, v, rates, (one_minus_beta1, one_minus_beta2, epsilon))
            move(weight, j, rates[1], change)
            total += g * g
        noise = bitwise.scramble(entry[FIRST] + j + ~(first_draw - entry[FIRST]))
        m = bitwise.round_moment(bits_of(m), noise)
        v = bitwise.round_moment(bits_of(v), noise >> 16)
        mean_floor = bitwise.floor_below(bits_of(block_max(abs(from_bits(m)), slots)), LARGEST_MEAN)
        variance_floor = bitwise.floor_below(bits_of(block_max(from_bits(v), slots)), LARGEST_VARIANCE)
        means[j] = bitwise.encode_mean(m, mean_floor)
        variances[j] = bitwise.encode_variance(v, variance_floor)
        if cuda.threadIdx.x == 0:
            floors[at] = mean_floor
            floors[at + 1] = variance_floor
    add_up(squares, 0, total, slots)


@kernel
def dot(table: Table, result: OutFloats) -> None:
    slots = cuda.shared.array(WARPS, float32)
    entry = table[cuda.blockIdx.y]
    a = hardware.at_address(entry[1], entry[SIZE], float32)
    b = hardware.at_address(entry[2], entry[SIZE], float32)
    total = ZERO
    for j in range(_first_element(), entry[SIZE], cuda.gridDim.x * THREADS):
        total += a[j] * b[j]
    add_up(result, 0, total, slots)


@kernel
def combine(y: Out, x: In, factors: Floats) -> None:
    for j in range(_first_element(), y.shape[1], cuda.gridDim.x * THREADS):
        y[0, j] = x[0, j] * factors[1] + (y[0, j] * factors[0] if factors[0] != ZERO else ZERO)


def _step(
    function: kernel, node: Node[updates.Update], arrays: Sequence[CardArray], *constants: float
) -> Launch:
    weight, *state, squares, gradient, rates, key = arrays
    op = node.op
    part = weight.flat()[:, op.first : op.first + node.inputs[0].size]
    entry = Entry([gradient], [part, *state], (int(node.outputs[0].dtype), op.stream, op.first))
    return Sweep(function, [entry], (squares, rates, key, *constants))


@implements(updates.Sgd, weight=UPDATED)
def _sgd(node: Node[updates.Sgd], *arrays: CardArray) -> Launch:
    return _step(sgd, node, arrays, node.op.momentum)


@implements(updates.AdamW, weight=UPDATED)
def _adamw(node: Node[updates.AdamW], *arrays: CardArray) -> Launch:
    return _step(adamw, node, arrays, *node.op.constants)


@implements(updates.AdamW8bit, weight=UPDATED)
def _adamw_8bit(node: Node[updates.AdamW8bit], *arrays: CardArray) -> Launch:
    weight, codes, *rest = arrays
    return _step(adamw_8bit, node, (weight, codes[:1], codes[1:], *rest), *node.op.constants)


@implements(updates.Dot)
def _dot(node: Node, total: CardArray, a: CardArray, b: CardArray) -> Launch:
    return Sweep(dot, [Entry([a, b])], (total,))


@implements(updates.Combine)
def _combine(node: Node, y: CardArray, x: CardArray, factors: CardArray) -> Launch:
    return combine.bind_rows(-(-math.prod(y.shape) // THREADS), y.flat(), x.flat(), factors)
