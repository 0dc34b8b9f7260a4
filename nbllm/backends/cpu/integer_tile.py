"""The micro-kernel of `--matmul int8`, and the rounding that feeds it.

Along the depth of a product, each group of 32 values becomes WORDS words: eight of four codes each, a scale,
and one more. An activation is code · scale + least, with a code of 0 … 127, and its last word is that least
value. A weight is code · scale with a code of ±127, and its last word is the sum of the group.
"""

import math
from functools import partial

from llvmlite import ir
from numba import types

from nbllm.backends.cpu.byte_products import add_byte_products
from nbllm.backends.cpu.compiler import inline, subroutine
from nbllm.backends.cpu.integers import bits_of, from_bits, to_floats
from nbllm.backends.cpu.primitives import FLOAT, INT32, INT64, MatrixValue, fold, primitive, repeat
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.tile import LINE, Tile
from nbllm.backends.cpu.vector import (
    Builder,
    Value,
    Vector,
    absolute,
    broadcast,
    load,
    load_whole,
    maximum,
    prefetch,
    splat,
    store,
)
from nbllm.backends.signatures import In, Out

GROUP, WORDS, SCALE, LAST = 32, 10, 8, 9
#: Their integer sums and their float sums take half of the tile's registers each.
ROWS = 3
LARGEST_CODE, TINY = 127.0, 1e-35
#: Adding it rounds to a whole number, and leaves that in the low bits.
ROUNDER = 1.5 * 2**23


def _choose(order: str, build: Builder, a: Value, b: Value) -> Value:
    return build.select(build.fcmp_ordered(order, a, b), a, b)


@primitive(types.void)
def _round_group(build: Builder, target: MatrixValue, source: MatrixValue, row: Value, group: Value) -> None:
    floats, codes = ir.VectorType(FLOAT, GROUP), ir.VectorType(ir.IntType(8), GROUP)
    x = build.load(source.pointer(row, build.mul(group, INT64(GROUP)), floats), align=4)
    least, most = (fold(build, x, partial(_choose, order)) for order in "<>")
    span = build.fsub(most, least)
    inverse = build.fdiv(FLOAT(LARGEST_CODE), build.fadd(span, FLOAT(TINY)))
    steps = build.fmul(build.fsub(x, repeat(build, least, GROUP)), repeat(build, inverse, GROUP))
    rounded = build.bitcast(build.fadd(steps, floats(ROUNDER)), ir.VectorType(INT32, GROUP))
    has_nan = build.icmp_unsigned("!=", build.bitcast(build.fcmp_unordered("uno", x, x), INT32), INT32(0))
    scale = build.select(has_nan, FLOAT(math.nan), build.fmul(span, FLOAT(1 / LARGEST_CODE)))
    for word, value in (0, build.trunc(rounded, codes)), (SCALE, scale), (LAST, least):
        column = build.add(build.mul(group, INT64(WORDS)), INT64(word))
        build.store(value, target.pointer(row, column, value.type), align=4)


@subroutine
def round_activations(target: Out, source: In) -> None:
    """source (m, k) becomes the corner of `target`."""
    for i in range(len(source)):
        for group in range(source.shape[1] // GROUP):
            prefetch(source, i + 2, group * GROUP)
            prefetch(source, i + 2, group * GROUP + LINE)
            _round_group(target, source, i, group)


@subroutine
def round_weights(b: Out) -> None:
    """b (k, n), in place. A Q8_0 block that lies along a column gets its own codes back."""
    for group in range(len(b) // GROUP):
        for j in range(0, b.shape[1], WIDTH):
            peak = total = splat(0.0)
            for p in range(GROUP):
                peak = maximum(absolute(load_whole(b, group * GROUP + p, j)), peak)
            inverse, scale = LARGEST_CODE / (peak + TINY), peak * (1 / LARGEST_CODE)
            for word in range(SCALE):
                codes = bits_of(splat(0.0))
                for byte in range(4):
                    rounded = load_whole(b, group * GROUP + 4 * word + byte, j) * inverse + ROUNDER
                    codes, total = codes | (bits_of(rounded) & 255) << 8 * byte, total + (rounded - ROUNDER)
                store(b, group * WORDS + word, j, from_bits(codes))
            store(b, group * WORDS + SCALE, j, scale)
            store(b, group * WORDS + LAST, j, total * scale)


@inline
def _add_word(products: Tile, a: In, rows: tuple[int, ...], b: In, p: int, j: int) -> Tile:
    weights = bits_of(load_whole(b, p, j))
    return (
        add_byte_products(products[0], bits_of(broadcast(a, rows[0], p)), weights),
        add_byte_products(products[1], bits_of(broadcast(a, rows[1], p)), weights),
        add_byte_products(products[2], bits_of(broadcast(a, rows[2], p)), weights),
    )


@inline
def _add_four_words(products: Tile, a: In, rows: tuple[int, ...], b: In, p: int, j: int) -> Tile:
    products = _add_word(_add_word(products, a, rows, b, p, j), a, rows, b, p + 1, j)
    return _add_word(_add_word(products, a, rows, b, p + 2, j), a, rows, b, p + 3, j)


@inline
def _add_group(sums: Vector, products: Vector, a: In, i: int, b: In, p: int, j: int) -> Vector:
    scaled = to_floats(products) * broadcast(a, i, p + SCALE) * load_whole(b, p + SCALE, j)
    return sums + scaled + broadcast(a, i, p + LAST) * load_whole(b, p + LAST, j)


@subroutine
def multiply_integers(c: Out, a: In, b: In, addend: In, add: bool) -> None:
    """`tile.multiply` for rounded operands. `a` has the shape that it had before."""
    m = len(a)
    for j in range(0, c.shape[1], WIDTH):
        for i in range(0, m, ROWS):
            rows = i, min(i + 1, m - 1), min(i + 2, m - 1)
            tile = splat(0.0), splat(0.0), splat(0.0)
            for r in range(ROWS):
                for line in range(j, j + WIDTH, LINE):
                    prefetch(c, i + r, line)
            for p in range(0, a.shape[1] // GROUP * WORDS, WORDS):
                zero = bits_of(splat(0.0))
                products = _add_four_words((zero, zero, zero), a, rows, b, p, j)
                products = _add_four_words(products, a, rows, b, p + 4, j)
                tile = (
                    _add_group(tile[0], products[0], a, rows[0], b, p, j),
                    _add_group(tile[1], products[1], a, rows[1], b, p, j),
                    _add_group(tile[2], products[2], a, rows[2], b, p, j),
                )
            for r in range(ROWS):
                if i + r < m:
                    store(c, i + r, j, tile[r] + load(addend, i + r, j) if add else tile[r])
