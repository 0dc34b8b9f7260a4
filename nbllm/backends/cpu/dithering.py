"""The kernel that merges an update into quantized weights by moving codes, while every scale stays.

A weight's value is `lowest + scale · levels[code]`. Each bit of a code has its own place in the block, and
`places[bit, column]` counts that place in bits. So one kernel serves every block type.
"""

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import inline, kernel
from nbllm.backends.cpu.simd.integers import bitwise
from nbllm.backends.signatures import Floats, In, Ints, Out, OutBytes, Table


@inline
def _flip_bits(blocks: OutBytes, row: int, column: int, bits: int, places: Table, block_bytes: int) -> None:
    block, within = divmod(column, places.shape[1])
    for bit in range(len(places)):
        if bits >> bit & 1:
            place = places[bit, within]
            blocks[row, block * block_bytes + place // 8] ^= 1 << place % 8


@kernel
def dither(
    blocks: OutBytes,
    sums: Out,
    updates: In,
    values: In,
    lowest: In,
    scales: In,
    levels: Floats,
    codes: Ints,
    places: Table,
    first_code: int,
    key: int,
) -> None:
    """Moves each code by its update on average: an update of a tenth of a step moves one weight in ten.

    `lowest` and `scales` have a column for each group, and `codes` gives the code of each level.
    Each row of `sums` gets that row's sums of update², update · change and change².
    """
    columns = updates.shape[1]
    group = columns // scales.shape[1]
    block_bytes = blocks.shape[1] * places.shape[1] // columns
    for index in prange(len(updates)):
        row = np.int64(index)
        row_key = bitwise.scramble(key + row)
        squares = agreement = changes = 0.0
        for at in range(scales.shape[1]):
            scale = scales[row, at]
            for column in range(at * group, (at + 1) * group):
                update = updates[row, column]
                squares += update * update
                chance = np.float32(bitwise.scramble(row_key + column) >> 8) * np.float32(2**-24)
                if chance * abs(scale) >= abs(update) or scale == 0:  # no two levels are less than 1 apart
                    continue
                level = round((values[row, column] - lowest[row, at]) / scale)
                old = new = codes[min(max(level, 0), len(codes) - 1)]
                left = abs(update / scale)
                direction = 1 if update / scale > 0 else -1
                while first_code <= new + direction < len(levels):
                    gap = abs(levels[new + direction] - levels[new])
                    if chance * gap >= left:
                        break
                    new += direction
                    left -= gap
                _flip_bits(blocks, int(row), column, old ^ new, places, block_bytes)
                change = (levels[new] - levels[old]) * scale
                agreement += change * update
                changes += change * change
        sums[row, 0] = squares
        sums[row, 1] = agreement
        sums[row, 2] = changes
