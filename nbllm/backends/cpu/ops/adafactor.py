"""Adafactor's step, in three passes over a band of the gradient. Each worker takes a share of the rows."""

import math
from typing import Any

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, inline, kernel
from nbllm.backends.cpu.ops.optimizer import load_weight, move
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.simd.integers import bitwise
from nbllm.backends.cpu.simd.vector import load, splat, store, sum_lanes
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.registry import UPDATED
from nbllm.backends.signatures import Floats, In, Ints, Out, OutBytes, OutFloats
from nbllm.dtypes import Array, Shape
from nbllm.graph.graph import Node
from nbllm.graph.updates import Adafactor
from nbllm.runtime.backend import InTurn, Launch

EPSILON = Adafactor.EPSILON
LEAST_RMS = Adafactor.LEAST_RMS
#: The columns of a worker's row of totals. Each is a sum of squares.
GRADIENT, DIRECTION, WEIGHT = range(3)


@inline
def _rows(count: int, index: int, workers: int) -> range:
    worker: Any = np.int64(index)
    start, stop = share(count, 1, worker, workers)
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
def adafactor(
    weight: OutBytes,
    dtype: int,
    by_row: OutFloats,
    by_column: OutFloats,
    squares: OutFloats,
    gradient: In,
    rates: Floats,
    key: Ints,
    stream: int,
    first: int,
    is_relative: bool,
    column_sums: Out,
    totals: Out,
) -> None:
    rows, columns = gradient.shape
    workers = len(totals)
    for worker in prange(workers):
        for j in range(0, columns, WIDTH):
            store(column_sums, worker, j, splat(0.0))
        total = 0.0
        for i in _rows(rows, worker, workers):
            sums = splat(0.0)
            for j in range(0, columns, WIDTH):
                g = load(gradient, i, j) * rates[2]
                store(column_sums, worker, j, load(column_sums, worker, j) + g * g)
                sums = sums + g * g
            by_row[i] = _blended(by_row[i], sum_lanes(sums) / columns, rates[3])
            total += sum_lanes(sums)
        totals[worker, GRADIENT] = total
    squares[0] += _sum(totals[:, GRADIENT])

    # u = g · (its column's factor) · sqrt(mean_by_row / its row's variance). The factors replace the sums.
    mean_by_row = _sum(by_row) / rows
    factors = column_sums
    for column in range(columns):
        by_column[column] = _blended(by_column[column], _sum(column_sums[:, column]) / rows, rates[3])
        factors[0, column] = rates[2] / math.sqrt(by_column[column])

    for worker in prange(workers):
        of_direction = of_weight = 0.0
        for i in _rows(rows, worker, workers):
            row_factor = math.sqrt(mean_by_row / by_row[i])
            sums = splat(0.0)
            weight_sums = splat(0.0)
            for j in range(0, columns, WIDTH):
                u = load(gradient, i, j) * load(factors, 0, j) * row_factor
                w = load_weight(weight[i : i + 1], dtype, j)
                sums = sums + u * u
                weight_sums = weight_sums + w * w
            of_direction += sum_lanes(sums)
            of_weight += sum_lanes(weight_sums)
        totals[worker, DIRECTION] = of_direction
        totals[worker, WEIGHT] = of_weight

    size = max(math.sqrt(_sum(totals[:, WEIGHT]) / gradient.size), LEAST_RMS) if is_relative else 1.0
    rate = rates[0] * size / max(math.sqrt(_sum(totals[:, DIRECTION]) / gradient.size), 1.0)
    first_draw = bitwise.scramble(key[0] ^ stream) + first
    for worker in prange(workers):
        for i in _rows(rows, worker, workers):
            row_rate = rate * math.sqrt(mean_by_row / by_row[i])
            for j in range(0, columns, WIDTH):
                change = load(gradient, i, j) * load(factors, 0, j) * row_rate
                move(weight[i : i + 1], dtype, j, rates[1], change, first_draw + i * columns)


def _scratch(node: Node[Adafactor], workers: int) -> list[Shape]:
    rows, columns = node.op.matrix_shape(node.outputs[0])
    return [(min(rows, workers), columns), (min(rows, workers), 3)]


@implements(Adafactor, _scratch, weight=UPDATED)
def _adafactor(node: Node[Adafactor], *arrays: Array) -> Launch:
    weight, by_row, by_column, squares, gradient, rates, key, *scratch = arrays
    op = node.op
    columns = by_column.shape[1]
    dtype = int(node.outputs[0].dtype)
    stored = weight.reshape(-1, columns).view(np.uint8)
    gradient = gradient.reshape(-1, columns)
    bands = op.bands(node.outputs[0], node.inputs[0])
    launches = []
    for number, band in enumerate(bands):
        rows = slice(band.start - bands[0].start, band.stop - bands[0].start)
        changed = stored[band.start : band.stop], dtype, by_row[rows], by_column[number], squares
        constants = op.stream, band.start * columns, op.is_relative
        launches.append(adafactor.bind(*changed, gradient[rows], rates, key, *constants, *scratch))
    return InTurn(launches)
