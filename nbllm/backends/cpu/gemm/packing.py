"""The packers, which lay the GEMM's operands out for a micro-kernel. They transpose, decode and convert.

A packed A has its depth along its rows, and a packed B down its columns. Both are made of 32-bit words.
Converting is casting to bf16, or quantizing to int8.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from nbllm.backends.cpu.compiler import address_of, by_address, subroutine, variant
from nbllm.backends.cpu.gemm.register_tile import Operands, RegisterTile
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, LINE, copy_block, fill_block, transpose_block
from nbllm.backends.cpu.partition import reshaped
from nbllm.backends.cpu.simd.primitives import INT64, MatrixValue, primitive, shuffle
from nbllm.backends.cpu.simd.vector import Builder, Value, load_whole, prefetch, store_whole
from nbllm.backends.cpu.simd.weights import F32, read_block
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, Shape
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: The words of depth that are packed at a time, and the room for them. A row of packed A is an odd number of
#: cache lines, which spreads the rows over the cache's sets.
BLOCK_WORDS = BLOCK_DEPTH
PACKED_WORDS = BLOCK_WORDS + LINE
#: The columns of a panel of packed B, which fills at most half of a 512 KiB L2 cache.
PANEL = WIDTH if WIDTH > LINE else 96
#: The depth that a packer takes at a time. In every format its words are whole 8 × 8 transposes.
PIECE = 768
STRIP_ROWS = 8  # rows of B that are decoded at a time, into the L1 cache
#: Zeros pad a converted depth to a multiple of this.
WORD_BLOCK = 64
#: The part of a transposed A that is turned at a time. Its depth is a multiple of every format's group.
TURNED_ROWS = 64
TURNED_DEPTH = 192


def staging_for_a(staging: Array) -> Array:
    return reshaped(staging, TURNED_ROWS, TURNED_DEPTH + LINE)


def staging_for_b(staging: Array, transposed: bool) -> Array:
    if transposed:
        return reshaped(staging, STRIP_ROWS, PIECE + LINE)
    return reshaped(staging, TURNED_DEPTH, PANEL)


def as_packed(packed: Array, shape: Shape) -> Array:
    """Views a packed A with the shape that it had before, which tells a micro-kernel the depth."""
    return np.lib.stride_tricks.as_strided(packed, shape, packed.strides)


@subroutine
def pack_float_a(packed: Out, staging: Out, a: In) -> None:
    if a.strides[1] == 4:
        copy_block(packed, a)
    else:
        transpose_block(packed, a.T)


@subroutine
def pack_float_b(
    packed: Out, staging: Out, stored: Bytes, dtype: int, first: int, count: int, transposed: bool
) -> None:
    """Packs the columns first … first + count of `stored`, which holds B, or its transpose."""
    rows = len(stored) if dtype == F32 else STRIP_ROWS
    for row in range(0, len(stored), rows):
        strip = read_block(staging, stored[row : row + rows], dtype, first, count)
        if transposed:
            transpose_block(packed[:, row:], strip)
        else:
            copy_block(packed[row:], strip)


call_pack_a = by_address(pack_float_a)
call_pack_b = by_address(pack_float_b)


@kernel
def pack_rows(
    tasks: range, worker: int, packed: Out, a: In, pack_a: int, rows: int, staging: Scratch
) -> None:
    own = slice(tasks.start * rows, tasks.stop * rows)
    call_pack_a(pack_a, packed[own], staging[worker], a[own])


def bind_packing_of_a(packed: Array, a: Array, pack_a: Callable[..., None], staging: Array) -> Launch:
    rows = 2 if a.strides[1] == 4 else LINE
    tasks = -(-len(a) // rows)
    stage = pack_rows.bind(packed, a, address_of(pack_a), rows, staging_for_a(staging), tasks=tasks)
    return stage.reusable_until_written(packed, a)


@subroutine
def pack_panel(
    pack_b: int,
    piece_words: int,
    packed: Out,
    staging: Out,
    b: Bytes,
    dtype: int,
    start: int,
    stop: int,
    j: int,
    width: int,
    transposed: bool,
) -> None:
    """Packs B[start:stop, j : j + width] with the packer at the address `pack_b`."""
    for p in range(start, stop, PIECE):
        depth = min(PIECE, stop - p)
        piece = packed[(p - start) // PIECE * piece_words :][:piece_words]
        if width % WIDTH:  # leftovers in the idle lanes could be subnormal numbers, which are slow
            fill_block(piece[:, width // WIDTH * WIDTH :][:, :WIDTH], 0.0)
            fill_block(staging, 0.0)
        stored, first, count = (b[j : j + width], p, depth) if transposed else (b[p : p + depth], j, width)
        call_pack_b(pack_b, piece, staging, stored, dtype, first, count, transposed)


@dataclass(frozen=True)
class Format:
    """The layout of bf16 or int8 operands in words: each `group` of values is a header and its codes."""

    name: str
    products: Products
    group: int
    header_words: int
    values_per_word: int
    #: (target, word, source, row, column, is_b) converts the group that starts there, along the row.
    convert_row: Callable[..., None]
    #: (target, source) converts one group of B down every column, and may change `source`.
    convert_columns: Callable[..., None]
    #: Writes the loops that give a tile's float32 sums over the whole depth.
    sum_tile: Callable[[Builder, RegisterTile, Operands], list[Value]]


def padded_depth(build: Builder, a: MatrixValue) -> Value:
    return build.and_(build.add(a.shape[1], INT64(WORD_BLOCK - 1)), INT64(-WORD_BLOCK))


# Each variant of the functions below has its own values of these.
GROUP = 0
HEADER = 0
PER_WORD = 0
STRIDE = 0
INTERLEAVES = 0
convert_row: Any = None
convert_rows: Any = None
convert_columns: Any = None


def _convert_rows(target: Out, source: In, is_b: bool) -> None:
    """Converts every row.

    It may work in place, as a group's words end before the next group's values begin.
    """
    for i in range(len(source)):
        for p in range(0, source.shape[1], GROUP):
            for line in range(p, p + GROUP, LINE):
                prefetch(source, i + 2, line)
            convert_row(target, p // GROUP * STRIDE, source, i, p, is_b)


def _pack_a(packed: Out, staging: Out, a: In) -> None:
    if a.strides[1] == 4:
        convert_rows(packed, a, False)
        return
    for p in range(0, a.shape[1], TURNED_DEPTH):
        for i in range(0, len(a), TURNED_ROWS):
            part = a[i : i + TURNED_ROWS, p : p + TURNED_DEPTH]
            transpose_block(staging, part.T)
            convert_rows(packed[i:, p // GROUP * STRIDE :], staging[: len(part), : part.shape[1]], False)


@primitive(types.void)
def _interleave(build: Builder, packed: MatrixValue, p: Value, j: Value) -> None:
    """Puts each column's two words side by side, as a matrix instruction wants them."""
    rows = p, build.add(p, INT64(1))
    upper, lower = (load_whole(build, packed, row, j) for row in rows)
    lanes = [column + below for column in range(WIDTH) for below in (0, WIDTH)]
    store_whole(build, packed, rows[0], j, shuffle(build, upper, lower, lanes[:WIDTH]))
    store_whole(build, packed, rows[1], j, shuffle(build, upper, lower, lanes[WIDTH:]))


