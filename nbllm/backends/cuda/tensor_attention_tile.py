"""What attention_tile.py has, on tensor cores. Every operand is rounded to bf16.

A block owns 64 rows, 16 for each warp. A thread has two of them, and shares each with three neighbours.
Sums leave `mma` laid out as its first operand enters, so the weights never leave their registers.
"""

from typing import Any

from numpy import uint8

from nbllm.backends.cuda.attention_tile import COLUMNS, OTHER_ROWS, Rows, read_head
from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.reductions import barrier
from nbllm.backends.cuda.tile import clear
from nbllm.backends.signatures import In, Out, OutBytes

OWN_ROWS, LANES, SCORES, SUMS = 64, 4, (2, 8), (2, 16)
OWN, OTHER = 0, OWN_ROWS
SHARED = (OWN_ROWS + OTHER_ROWS, 2 * COLUMNS), uint8


@device
def own_row(thread: int, i: int) -> int:
    return (thread >> 5) * 16 + (thread >> 2 & 7) + 8 * i


@device
def other_row(thread: int, j: int) -> int:
    return 8 * (j >> 1) + 2 * (thread & 3) + (j & 1)


sum_column = other_row


@device
def _offset(row: int, column: int) -> int:
    """In bytes. The xor puts the same columns of eight neighbouring rows in different banks."""
    return 2 * (column ^ 8 * (row & 7))


@device
def _load(shared: OutBytes, top: int, count: int, rows: Rows, size: int, column: int, thread: int) -> None:
    y, x = thread >> 4, 4 * (thread & 15)
    for row in range(y, y + count, 16):  # two at a time, so that their trips to memory overlap
        first, second = read_head(rows, size, row, column + x), read_head(rows, size, row + 8, column + x)
        hardware.store_bf16_quad(shared, top + row, _offset(row, x), first)
        hardware.store_bf16_quad(shared, top + row + 8, _offset(row, x), second)


@device
def _add_product(sums: Out, j: int, a: Any, b: Any) -> None:
    result = hardware.mma(a, b, (sums[0, j], sums[0, j + 1], sums[1, j], sums[1, j + 1]))
    sums[0, j], sums[0, j + 1], sums[1, j], sums[1, j + 1] = result


@device
def dots(scores: Out, shared: OutBytes, own: Rows, other: Rows, size: int, thread: int) -> None:
    clear(scores)
    for column in range(0, size, COLUMNS):
        barrier()
        _load(shared, OWN, OWN_ROWS, own, size, column, thread)
        _load(shared, OTHER, OTHER_ROWS, other, size, column, thread)
        barrier()
        for step in range(0, min(COLUMNS, size - column), 16):
            row, offset = thread & 15, _offset(thread, step + (thread >> 1 & 8))
            a = hardware.load_matrices(shared, OWN + (thread >> 5) * 16 + row, offset)
            for half in range(2):
                b = hardware.load_matrices(shared, OTHER + 16 * half + row, offset)
                _add_product(scores, 4 * half, a, (b[0], b[2]))
                _add_product(scores, 4 * half + 2, a, (b[1], b[3]))


@device
def _pair(weights: In, i: int, j: int) -> Any:
    return hardware.pack_bf16(weights[i, j], weights[i, j + 1])


@device
def mix(sums: Out, shared: OutBytes, weights: In, other: Rows, size: int, column: int, thread: int) -> None:
    barrier()
    _load(shared, OTHER, OTHER_ROWS, other, size, column, thread)
    barrier()
    for half in range(2):
        j, row = 4 * half, OTHER + 16 * half + (thread & 15)
        a = _pair(weights, 0, j), _pair(weights, 1, j), _pair(weights, 0, j + 2), _pair(weights, 1, j + 2)
        for band in range(4):
            if column + 16 * band < size:
                b = hardware.load_transposed(shared, row, _offset(thread, 16 * band + (thread >> 1 & 8)))
                _add_product(sums, 4 * band, a, (b[0], b[1]))
                _add_product(sums, 4 * band + 2, a, (b[2], b[3]))
