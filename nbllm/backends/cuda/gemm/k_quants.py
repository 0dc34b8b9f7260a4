"""Reads Q4_K and Q6_K, the commonest types, a word at a time. The decoders of `nbllm.dtypes` go byte by byte.

A Q4_K block of 256 values has 144 bytes. Its header is float16 d and dmin, and a 6-bit scale and min for each
run of 32 values. Four times 32 bytes follow, whose low nibbles are run 2p and whose high nibbles are run
2p + 1. A value is d × scale × code − dmin × min. 144 is a multiple of 16, so every load can be wide.

A Q6_K block has 210 bytes: 128 of nibbles, 64 of high bits, a signed scale for every 16 values, and d. A
value is d × scale × (code − 32). Every other block begins in the middle of a word.
"""

from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import int32
from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.weights import byte_at, eight_reader, f16_at
from nbllm.dtypes import DType

Q4_K_BYTES = 144
Q6_K_BYTES = 210
_TWO_TO_THE_23 = float32(2**23)
_RAISED_32 = float32(2**23 + 32)


@device
def _raised_byte(word: Any, i: int) -> Any:
    """The float 2²³ + byte. The byte is put in the mantissa, because conversions are several times slower."""
    return ptx.as_float(ptx.permute(word, 0x4B000000, 0x7440 + i))


@device
def _byte_of(word: Any, i: int) -> Any:
    return _raised_byte(word, i) - _TWO_TO_THE_23


@device
def q4_k_factors(header: Any, pair: int) -> Any:
    """Returns d × scale and dmin × min of run 2 × pair, and then of the next.

    A word's bytes are done at once.
    """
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
def _read_q4_k(row: int, column: int, columns: int) -> Any:
    block = row + Q4_K_BYTES * (column >> 8)
    pair = column >> 6 & 3
    header = ptx.read_words(block)
    first, second = ptx.read_two_words(block + 16 + 32 * pair + (column & 24))
    scale, offset, next_scale, next_offset = q4_k_factors(header, pair)
    low = _four_values(first, 0, scale, offset) + _four_values(second, 0, scale, offset)
    return (
        low
        + _four_values(first, 4, next_scale, next_offset)
        + _four_values(second, 4, next_scale, next_offset)
    )


@device
def _read_eight_bytes(address: int) -> Any:
    """Reads two words from an even address. The three words around them lie within the matrix."""
    start = address & -4
    middle = ptx.read_word(start + 4)
    choice = 0x5432 if address & 2 else 0x3210
    return (
        ptx.permute(ptx.read_word(start), middle, choice),
        ptx.permute(middle, ptx.read_word(start + 8), choice),
    )


@device
def _four_q6_k(low: Any, high: Any, scale: Any) -> Any:
    codes = low & 0x0F0F0F0F | (high & 0x03030303) << 4
    return (
        (_raised_byte(codes, 0) - _RAISED_32) * scale,
        (_raised_byte(codes, 1) - _RAISED_32) * scale,
        (_raised_byte(codes, 2) - _RAISED_32) * scale,
        (_raised_byte(codes, 3) - _RAISED_32) * scale,
    )


@device
def _eight_q6_k(low: Any, low_shift: int, high: Any, high_shift: int, d: Any, scale_at: int) -> Any:
    scale = d * float32(int32((byte_at(scale_at, 0) ^ 128) - 128))
    first = _four_q6_k(ptx.shift_right(low[0], low_shift), ptx.shift_right(high[0], high_shift), scale)
    return first + _four_q6_k(ptx.shift_right(low[1], low_shift), ptx.shift_right(high[1], high_shift), scale)


@device
def _read_q6_k(row: int, column: int, columns: int) -> Any:
    block = row + Q6_K_BYTES * (column >> 8)
    half = column >> 7 & 1
    shift = column >> 4 & 4
    nibbles_at = block + 64 * half + (column & 24)
    scale_at = block + 192 + (column >> 4 & 15)
    low = _read_eight_bytes(nibbles_at)
    next_low = _read_eight_bytes(nibbles_at + 32)
    high = _read_eight_bytes(block + 128 + 32 * half + (column & 24))
    d = f16_at(block, 208)
    first = _eight_q6_k(low, shift, high, shift, d, scale_at)
    return first + _eight_q6_k(next_low, shift, high, shift + 2, d, scale_at + 2)


def two_eights_reader(dtype: DType) -> Any:
    """Makes a reader like `eight_reader`'s, of eight values from a column on and eight from 32 further on.

    The column lies in the first half of a stretch of 64.
    """
    read_eight = eight_reader(dtype)

    @device
    def read_two_eights(row: int, column: int, columns: int) -> Any:
        return read_eight(row, column, columns) + read_eight(row, column + 32, columns)

    return {DType.Q4_K: _read_q4_k, DType.Q6_K: _read_q6_k}.get(dtype, read_two_eights)
