"""The kernels that merge a low-rank update into quantized weights by moving codes, while every scale stays.

A weight's value is `lowest + scale · levels[code]`. Each bit of a code has its own place in the block, and
`places[bit, column]` counts that place in bits. So one kernel serves every block type. MXFP4 has a sign and a
magnitude, so its upper eight codes are stored in reverse, with the bits of `mirrored` flipped.

The update is left · right, of rank r. Noise shaping also follows each row's output along k directions of the
input. A row's state is multiples of its row of `left`, then those k sums, and state · gains is the change
that the next weights should get. Dithering is the case of k = 0.
"""

import math

import numpy as np

from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.gemm.tile import TILE_ROWS, copy_block, fill_block, multiply
from nbllm.backends.cpu.simd.integers import bitwise
from nbllm.backends.cpu.simd.vector import load, maximum, splat, store, sum_lanes
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Bytes, Floats, In, Ints, Out, OutBytes, Table
from nbllm.dtypes import Array
from nbllm.runtime.backend import Launch

#: The columns whose changes come from one product. It is a multiple of every vector width.
STRETCH = 64
TASK_ROWS = 2 * TILE_ROWS
#: The points to which a group of a codebook type can move. It is a multiple of every vector width too.
NEIGHBOURS = 32


@inline
def _code_at(block: OutBytes, column: int, places: Table, zeros: Bytes) -> int:
    code = 0
    for bit in range(len(places)):
        place = places[bit, column]
        code |= ((block[0, place >> 3] ^ zeros[0, place >> 3]) >> (place & 7) & 1) << bit
    return code


@inline
def _flip_bits(block: OutBytes, column: int, bits: int, places: Table) -> None:
    for bit in range(len(places)):
        place = places[bit, column]
        block[0, place >> 3] ^= (bits >> bit & 1) << (place & 7)


@inline
def _moved(code: int, steps: float, chance: float, levels: Floats, first_code: int) -> int:
    """Takes the last step only if `chance` is below the share of it that is left."""
    left = abs(steps)
    direction = 1 if steps > 0 else -1
    while first_code <= code + direction < len(levels):
        gap = abs(levels[code + direction] - levels[code])
        if chance * gap >= left:
            break
        code += direction
        left -= gap
    return code


@inline
def _draw(key: int) -> np.float32:
    return np.float32(bitwise.scramble(key) >> 8) * np.float32(2**-24)


@inline
def _add_row(target: Out, row: int, factor: float, source: In, source_row: int) -> None:
    for j in range(0, target.shape[1], WIDTH):
        store(target, row, j, load(target, row, j) + load(source, source_row, j) * factor)


