"""Reads matrices of any stored type as float32.

A kernel either takes a type number and has every decoder, or is compiled for one type with `eight_reader`.
"""

from collections.abc import Callable
from typing import Any

from gguf import GGML_QUANT_SIZES
from numpy import float32, uint8, uint16

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.arguments import int32, int64, uint32
from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import Bytes
from nbllm.dtypes import FLOAT_TYPES, DType, codebooks, decoders, rounding

F32 = int(DType.F32)
F16 = int(DType.F16)
BF16 = int(DType.BF16)
_entry_at = hardware.table_reader("codebooks", codebooks.ENTRIES)
decode = compiled_copy(decoders, device, entry_at=_entry_at)
bitwise = compiled_copy(rounding, device)
#: Four neighbouring values of a row: the most that one instruction loads.
Quad = tuple[Any, ...]


@device
def bits_of(value: Any) -> Any:
    return int64(float32(value).view(uint32))


@device
def from_bits(bits: Any) -> Any:
    return uint32(bits).view(float32)


@device
def _is_float(dtype: int) -> bool:
    return dtype in (F32, F16, BF16)


@device
def _decode_half(bits: Any, dtype: int) -> Any:
    return decode.decode_bf16(bits) if dtype == BF16 else decode.decode_f16(bits)


@device
def _read_float(stored: Bytes, dtype: int, row: int, column: int, columns: int) -> Any:
    if column >= columns:
        return ZERO
    if dtype == F32:
        return hardware.load_float(stored, row, 4 * column)
    return _decode_half(hardware.load_half(stored, row, 2 * column), dtype)


@device
def read_one(stored: Bytes, dtype: int, row: int, column: int, columns: int) -> Any:
    if _is_float(dtype):
        return _read_float(stored, dtype, row, column, columns)
    code, scale, offset = decode.decode_run(
        dtype, hardware.row_as(stored, row, uint8), column >> 4, column & 15
    )
    return float32(int32(code)) * scale + offset


@device
def read_float_quad(stored: Bytes, dtype: int, row: int, column: int, rows: int, columns: int) -> Quad:
    """Reads four values of a float type.

    They are zero outside the first `rows` and `columns`, so that tiles need no other care at the edges.
    """
    if row >= rows:
        return ZERO, ZERO, ZERO, ZERO
    if column + 4 <= columns:
        if dtype == F32 and hardware.is_aligned(stored, row, 4 * column, 16):
            return hardware.load_quad(stored, row, 4 * column)
        if dtype != F32 and hardware.is_aligned(stored, row, 2 * column, 8):
            a, b, c, d = hardware.load_half_quad(stored, row, 2 * column)
            return (
                _decode_half(a, dtype),
                _decode_half(b, dtype),
                _decode_half(c, dtype),
                _decode_half(d, dtype),
            )
    return (
        _read_float(stored, dtype, row, column, columns),
        _read_float(stored, dtype, row, column + 1, columns),
        _read_float(stored, dtype, row, column + 2, columns),
        _read_float(stored, dtype, row, column + 3, columns),
    )


def _quad_reader(decode_run: Callable[..., Any]) -> Callable[..., Quad]:
    @device
    def read_quad(stored: Bytes, dtype: int, row: int, column: int, rows: int, columns: int) -> Quad:
        """Reads four values. `column` is a multiple of four, so a quad lies within one run."""
        if _is_float(dtype):
            return read_float_quad(stored, dtype, row, column, rows, columns)
        a = b = c = d = ZERO
        if row < rows and column < columns:
            # The compiler drops what each call does not use, so the scale is decoded once.
            data = hardware.row_as(stored, row, uint8)
            run = column >> 4
            _, scale, offset = decode_run(dtype, data, run, 0 * run)
            for lane in range(4):
                code, _, _ = decode_run(dtype, data, run, (column & 15) + lane)
                a = b
                b = c
                c = d
                d = float32(int32(code)) * scale + offset
        return a, b, c, d

    return read_quad


#: The second is for the codebook types. A kernel that had all the decoders would run out of registers.
read_quad = _quad_reader(decode.decode_levels)
read_codebook_quad = _quad_reader(decode.decode_entries)


@device
def read_float(row: int, dtype: int, column: int) -> Any:
    """Reads one value of a float type, from the row at that address."""
    if dtype == F32:
        return hardware.at_address(row + 4 * column, 1, float32)[0]
    bits = hardware.at_address(row + 2 * column, 1, uint16)[0]
    return decode.decode_bf16(bits) if dtype == BF16 else ptx.unpack_f16(bits)[0]


