"""Adafactor's step, in three passes over a band of the gradient. A task is a share of the rows."""

import math
from typing import Any

import numpy as np

from nbllm.backends.cpu.compiler import implements, inline
from nbllm.backends.cpu.ops.optimizer import load_weight, move
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.simd.integers import bitwise
from nbllm.backends.cpu.simd.vector import load, splat, store, sum_lanes
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.registry import UPDATED
from nbllm.backends.signatures import Floats, In, Ints, Out, OutBytes, OutFloats
from nbllm.dtypes import Array, Shape
from nbllm.graph.graph import Node
from nbllm.graph.updates import Adafactor
from nbllm.runtime.backend import Launch

EPSILON = Adafactor.EPSILON
LEAST_RMS = Adafactor.LEAST_RMS
#: The columns of a task's row of totals. Each is a sum of squares.
GRADIENT, DIRECTION, WEIGHT = range(3)
TASKS_PER_WORKER = 4


@inline
def _rows(count: int, task: int, tasks: int) -> range:
    start, stop = share(count, 1, task, tasks)
    return range(start, stop)


@inline
def _sum(values: Any) -> float:
    total = 0.0
    for value in values:
        total += value
    return total


@inline
def _blended(variance: float, mean_square: float, share_of_new: float) -> float:
    return variance * (1 - share_of_new) + (mean_square + EPSILON) * share_of_new


@kernel
def update_rows(
    tasks: range, totals: Out, column_sums: Out, by_row: OutFloats, gradient: In, rates: Floats
) -> None:
    rows, columns = gradient.shape
    for task in tasks:
        for j in range(0, columns, WIDTH):
            store(column_sums, task, j, splat(0.0))
        total = 0.0
        for i in _rows(rows, task, len(totals)):
            sums = splat(0.0)
            for j in range(0, columns, WIDTH):
                g = load(gradient, i, j) * rates[2]
                store(column_sums, task, j, load(column_sums, task, j) + g * g)
                sums = sums + g * g
            by_row[i] = _blended(by_row[i], sum_lanes(sums) / columns, rates[3])
            total += sum_lanes(sums)
        totals[task, GRADIENT] = total


@kernel
def update_columns(
    tasks: range, by_column: OutFloats, column_sums: Out, by_row: Floats, rates: Floats
) -> None:
    """Leaves each column's factor in the first row of `column_sums`.

    The direction is u = g · (its column's factor) / sqrt(its row's variance).
    """
    mean_by_row = _sum(by_row) / len(by_row)
    for column in tasks:
        mean_square = _sum(column_sums[:, column]) / len(by_row)
        by_column[column] = _blended(by_column[column], mean_square, rates[3])
        column_sums[0, column] = rates[2] * math.sqrt(mean_by_row / by_column[column])


@kernel
def measure_direction(
    tasks: range, totals: Out, weight: OutBytes, dtype: int, gradient: In, factors: In, by_row: Floats
) -> None:
    for task in tasks:
        of_direction = of_weight = 0.0
        for i in _rows(len(gradient), task, len(totals)):
            row_factor = 1 / math.sqrt(by_row[i])
            sums = splat(0.0)
            weight_sums = splat(0.0)
            for j in range(0, gradient.shape[1], WIDTH):
                u = load(gradient, i, j) * load(factors, 0, j) * row_factor
                w = load_weight(weight[i : i + 1], dtype, j)
                sums = sums + u * u
                weight_sums = weight_sums + w * w
            of_direction += sum_lanes(sums)
            of_weight += sum_lanes(weight_sums)
        totals[task, DIRECTION] = of_direction
        totals[task, WEIGHT] = of_weight


@kernel
def move_weight(
    tasks: range,
    weight: OutBytes,
    dtype: int,
    gradient: In,
    factors: In,
    by_row: Floats,
    squares: OutFloats,
    totals: In,
    rates: Floats,
    key: Ints,
    stream: int,
    first: int,
    is_relative: bool,
) -> None:
    columns = gradient.shape[1]
    if tasks.start == 0:
        squares[0] += _sum(totals[:, GRADIENT])
    size = max(math.sqrt(_sum(totals[:, WEIGHT]) / gradient.size), LEAST_RMS) if is_relative else 1.0
    rate = rates[0] * size / max(math.sqrt(_sum(totals[:, DIRECTION]) / gradient.size), 1.0)
    first_draw = bitwise.scramble(key[0] ^ stream) + first
    for i in tasks:
        row_rate = rate / math.sqrt(by_row[i])
        for j in range(0, columns, WIDTH):
            change = load(gradient, i, j) * load(factors, 0, j) * row_rate
            move(weight[i : i + 1], dtype, j, rates[1], change, first_draw + i * columns)


def _scratch(node: Node[Adafactor], workers: int) -> list[Shape]:
    rows, columns = node.op.matrix_shape(node.outputs[0])
    tasks = min(rows, TASKS_PER_WORKER * workers)
    return [(tasks, columns), (tasks, 3)]


@implements(Adafactor, _scratch, weight=UPDATED)
def _adafactor(node: Node[Adafactor], *arrays: Array) -> Launch:
    weight, by_row, by_column, squares, gradient, rates, key, column_sums, totals = arrays
    op = node.op
    columns = by_column.shape[1]
    dtype = int(node.outputs[0].dtype)
    stored = weight.reshape(-1, columns).view(np.uint8)
    gradient = gradient.reshape(-1, columns)
    bands = op.bands(node.outputs[0], node.inputs[0])
    launches = []
    for number, band in enumerate(bands):
        rows = slice(band.start - bands[0].start, band.stop - bands[0].start)
        given = stored[band.start : band.stop], dtype, gradient[rows], column_sums, by_row[rows]
        constants = op.stream, band.start * columns, op.is_relative
        launches += [
            update_rows.bind(totals, column_sums, by_row[rows], gradient[rows], rates),
            update_columns.bind(by_column[number], column_sums, by_row[rows], rates),
            measure_direction.bind(totals, *given),
            move_weight.bind(*given, squares, totals, rates, key, *constants),
        ]
    return in_turn(launches)
