"""Optimizer steps, on tensors laid out as one long row. A task is a share of its blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbllm.backends.cpu.compiler import implements, inline
from nbllm.backends.cpu.gemm.tile import LINE
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.simd.integers import (
    bits_of,
    bitwise,
    from_bits,
    lane_indices,
    load_narrow,
    store_narrow,
)
from nbllm.backends.cpu.simd.vector import (
    Vector,
    absolute,
    load,
    max_lane,
    maximum,
    prefetch,
    splat,
    sqrt,
    store,
    sum_lanes,
    where,
)
from nbllm.backends.cpu.simd.weights import F32, viewed_as
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.registry import UPDATED
from nbllm.backends.signatures import Floats, In, Ints, Out, OutBytes, OutFloats, OutInts, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.dtypes.rounding import LARGEST_MEAN, LARGEST_VARIANCE, MOMENT_BLOCK
from nbllm.graph import updates
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

#: 1 − β₁, 1 − β₂ and ε. float32 holds those far better than the β.
Constants = tuple[float, float, float]
TASK_ELEMENTS = 1024
MOST_TASKS = 1024


@inline
def _blocks(size: int, task: int, tasks: int) -> range:
    start, stop = share(size, MOMENT_BLOCK, task, tasks)
    return range(start, stop, MOMENT_BLOCK)


@inline
def _vectors(start: int, size: int) -> range:
    return range(start, min(start + MOMENT_BLOCK, size), WIDTH)


@kernel
def add_up(tasks: range, total: OutFloats, by_task: Floats) -> None:
    sum_of_tasks = 0.0
    for value in by_task:
        sum_of_tasks += value
    total[0] += sum_of_tasks


@inline
def _flush(moment: Vector) -> Vector:
    """Flushes tiny moments to zero.

    The moments of a rare token decay towards subnormal numbers, which are slow and change nothing.
    """
    return where(absolute(moment) < 1e-34, 0.0, moment)


@inline
def load_weight(weight: OutBytes, dtype: int, j: int) -> Vector:
    if dtype == F32:
        return load(viewed_as(weight, np.float32), 0, j)
    return from_bits(load_narrow(viewed_as(weight, np.uint16), 0, j) << 16)


@inline
def move(weight: OutBytes, dtype: int, j: int, kept: float, change: Vector, first_draw: int) -> None:
    if dtype == F32:
        store(viewed_as(weight, np.float32), 0, j, load_weight(weight, dtype, j) * kept - change)
    else:
        noise = bitwise.scramble(lane_indices() + (first_draw + j))
        moved = load_weight(weight, dtype, j) * kept - change
        store_narrow(viewed_as(weight, np.uint16), 0, j, bitwise.round_to_bf16(bits_of(moved), noise))


@inline
def _adam(g: Vector, m: Vector, v: Vector, rates: Floats, constants: Constants) -> tuple[Vector, ...]:
    """Returns the new moments, and the weight's change."""
    one_minus_beta1, one_minus_beta2, epsilon = constants
    m = _flush(m + (g - m) * one_minus_beta1)
    v = _flush(v + (g * g - v) * one_minus_beta2)
    return m, v, m * (rates[0] * rates[3]) / (sqrt(v * rates[4]) + epsilon)


@kernel
def sgd(
    tasks: range,
    weight: OutBytes,
    dtype: int,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    first: int,
    by_task: OutFloats,
    velocity: Out,
    momentum: float,
) -> None:
    size = gradient.shape[1]
    first_draw = bitwise.scramble(key[0] ^ stream) + first
    for task in tasks:
        total = 0.0
        for start in _blocks(size, task, len(by_task)):
            sums = splat(0.0)
            for j in _vectors(start, size):
                g = direction = load(gradient, 0, j) * rates[2]
                if momentum > 0:
                    direction = _flush(load(velocity, 0, j) * momentum + g)
                    store(velocity, 0, j, direction)
                move(weight, dtype, j, rates[1], direction * rates[0], first_draw)
                sums = sums + g * g
            total += sum_lanes(sums)
        by_task[task] = total


@kernel
def adamw(
    tasks: range,
    weight: OutBytes,
    dtype: int,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    first: int,
    by_task: OutFloats,
    mean: Out,
    variance: Out,
    one_minus_beta1: float,
    one_minus_beta2: float,
    epsilon: float,
) -> None:
    size = gradient.shape[1]
    first_draw = bitwise.scramble(key[0] ^ stream) + first
    for task in tasks:
        total = 0.0
        for start in _blocks(size, task, len(by_task)):
            sums = splat(0.0)
            for j in _vectors(start, size):
                for line in range(j + MOMENT_BLOCK, j + MOMENT_BLOCK + WIDTH, LINE):
                    prefetch(gradient, 0, line)
                    prefetch(mean, 0, line)
                    prefetch(variance, 0, line)
                    prefetch(weight, 0, line * (4 if dtype == F32 else 2))
                g = load(gradient, 0, j) * rates[2]
                m = load(mean, 0, j)
                v = load(variance, 0, j)
                m, v, change = _adam(g, m, v, rates, (one_minus_beta1, one_minus_beta2, epsilon))
                store(mean, 0, j, m)
                store(variance, 0, j, v)
                move(weight, dtype, j, rates[1], change, first_draw)
                sums = sums + g * g
            total += sum_lanes(sums)
        by_task[task] = total


@inline
def _floor(peaks: Vector, largest_code: int) -> Any:
    return bitwise.floor_below(np.int64(np.float32(max_lane(peaks)).view(np.uint32)), largest_code)


