"""Reads matrices of any stored type as float32. A kernel takes one as rows of bytes and a type number."""

from typing import Any

from nbllm.backends.cuda.compiler import device, hardware
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.signatures import Bytes
from nbllm.dtypes import DType, decoders

F32, BF16 = int(DType.F32), int(DType.BF16)
decode_f16, decode_bf16 = device(decoders.decode_f16), device(decoders.decode_bf16)
#: Four neighbouring values of a row: the most that one instruction loads.
Quad = tuple[Any, ...]


@device
def _decode(bits: Any, dtype: int) -> Any:
    return decode_bf16(bits) if dtype == BF16 else decode_f16(bits)


@device
def read_one(stored: Bytes, dtype: int, row: int, column: int, columns: int) -> Any:
    if column >= columns:
        return ZERO
    if dtype == F32:
        return hardware.load_float(stored, row, 4 * column)
    return _decode(hardware.load_half(stored, row, 2 * column), dtype)


@device
def read_quad(stored: Bytes, dtype: int, row: int, column: int, rows: int, columns: int) -> Quad:
    """Zero outside the first `rows` and `columns`, so that tiles need no other care at the edges."""
    if row >= rows:
        return ZERO, ZERO, ZERO, ZERO
    if column + 4 <= columns:
        if dtype == F32 and hardware.is_aligned(stored, row, 4 * column, 16):
            return hardware.load_quad(stored, row, 4 * column)
        if dtype != F32 and hardware.is_aligned(stored, row, 2 * column, 8):
            a, b, c, d = hardware.load_half_quad(stored, row, 2 * column)
            return _decode(a, dtype), _decode(b, dtype), _decode(c, dtype), _decode(d, dtype)
    return (
        read_one(stored, dtype, row, column, columns),
        read_one(stored, dtype, row, column + 1, columns),
        read_one(stored, dtype, row, column + 2, columns),
        read_one(stored, dtype, row, column + 3, columns),
    )
