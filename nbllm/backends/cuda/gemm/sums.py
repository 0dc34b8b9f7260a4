"""The parts that both GEMMs for tensor cores share: the start of the sums, their depth, and the tile.

Sums lie in a local array with a row for each block of 16 × 8, as `ptx.mma` has them.
"""

from collections.abc import Iterable
from typing import Any, Protocol

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Matrix, int32
from nbllm.backends.cuda.compiler import device
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.weights import F32, unpack_bf16

#: This many rows of tiles are walked together, to share the L2 cache.
GROUP = 8


@device
def get4(array: Any, i: int) -> Any:
    return array[i, 0], array[i, 1], array[i, 2], array[i, 3]


@device
def set4(array: Any, i: int, four: Any) -> None:
    array[i, 0], array[i, 1], array[i, 2], array[i, 3] = four


@device
def clear(sums: Any) -> None:
    for block in range(len(sums)):
        set4(sums, block, (ZERO, ZERO, ZERO, ZERO))


@device
def add_products(sums: Any, block: int, a: Any, b: Any) -> None:
    """Adds a · b to two neighbouring blocks.

    Each pair of b's registers must be neighbours, or they are moved first.
    """
    set4(sums, block, ptx.mma(a, (b[0], b[1]), get4(sums, block)))
    set4(sums, block + 1, ptx.mma(a, (b[2], b[3]), get4(sums, block + 1)))


def make_start_sums(bands: int, across: int) -> Any:
    """Makes the function that starts the sums of a warp with `bands` of 16 rows, each of `across` blocks."""

    @device
    def load(sums: Any, addend: Matrix, top: int, left: int, lane: int, size: int) -> None:
        """Loads the addend into the sums.

        Rows past the edge repeat the last, and columns past it are skipped. Their sums are not stored.
        """
        column = left + 2 * (lane & 3)
        room = ptx.opaque(addend.columns - column)
        for half in range(2 * bands):
            row = min(int32(top + 8 * half + (lane >> 2)), int32(addend.rows - 1))
            start = row_address(addend, row) + size * column
            for j in range(across):
                place = start + size * 8 * j
                if size == 4:
                    pair = ptx.load_two_floats_below(place, 8 * j, room)
                else:
                    pair = unpack_bf16(ptx.load_word_below(place, 8 * j, room))
                sums[(half >> 1) * across + j, 2 * (half & 1)] = pair[0]
                sums[(half >> 1) * across + j, 2 * (half & 1) + 1] = pair[1]

    @device
    def start_sums(sums: Any, addend: Matrix, top: int, left: int, lane: int) -> None:
        """The sums begin as the addend, whose loads then need no registers of their own."""
        if addend.rows == 0:
            clear(sums)
        elif addend.dtype == F32:
            load(sums, addend, top, left, lane, 4)
        else:
            load(sums, addend, top, left, lane, 2)

    return start_sums


@device
def live_rows(live: Matrix, skipped: int) -> Any:
    return int32(ptx.read_word(live.address) - skipped) if live.rows else int32(2**31 - 1)


@device
def live_depth(depth: int, top: int, rows: int, transpose_a: bool) -> Any:
    """The part of the depth that a tile needs, if only the first stored `rows` of A count."""
    if transpose_a:
        return max(int32(0), min(int32(depth), int32(rows)))
    return int32(depth) if int32(top) < int32(rows) else int32(0)


class Shaped(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def speed(self) -> float:
        """The speed of a card that is kept busy with such tiles, as a share of the best tile's."""


def count_tiles(tile: Shaped, m: int, n: int) -> int:
    return -(-m // tile.rows) * -(-n // tile.columns)


def fastest_tile[AnyTile: Shaped](tiles: Iterable[AnyTile], m: int, n: int, multiprocessors: int) -> AnyTile:
    """Picks the tile that finishes first. Large tiles are faster, unless they leave multiprocessors idle."""

    def duration(tile: AnyTile) -> float:
        return -(-count_tiles(tile, m, n) // multiprocessors) * tile.rows * tile.columns / tile.speed

    return min(tiles, key=duration)