@kernel
def adamw_8bit(
    tasks: range,
    worker: int,
    weight: OutBytes,
    dtype: int,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    first: int,
    by_task: OutFloats,
    codes: OutBytes,
    floors: OutInts,
    rounded: Scratch,
    one_minus_beta1: float,
    one_minus_beta2: float,
    epsilon: float,
) -> None:
    """Takes an AdamW step with 8-bit moments.

    A block's new moments wait in `rounded` until their floors are known.
    """
    size = gradient.shape[1]
    first_draw = bitwise.scramble(key[0] ^ stream) + first
    for task in tasks:
        total = 0.0
        waiting = rounded[worker]
        for start in _blocks(size, task, len(by_task)):
            at = start // MOMENT_BLOCK * 2
            sums = mean_peaks = variance_peaks = splat(0.0)
            for j in _vectors(start, size):
                g = load(gradient, 0, j) * rates[2]
                m = from_bits(bitwise.decode_mean(load_narrow(codes, 0, j), floors[at]))
                v = from_bits(bitwise.decode_variance(load_narrow(codes, 1, j), floors[at + 1]))
                m, v, change = _adam(g, m, v, rates, (one_minus_beta1, one_minus_beta2, epsilon))
                move(weight, dtype, j, rates[1], change, first_draw)
                noise = bitwise.scramble(lane_indices() + (first + j + ~(first_draw - first)))
                m = from_bits(bitwise.round_moment(bits_of(m), noise))
                v = from_bits(bitwise.round_moment(bits_of(v), noise >> 16))
                store(waiting, 0, j - start, m)
                store(waiting, 1, j - start, v)
                mean_peaks = maximum(absolute(m), mean_peaks)
                variance_peaks = maximum(v, variance_peaks)
                sums = sums + g * g
            total += sum_lanes(sums)
            floors[at] = _floor(mean_peaks, LARGEST_MEAN)
            floors[at + 1] = _floor(variance_peaks, LARGEST_VARIANCE)
            for j in _vectors(start, size):
                m = bits_of(load(waiting, 0, j - start))
                v = bits_of(load(waiting, 1, j - start))
                store_narrow(codes, 0, j, bitwise.encode_mean(m, floors[at]))
                store_narrow(codes, 1, j, bitwise.encode_variance(v, floors[at + 1]))
        by_task[task] = total


@kernel
def dot(tasks: range, a: In, b: In, by_task: OutFloats) -> None:
    for task in tasks:
        total = 0.0
        for start in _blocks(a.shape[1], task, len(by_task)):
            sums = splat(0.0)
            for j in _vectors(start, a.shape[1]):
                sums = sums + load(a, 0, j) * load(b, 0, j)
            total += sum_lanes(sums)
        by_task[task] = total


@kernel
def combine(tasks: range, y: Out, x: In, factors: Floats) -> None:
    for block in tasks:
        for j in _vectors(block * MOMENT_BLOCK, y.shape[1]):
            kept = load(y, 0, j) * factors[0] if factors[0] else splat(0.0)
            store(y, 0, j, kept + load(x, 0, j) * factors[1])


def _tasks(size: int) -> int:
    """The count does not depend on the threads, so neither does a sum over the tasks."""
    return min(MOST_TASKS, -(-size // TASK_ELEMENTS))


def _by_task(node: Node, _: int) -> list[Shape]:
    return [(_tasks(node.inputs[0].size),)]


def _flat(array: Array) -> Array:
    return array.reshape(1, -1)


def _bind_step(step: kernel, node: Node[updates.Update], arrays: Sequence[Array], *own: Any) -> Launch:
    """Binds a step to the arguments that every step begins with, and then to its `own`."""
    squares, gradient, rates, key, by_task = arrays[len(node.outputs) - 1 :][:5]
    op = node.op
    weight = _flat(arrays[0])[:, op.first :][:, : gradient.size].view(np.uint8)
    common = weight, int(node.outputs[0].dtype), _flat(gradient), rates, key, op.stream, op.first, by_task
    return in_turn([step.bind(*common, *own, tasks=len(by_task)), add_up.bind(squares, by_task, tasks=1)])


@implements(updates.Sgd, _by_task, weight=UPDATED)
def _sgd(node: Node[updates.Sgd], *arrays: Array) -> Launch:
    # Without momentum there is no velocity, and any other array stands in for it.
    return _bind_step(sgd, node, arrays, _flat(arrays[1]), node.op.momentum)


@implements(updates.AdamW, _by_task, weight=UPDATED)
def _adamw(node: Node[updates.AdamW], *arrays: Array) -> Launch:
    return _bind_step(adamw, node, arrays, _flat(arrays[1]), _flat(arrays[2]), *node.op.constants)


def _8bit_scratch(node: Node, workers: int) -> list[Shape]:
    return [*_by_task(node, workers), (workers, 2, MOMENT_BLOCK)]


@implements(updates.AdamW8bit, _8bit_scratch, weight=UPDATED)
def _adamw_8bit(node: Node[updates.AdamW8bit], *arrays: Array) -> Launch:
    return _bind_step(adamw_8bit, node, arrays, arrays[1], arrays[2], arrays[-1], *node.op.constants)


@implements(updates.Dot, _by_task)
def _dot(node: Node, total: Array, a: Array, b: Array, by_task: Array) -> Launch:
    products = dot.bind(_flat(a), _flat(b), by_task, tasks=len(by_task))
    return in_turn([products, add_up.bind(total, by_task, tasks=1)])


@implements(updates.Combine)
def _combine(node: Node, y: Array, x: Array, factors: Array) -> Launch:
    return combine.bind(_flat(y), _flat(x), factors, tasks=-(-y.size // MOMENT_BLOCK))
