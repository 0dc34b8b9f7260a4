"""Adafactor's step on a band of a matrix. Each kernel needs the sums of all the blocks before it."""

import math
from typing import Any

from numpy import float32, int64

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.ops.optimizer import add_up, move
from nbllm.backends.cuda.reductions import ONE, WARPS, ZERO, block_sum, larger
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import bitwise, read_one
from nbllm.backends.registry import UPDATED
from nbllm.backends.signatures import Bytes, Floats, In, Ints, OutBytes, OutFloats
from nbllm.graph.graph import Node
from nbllm.graph.updates import Adafactor
from nbllm.runtime.backend import InTurn, Launch

EPSILON = float32(Adafactor.EPSILON)
LEAST_RMS = float32(Adafactor.LEAST_RMS)
#: The places in `totals`: the sum of the rows' variances, and the sums of the squares of u and of the weight.
BY_ROW, DIRECTION, WEIGHT = range(3)
#: A thread sums a column over this many rows.
STRIP_ROWS = 64


@kernel
def adafactor_decay(by_column: OutFloats, totals: OutFloats, rates: Floats) -> None:
    first = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if first < len(totals):
        totals[first] = ZERO
    for j in range(first, len(by_column), cuda.gridDim.x * THREADS):
        by_column[j] = by_column[j] * (ONE - rates[3]) + EPSILON * rates[3]


@kernel
def adafactor_columns(by_column: OutFloats, gradient: In, rates: Floats) -> None:
    """Adds each strip's share to the columns' variances. The grid's second axis is the strips."""
    rows = len(gradient)
    j = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    top = cuda.blockIdx.y * STRIP_ROWS
    if j < len(by_column):
        total = ZERO
        for i in range(top, min(top + STRIP_ROWS, rows)):
            g = gradient[i, j] * rates[2]
            total += g * g
        cuda.atomic.add(by_column, j, total / float32(rows) * rates[3])


@kernel
def adafactor_rows(
    by_row: OutFloats, totals: OutFloats, squares: OutFloats, gradient: In, rates: Floats
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    columns = gradient.shape[1]
    of_gradient = of_variances = ZERO
    for i in range(cuda.blockIdx.x, len(gradient), cuda.gridDim.x):
        total = ZERO
        for j in range(cuda.threadIdx.x, columns, THREADS):
            g = gradient[i, j] * rates[2]
            total += g * g
        total = block_sum(total, slots)
        if cuda.threadIdx.x == 0:
            by_row[i] = by_row[i] * (ONE - rates[3]) + (total / float32(columns) + EPSILON) * rates[3]
            of_gradient = of_gradient + total
            of_variances = of_variances + by_row[i]
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(squares, 0, of_gradient)
        cuda.atomic.add(totals, BY_ROW, of_variances)


@device
def _row_factor(by_row: Floats, totals: Floats, i: int) -> Any:
    """A row's factor in the step, as a quotient of roots. That of the variances themselves could overflow."""
    return math.sqrt(totals[BY_ROW] / float32(len(by_row))) / math.sqrt(by_row[i])


@kernel
def adafactor_sizes(
    totals: OutFloats,
    weight: Bytes,
    dtype: int,
    by_row: Floats,
    by_column: Floats,
    gradient: In,
    rates: Floats,
) -> None:
    slots = cuda.shared.array(WARPS, float32)
    columns = gradient.shape[1]
    of_direction = of_weight = ZERO
    for i in range(cuda.blockIdx.x, len(gradient), cuda.gridDim.x):
        row_factor = _row_factor(by_row, totals, i)
        for j in range(cuda.threadIdx.x, columns, THREADS):
            u = gradient[i, j] * rates[2] / math.sqrt(by_column[j]) * row_factor
            w = read_one(weight, dtype, i, j, columns)
            of_direction = of_direction + u * u
            of_weight = of_weight + w * w
    add_up(totals, DIRECTION, of_direction, slots)
    add_up(totals, WEIGHT, of_weight, slots)


@kernel
def adafactor_move(
    weight: OutBytes,
    address: int,
    dtype: int,
    by_row: Floats,
    by_column: Floats,
    gradient: In,
    rates: Floats,
    totals: Floats,
    key: Ints,
    stream: int,
    first: int,
    is_relative: bool,
) -> None:
    """Moves the weight, which it writes through its address."""
    rows, columns = gradient.shape
    count = float32(rows * columns)
    size = larger(math.sqrt(totals[WEIGHT] / count), LEAST_RMS) if is_relative else ONE
    rate = rates[0] * size / larger(math.sqrt(totals[DIRECTION] / count), ONE)
    moved = address, rows * columns, dtype, bitwise.scramble(int64(key[0]) ^ stream) + first
    for i in range(cuda.blockIdx.x, rows, cuda.gridDim.x):
        row_rate = rate * _row_factor(by_row, totals, i)
        for j in range(cuda.threadIdx.x, columns, THREADS):
            change = gradient[i, j] * rates[2] / math.sqrt(by_column[j]) * row_rate
            move(moved, int64(i) * columns + j, rates[1], change)


@implements(Adafactor, lambda *_: [(3,)], weight=UPDATED)
def _adafactor(node: Node[Adafactor], *arrays: CardArray) -> Launch:
    weight, all_by_row, all_by_column, squares, gradient, rates, key, totals = arrays
    op = node.op
    dtype = int(node.outputs[0].dtype)
    height, columns = node.op.matrix_shape(node.outputs[0])
    weight = weight.reshape((height, columns)).as_bytes()
    gradient = gradient.reshape((all_by_row.shape[0], columns))
    bands = op.bands(node.outputs[0], node.inputs[0])
    blocks = math.ceil(columns / THREADS)
    launches = []
    for number, band in enumerate(bands):
        rows = slice(band.start - bands[0].start, band.stop - bands[0].start)
        stored = weight[band.start : band.stop]
        by_row = all_by_row[rows]
        by_column = all_by_column[number:].reshape((columns,))
        read = dtype, by_row, by_column, gradient[rows], rates
        constants = op.stream, band.start * columns, op.is_relative
        launches += [
            adafactor_decay.bind_rows(blocks, by_column, totals, rates),
            adafactor_columns.bind(
                (blocks, math.ceil(len(band) / STRIP_ROWS)), by_column, gradient[rows], rates
            ),
            adafactor_rows.bind_rows(len(band), by_row, totals, squares, gradient[rows], rates),
            adafactor_sizes.bind_rows(len(band), totals, stored, *read),
            adafactor_move.bind_rows(len(band), stored, stored.address, *read, totals, key, *constants),
        ]
    return InTurn(launches)
