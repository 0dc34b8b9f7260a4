"""Reads matrices of any stored type as float32. A kernel takes one as rows of bytes and a type number."""

from typing import Any

from numpy import float32, int32, int64, uint8, uint32

from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.shared import compiled_copy
from nbllm.backends.signatures import Bytes
from nbllm.dtypes import DType, decoders, rounding

F32, F16, BF16 = int(DType.F32), int(DType.F16), int(DType.BF16)
decode, bitwise = compiled_copy(decoders, device), compiled_copy(rounding, device)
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
    """Zero outside the first `rows` and `columns`, so that tiles need no other care at the edges."""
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


@device
def read_quad(stored: Bytes, dtype: int, row: int, column: int, rows: int, columns: int) -> Quad:
    """The same for any type. `column` is a multiple of four, so a quad lies within one run."""
    if _is_float(dtype):
        return read_float_quad(stored, dtype, row, column, rows, columns)
    a = b = c = d = ZERO
    if row < rows and column < columns:
        # The compiler drops what each call does not use, so the scale is decoded once.
        data, run = hardware.row_as(stored, row, uint8), column >> 4
        _, scale, offset = decode.decode_run(dtype, data, run, 0 * run)
        for lane in range(4):
            code, _, _ = decode.decode_run(dtype, data, run, (column & 15) + lane)
            a, b, c, d = b, c, d, float32(int32(code)) * scale + offset
    return a, b, c, d