def _pack_b(
    packed: Out, staging: Out, stored: Bytes, dtype: int, first: int, count: int, transposed: bool
) -> None:
    depth, width = (count, len(stored)) if transposed else (len(stored), count)
    whole_depth = (depth + WORD_BLOCK - 1) // WORD_BLOCK * WORD_BLOCK
    words = (depth + GROUP - 1) // GROUP * HEADER + whole_depth // PER_WORD
    if transposed:  # converting first leaves fewer words to transpose
        for row in range(0, width, STRIP_ROWS):
            strip = read_block(staging, stored[row : row + STRIP_ROWS], dtype, first, count)
            convert_rows(staging, strip, True)
            transpose_block(packed[:, row:], staging[: len(strip), : (words + 7) & -8])
    else:
        floats = staging[:GROUP, :width]
        for p in range(0, depth, GROUP):
            rows = stored[p : p + GROUP]
            block = read_block(floats, rows, dtype, first, count)
            if dtype == F32:
                copy_block(floats, block)
            fill_block(floats[len(rows) : whole_depth - p], 0.0)
            convert_columns(packed[p // GROUP * STRIDE :], floats[: whole_depth - p])
    if INTERLEAVES:
        for p in range(0, words, 2):
            if p % STRIDE >= HEADER:
                for j in range(0, width, WIDTH):
                    _interleave(packed, p, j)


@functools.cache
def converting_packers(form: Format, interleaves: bool) -> tuple[Callable[..., None], Callable[..., None]]:
    """Makes the subroutines that stand in for `pack_float_a` and `pack_float_b`."""
    name = f"{form.name}_interleaved" if interleaves else form.name
    constants = {
        "GROUP": form.group,
        "HEADER": form.header_words,
        "PER_WORD": form.values_per_word,
        "STRIDE": form.header_words + form.group // form.values_per_word,
        "INTERLEAVES": interleaves,
        "convert_row": form.convert_row,
        "convert_columns": form.convert_columns,
    }
    constants["convert_rows"] = variant(_convert_rows, name, **constants)
    return variant(_pack_a, name, **constants), variant(_pack_b, name, **constants)
