"""The two products of attention's tiles, in float32.

A block owns 32 rows. Its 8 × 16 threads each hold 4 × 2 scores of a tile and 4 × 4 sums of the result, so a
row of scores lies in half a warp.
"""

from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.gemm.tile import clear
from nbllm.backends.cuda.reductions import barrier
from nbllm.backends.cuda.weights import F32, Quad, read_float_quad
from nbllm.backends.signatures import Bytes, In, Out

OTHER_ROWS = 32
COLUMNS = 64
TILE_THREADS = 128
OWN_ROWS = 32
LANES = 16
SCORES = (4, 2)
SUMS = (4, 4)
# The block's own rows, the other rows, and their weights. The padding spreads rows over the banks.
OWN = 0
OTHER = OWN_ROWS
WEIGHTS = OWN_ROWS + OTHER_ROWS
SHARED = WEIGHTS + OWN_ROWS, COLUMNS + 4
#: A matrix, a tile's first row in it, and a head.
Rows = tuple[Bytes, int, int]


@device
def own_row(thread: int, i: int) -> int:
    return thread // 16 * 4 + i


@device
def other_row(thread: int, j: int) -> int:
    return thread % 16 + 16 * j


@device
def sum_column(thread: int, j: int) -> int:
    return thread % 16 * 4 + j


@device
def read_head(rows: Rows, size: int, row: int, column: int) -> Quad:
    """Zero past the matrix's end and the head's."""
    source, first, head = rows
    return read_float_quad(source, F32, first + row, head * size + column, len(source), (head + 1) * size)


@device
def _load(shared: Out, top: int, rows: Rows, size: int, column: int, thread: int) -> None:
    y = own_row(thread, 0)
    x = sum_column(thread, 0)
    for i in range(4):
        hardware.store_quad(shared, top + y + i, x, read_head(rows, size, y + i, column + x))


@device
def dots(scores: Out, shared: Out, own: Rows, other: Rows, size: int, thread: int) -> None:
    """scores = own · otherᵀ."""
    clear(scores)
    for column in range(0, size, COLUMNS):
        barrier()
        _load(shared, OWN, own, size, column, thread)
        _load(shared, OTHER, other, size, column, thread)
        barrier()
        for d in range(0, min(COLUMNS, size - column), 4):
            for j in range(2):
                b = hardware.load_quad(shared, OTHER + other_row(thread, j), d)
                for i in range(4):
                    a = hardware.load_quad(shared, OWN + own_row(thread, i), d)
                    scores[i, j] = scores[i, j] + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@device
def mix(sums: Out, shared: Out, weights: In, other: Rows, size: int, column: int, thread: int) -> None:
    """sums += weights · the columns of `other` from `column` on."""
    y = own_row(thread, 0)
    x = sum_column(thread, 0)
    barrier()
    for i in range(4):
        for j in range(2):
            shared[WEIGHTS + y + i, other_row(thread, j)] = weights[i, j]
    _load(shared, OTHER, other, size, column, thread)
    barrier()
    if column + x < size:
        for row in range(0, OTHER_ROWS, 4):
            at = OTHER + row
            a = hardware.load_quad(shared, at, x)
            b = hardware.load_quad(shared, at + 1, x)
            c = hardware.load_quad(shared, at + 2, x)
            d = hardware.load_quad(shared, at + 3, x)
            for i in range(4):
                w = hardware.load_quad(shared, WEIGHTS + y + i, row)
                for j in range(4):
                    sums[i, j] = sums[i, j] + w[0] * a[j] + w[1] * b[j] + w[2] * c[j] + w[3] * d[j]