@subroutine
def _move_rows(
    blocks: OutBytes,
    sums: Out,
    states: Out,
    wanted: Out,
    scales: In,
    thresholds: Floats,
    order: Ints,
    gains: In,
    nearby: In,
    directions: In,
    levels: Floats,
    places: Table,
    zeros: Bytes,
    first_code: int,
    mirrored: int,
    key: int,
) -> None:
    columns = len(order)
    group_bits = round(math.log2(columns // scales.shape[1]))
    block_bits = round(math.log2(places.shape[1]))
    rank = states.shape[1] - directions.shape[1]
    is_random = len(gains) == rank
    changed = states[:, rank:]
    for start in range(0, columns, STRETCH):
        multiply(wanted, states[:, : len(gains)], gains[:, start : start + STRETCH], wanted, False)
        own_columns = order[start : start + STRETCH]
        for row in range(len(blocks)):
            row_key = bitwise.scramble(key + row)
            for j in range(len(own_columns)):
                column = np.uint32(own_columns[j])
                scale = scales[row, np.uint32(column >> group_bits)]
                chance = thresholds[row]
                if is_random:
                    chance = _draw(row_key + column)
                if chance * abs(scale) >= abs(wanted[row, j]) or scale == 0:  # levels are at least 1 apart
                    continue
                block = blocks[row:, (column >> block_bits) * zeros.shape[1] :]
                within = column & (places.shape[1] - 1)
                stored = _code_at(block, within, places, zeros)
                old = stored ^ mirrored * (stored >> 3)
                new = _moved(old, wanted[row, j] / scale, float(chance), levels, first_code)
                _flip_bits(block, within, stored ^ new ^ mirrored * (new >> 3), places)
                change = (levels[new] - levels[old]) * scale
                sums[row, 0] += change * change
                _add_row(changed, row, change, directions, start + j)
                if not is_random:
                    _add_row(wanted, row, change, nearby, start + j)


@kernel
def move_codes(
    tasks: range,
    blocks: OutBytes,
    sums: Out,
    states: Out,
    wanted: Out,
    scales: In,
    thresholds: Floats,
    order: Ints,
    gains: In,
    nearby: In,
    directions: In,
    levels: Floats,
    places: Table,
    zeros: Bytes,
    first_code: int,
    mirrored: int,
    key: int,
) -> None:
    """Moves the codes of each row, taking its columns in `order`.

    `scales` has a column for each group. With noise shaping, a code moves if the wanted change is more than
    its row's threshold, as a share of the step. `gains` (the state, n), `nearby` (n, STRETCH) and
    `directions` (n, k + r) are in `order`, and the last r directions are the rows of `right`. `states`
    gathers the changes along them all, and `sums` the squared changes. `wanted` (rows, STRETCH) is scratch.
    """
    for task in tasks:
        top = task * TASK_ROWS
        rows = slice(top, top + TASK_ROWS)
        _move_rows(
            blocks[rows],
            sums[rows],
            states[rows],
            wanted[rows],
            scales[rows],
            thresholds[rows],
            order,
            gains,
            nearby,
            directions,
            levels,
            places,
            zeros,
            first_code,
            mirrored,
            key + top,
        )


@kernel
def move_entries(
    tasks: range,
    blocks: OutBytes,
    chances: Out,
    wanted: In,
    pulls: In,
    flips: Table,
    places: Table,
    index_bits: int,
    key: int,
) -> None:
    """Moves some groups of a codebook type to one of their neighbours.

    `wanted` is the update over each weight's signed scale. `pulls` has a row for each value of each entry,
    and wanted · pulls is each neighbour's chance, if it is positive. `flips[entry, neighbour]` has the bits
    that change, which lie at `places[bit, group]`: first the index, then the signs. `chances` is scratch.
    """
    size = len(pulls) // len(flips)
    groups = places.shape[1]
    block_bits = 8 * blocks.shape[1] * 256 // wanted.shape[1]
    for row in tasks:
        row_key = bitwise.scramble(key + row)
        for number in range(wanted.shape[1] // size):
            start = number // groups * block_bits
            group = number % groups
            entry = 0
            for bit in range(index_bits):
                place = start + places[bit, group]
                entry |= (np.int64(blocks[row, place >> 3]) >> (place & 7) & 1) << bit
            total = splat(0.0)
            for j in range(0, NEIGHBOURS, WIDTH):
                along = splat(0.0)
                for i in range(size):
                    along = along + load(pulls, entry * size + i, j) * wanted[row, number * size + i]
                store(chances, row, j, maximum(along, 0.0))
                total = total + maximum(along, 0.0)
            left = _draw(row_key + number) * max(np.float32(1), sum_lanes(total))
            if left >= sum_lanes(total):
                continue
            chosen = 0
            while chosen < NEIGHBOURS - 1 and left >= chances[row, chosen]:
                left -= chances[row, chosen]
                chosen += 1
            for bit in range(len(places)):
                if flips[entry, chosen] >> bit & 1 and places[bit, group] >= 0:
                    place = start + places[bit, group]
                    blocks[row, place >> 3] ^= 1 << (place & 7)


@inline
def _dot(matrix: In, row: int, vector: In) -> float:
    total = splat(0.0)
    for j in range(0, matrix.shape[1], WIDTH):
        total = total + load(matrix, row, j) * load(vector, 0, j)
    return float(sum_lanes(total))


@kernel
def find_gains(
    tasks: range, gains: Out, root: Out, later: Out, inputs: In, directions: In, own: Floats
) -> None:
    count = directions.shape[1]
    rank = inputs.shape[1]
    seen = root[count:]
    for j in range(len(inputs) - 1, -1, -1):
        fill_block(seen, 0.0)
        for i in range(count):
            _add_row(seen, 0, directions[j, i], root, i)
        total = own[j] + _dot(seen, 0, seen)
        shrinking = np.float32(1 / (1 + math.sqrt(own[j] / total)))
        first = later[count:]
        copy_block(first, inputs[j : j + 1])
        for i in range(count):
            gain = _dot(root, i, seen) / total
            gains[rank + i, j] = -gain
            _add_row(root, i, -gain * shrinking, seen, 0)
            _add_row(later, i, directions[j, i], inputs, j)
            _add_row(first, 0, -gain, later, i)
        for r in range(rank):
            gains[r, j] = first[0, r]


@kernel
def find_nearby(tasks: range, nearby: Out, directions: In, gains: In) -> None:
    for stretch in tasks:
        own = slice(stretch * STRETCH, (stretch + 1) * STRETCH)
        multiply(nearby[own], directions[own], gains[:, own], nearby[own], False)


def bind_gains(
    gains: Array, nearby: Array, root: Array, later: Array, inputs: Array, directions: Array, own: Array
) -> Launch:
    """Finds the gains that minimize |changes · directions − goal|² + Σ own · (changes − left · inputsᵀ)².

    A state's k sums start at −goal. Each change is the best one if the later ones could take any value.
    Going backwards, the inverse of 1 + Σ direction · directionᵀ / own is updated as its square root, which
    float32 can hold (Potter). `root` (k, k) starts as the identity and `later` (k, r) as zeros. Each has a
    spare row.
    """
    stretches = math.ceil(len(inputs) / STRETCH)
    return in_turn(
        [
            find_gains.bind(gains, root, later, inputs, directions, own, tasks=1),
            find_nearby.bind(nearby, directions, gains[inputs.shape[1] :], tasks=stretches),
        ]
    )
