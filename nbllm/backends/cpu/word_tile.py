"""The multiply of every micro-kernel that rounds. The format and the instruction make its innermost loops."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from nbllm.backends.cpu.compiler import variant
from nbllm.backends.cpu.packing import PACKED_A_COLUMNS, PANEL, Format
from nbllm.backends.cpu.primitives import FLOAT, INT64, VECTOR, MatrixValue, primitive
from nbllm.backends.cpu.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.tile import LINE
from nbllm.backends.cpu.vector import Builder, Value, load, prefetch, prefetch_line, store
from nbllm.backends.signatures import In, Out

#: The cache lines in a row of the tile.
LINES = max(1, WIDTH // LINE)

# Each variant of `_multiply` has its own values of these.
ROWS = 0
sum_tile: Any = None


def _multiply(c: Out, a: In, b: In, addend: In, add: bool) -> None:
    """`tile.multiply` for packed operands. `a` has the shape that it had before it was packed.

    At the bottom edge a tile reads the rows that follow in the scratch space, and their sums are dropped.
    """
    m = len(a)
    addend_is_apart = add and addend.ctypes.data != c.ctypes.data
    for j in range(0, c.shape[1], WIDTH):
        for i in range(0, m, ROWS):
            for r in range(ROWS):
                if LINES == 1:
                    prefetch(c, i + r, j)
                if addend_is_apart:
                    for line in range(j, j + WIDTH, LINE):
                        prefetch(addend, i + r, line)
            sums = sum_tile(a, i, b, j, c)
            for r in range(ROWS):
                if i + r < m:
                    store(c, i + r, j, sums[r] + load(addend, i + r, j) if add else sums[r])


def word_multiplier(form: Format, tile: RegisterTile) -> Callable[..., None]:
    @primitive(types.UniTuple(VECTOR, tile.rows))
    def sum_tile(build: Builder, a: MatrixValue, i: Value, b: MatrixValue, j: Value, c: MatrixValue) -> Value:
        def fetch_results(p: Value) -> None:
            """A line a turn, as a wide tile has more of them than the cache can wait for at once."""
            turn = build.udiv(p, INT64(tile.unroll))
            row = build.add(i, build.udiv(turn, INT64(LINES)))
            column = build.add(j, build.mul(build.urem(turn, INT64(LINES)), INT64(LINE)))
            prefetch_line(build, c.pointer(row, column, FLOAT))

        # Known strides turn every address into a constant distance from one register.
        a.strides, b.strides = [INT64(4 * PACKED_A_COLUMNS), INT64(4)], [INT64(4 * PANEL), INT64(4)]
        rows = [build.add(i, INT64(r)) for r in range(tile.rows)]
        operands = Operands(a, rows, b, j, fetch_results if LINES > 1 and tile.unroll > 1 else None)
        return cgutils.pack_array(build, form.sum_tile(build, tile, operands))

    return variant(_multiply, tile.instruction.name, ROWS=tile.rows, sum_tile=sum_tile)
