"""Reads Q4_K, the commonest type, a word at a time. The decoders of `nbllm.dtypes` go byte by byte.

A block of 256 values has 144 bytes. Its header is float16 d and dmin, and a 6-bit scale and min for each run
of 32 values. Four times 32 bytes follow, whose low nibbles are run 2p and whose high nibbles are run 2p + 1.
A value is d × scale × code − dmin × min. 144 is a multiple of 16, so every load can be wide.
"""

from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.casts import int32
from nbllm.backends.cuda.compiler import device, hardware

BLOCK_BYTES = 144
_TWO_TO_THE_23 = float32(2**23)


@device
def _byte_of(word: Any, i: int) -> Any:
    """As a float. It is put in the mantissa of 2²³, because conversions run at a fraction of the speed."""
    return ptx.as_float(ptx.permute(word, 0x4B000000, 0x7440 + i)) - _TWO_TO_THE_23


@device
def factors(header: Any, pair: int) -> Any:
    """d × scale and dmin × min of run 2 × pair, and then of the next. A word's bytes are done at once."""
    halves, first, second, third = header
    scales = int32(first & 0x3F3F3F3F)
    mins = int32(second & 0x3F3F3F3F)
    if pair >= 2:
        scales = int32(third & 0x0F0F0F0F | ptx.shift_right(first, 2) & 0x30303030)
        mins = int32(ptx.shift_right(third, 4) & 0x0F0F0F0F | ptx.shift_right(second, 2) & 0x30303030)
    d, dmin = ptx.unpack_f16(halves)
    i = 2 * (pair & 1)
    return (
        d * _byte_of(scales, i),
        dmin * _byte_of(mins, i),
        d * _byte_of(scales, i + 1),
        dmin * _byte_of(mins, i + 1),
    )


@device
def _four_values(word: Any, shift: int, scale: Any, offset: Any) -> Any:
    codes = ptx.shift_right(word, shift) & 0x0F0F0F0F
    return (
        hardware.fma(_byte_of(codes, 0), scale, -offset),
        hardware.fma(_byte_of(codes, 1), scale, -offset),
        hardware.fma(_byte_of(codes, 2), scale, -offset),
        hardware.fma(_byte_of(codes, 3), scale, -offset),
    )


@device
def read_two_eights(row: int, column: int, columns: int) -> Any:
    """The eight values from a column of an even run on, and the same eight of the next run."""
    block = row + BLOCK_BYTES * (column >> 8)
    pair = column >> 6 & 3
    header = ptx.read_words(block)
    first, second = ptx.read_two_words(block + 16 + 32 * pair + (column & 24))
    scale, offset, next_scale, next_offset = factors(header, pair)
    low = _four_values(first, 0, scale, offset) + _four_values(second, 0, scale, offset)
    return (
        low
        + _four_values(first, 4, next_scale, next_offset)
        + _four_values(second, 4, next_scale, next_offset)
    )
