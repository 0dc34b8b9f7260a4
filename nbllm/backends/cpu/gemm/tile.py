"""The float32 micro-kernel of the GEMM and of attention, and the copies that feed it."""

from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.simd.vector import (
    Vector,
    broadcast,
    load,
    load_whole,
    prefetch,
    splat,
    store,
    transpose_8x8,
)
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import INSTRUCTION_SET, WIDTH
from nbllm.backends.signatures import In, Out

TILE_ROWS = 6
#: The most depth that a tile sums at a time. TILE_ROWS rows of A then fill under half of a 32 KiB L1 cache.
BLOCK_DEPTH = 576
#: The floats in a cache line.
LINE = 16
#: NEON holds each row's factor in a register of its own, so unrolling would push sums out of theirs.
UNROLLS = INSTRUCTION_SET != "neon"
#: TILE_ROWS × WIDTH sums, which stay in registers for the whole depth of a product.
type Tile = tuple[Vector, ...]


@inline
def _add_outer_product(tile: Tile, a: In, rows: tuple[int, ...], b: In, p: int, j: int) -> Tile:
    b_row = load_whole(b, p, j)
    if WIDTH > LINE:  # the hardware does not keep up with several lines a step
        for line in range(j, j + WIDTH, LINE):
            prefetch(b, p + 8, line)
    return (
        tile[0] + broadcast(a, rows[0], p) * b_row,
        tile[1] + broadcast(a, rows[1], p) * b_row,
        tile[2] + broadcast(a, rows[2], p) * b_row,
        tile[3] + broadcast(a, rows[3], p) * b_row,
        tile[4] + broadcast(a, rows[4], p) * b_row,
        tile[5] + broadcast(a, rows[5], p) * b_row,
    )


@subroutine
def multiply(c: Out, a: In, b: In, addend: In, add: bool) -> None:
    """c (m, n) = a (m, k) · b (k, n), plus addend if `add`, for a `b` that is small enough to stay in cache.

    `a` may have any strides, so it can be a transpose. The rows of `b` are padded to a multiple of WIDTH.
    """
    m, depth = a.shape
    last = m - 1
    for i in range(0, m, TILE_ROWS):
        # At the bottom edge the last row stands in for the missing ones, whose sums are dropped.
        rows = (i, min(i + 1, last), min(i + 2, last), min(i + 3, last), min(i + 4, last), min(i + 5, last))
        for j in range(0, c.shape[1], WIDTH):
            zero = splat(0.0)
            tile: Tile = (zero, zero, zero, zero, zero, zero)
            for r in range(TILE_ROWS):
                for line in range(j, j + WIDTH, LINE):
                    prefetch(c, i + r, line)
            unrolled = 0
            if UNROLLS and a.strides[1] == 4:  # an unknown stride would take too many address registers
                unrolled = depth & -4
                next_row = i + TILE_ROWS + min(j // WIDTH, TILE_ROWS - 1)
                for p in range(0, unrolled, 4):
                    prefetch(a, next_row, p)
                    tile = _add_outer_product(tile, a, rows, b, p, j)
                    tile = _add_outer_product(tile, a, rows, b, p + 1, j)
                    tile = _add_outer_product(tile, a, rows, b, p + 2, j)
                    tile = _add_outer_product(tile, a, rows, b, p + 3, j)
            for p in range(unrolled, depth):
                tile = _add_outer_product(tile, a, rows, b, p, j)
            for r in range(TILE_ROWS):
                if i + r < m:
                    store(c, i + r, j, tile[r] + load(addend, i + r, j) if add else tile[r])


@subroutine
def copy_block(target: Out, source: In) -> None:
    """Copies `source` into the corner of `target`."""
    for i in range(source.shape[0]):
        for j in range(0, source.shape[1], WIDTH):
            prefetch(source, min(i + 8, len(source) - 1), j)
            store(target, i, j, load(source, i, j))


@subroutine
def transpose_block(target: Out, source: In) -> None:
    """Copies the transpose of `source` into the corner of `target`."""
    rows, columns = source.shape
    whole_rows = rows & -8
    whole_columns = columns & -8
    for i in range(0, whole_rows, 8):
        ahead = min(i + 8, whole_rows - 8)  # what lies beyond may be another worker's to write
        for j in range(0, whole_columns, 8):
            for r in range(4):  # two steps of j span a cache line, so each fetches half of the next rows
                prefetch(source, ahead + r + (j & 8) // 2, j)
            transpose_8x8(target, source, i, j)
    for i in range(rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            target[j, i] = source[i, j]


@subroutine
def fill_block(target: Out, value: float) -> None:
    for i in range(target.shape[0]):
        for j in range(0, target.shape[1], WIDTH):
            store(target, i, j, splat(value))


@kernel
def zero(tasks: range, y: Out) -> None:
    fill_block(y[tasks.start : tasks.stop], 0.0)