@device
def unpack_bf16(word: Any) -> Any:
    return ptx.as_float(word << 16), ptx.as_float(word & -65536)


@device
def widen(words: Any) -> Any:
    """The eight bf16 values of four words."""
    return unpack_bf16(words[0]) + unpack_bf16(words[1]) + unpack_bf16(words[2]) + unpack_bf16(words[3])


@device
def widen_f16(words: Any) -> Any:
    first = ptx.unpack_f16(words[0]) + ptx.unpack_f16(words[1])
    return first + ptx.unpack_f16(words[2]) + ptx.unpack_f16(words[3])


@device
def _dot_eight(a: Any, b: Any) -> Any:
    first = a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
    return first + a[4] * b[4] + a[5] * b[5] + a[6] * b[6] + a[7] * b[7]


@device
def dot_sixteen(a: Any, b: Any) -> Any:
    """The dot product of two tuples of 16.

    It is written out, because a loop over so long a tuple becomes a tree of branches.
    """
    return _dot_eight(a[:8], b[:8]) + _dot_eight(a[8:], b[8:])


def _float_reader(dtype: int) -> Callable[..., Any]:
    size = 4 if dtype == F32 else 2

    @device
    def one(row: int, column: int, columns: int) -> Any:
        return read_float(row, dtype, column) if column < columns else ZERO

    @device
    def four(row: int, at: int, end: int) -> Any:
        return one(row, at, end), one(row, at + 1, end), one(row, at + 2, end), one(row, at + 3, end)

    @device
    def read_eight(row: int, column: int, columns: int) -> Any:
        start = row + size * column
        if start & 15 or column + 8 > columns:
            return four(row, column, columns) + four(row, column + 4, columns)
        if dtype == F32:
            return ptx.read_floats(start) + ptx.read_floats(start + 16)
        return widen(ptx.read_words(start)) if dtype == BF16 else widen_f16(ptx.read_words(start))

    return read_eight


@device
def byte_at(row: int, at: int) -> Any:
    return int64(hardware.at_address(row + at, 1, uint8)[0])


@device
def _word_at(row: int, at: int) -> Any:
    return int64(hardware.at_address(row + at, 1, uint16)[0])


@device
def f16_at(row: int, at: int) -> Any:
    return ptx.unpack_f16(_word_at(row, at))[0]


@device
def _byte_of_pair(row: int, at: int, lane: int) -> Any:
    """Reads a lane's byte.

    Neighbouring lanes ask for the same 16 bits, which the compiler then loads once.
    """
    return _word_at(row, at + (lane & -2)) >> 8 * (lane & 1) & 255


# In these copies of the decoders, a row is an address. The second is for blocks of an even number of bytes.
_by_bytes = compiled_copy(decoders, device, _byte=byte_at, entry_at=_entry_at)
_by_pairs = compiled_copy(
    decoders, device, _byte=byte_at, _word=_word_at, _f16=f16_at, lane_byte=_byte_of_pair, entry_at=_entry_at
)


def _block_reader(dtype: DType) -> Callable[..., Any]:
    is_even = GGML_QUANT_SIZES[dtype][1] % 2 == 0
    decoder = getattr(_by_pairs if is_even else _by_bytes, f"_{dtype.name.lower()}")

    @device
    def one(row: int, run: int, lane: int) -> Any:
        code, scale, offset = decoder(row, run, lane)
        return float32(int32(code)) * scale + offset

    @device
    def four(row: int, run: int, lane: int) -> Any:
        return one(row, run, lane), one(row, run, lane | 1), one(row, run, lane | 2), one(row, run, lane | 3)

    @device
    def read_eight(row: int, column: int, columns: int) -> Any:
        inside = int64(uint32(min(int32(column), int32(columns - 8))))
        return four(row, inside >> 4, inside & 8) + four(row, inside >> 4, inside & 8 | 4)

    return read_eight


def eight_reader(dtype: DType) -> Callable[..., Any]:
    """Makes a function of (a row's address, a multiple of eight, the row's length) that gives eight values.

    A row of floats may end among them, and zeros follow it. Past a row of blocks, they mean nothing.
    """
    return _float_reader(int(dtype)) if dtype in FLOAT_TYPES else _block_reader(dtype)
