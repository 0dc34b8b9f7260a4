"""Writes a GGUF file, one tensor at a time."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from nbllm.dtypes import FLOAT_TYPES, Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import atomic_write, check_space

_EXPONENT_BITS = {DType.F16: 0x7C00, DType.BF16: 0x7F80}


class _Writer(gguf.GGUFWriter):
    """Also writes the two things that the package refuses: empty arrays, and strings that are not UTF-8."""

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        if vtype is GGUFValueType.ARRAY and not val:
            return struct.pack("<IIQ", vtype, sub_type, 0)
        if isinstance(val, str):
            val = val.encode(errors="surrogateescape")
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def check_room_for(model: ModelFile, path: Path) -> None:
    check_space(path, sum(tensor.nbytes for tensor in model.tensors.values()))


def _is_finite(stored: Array, dtype: DType) -> bool:
    if dtype is DType.F32:
        return bool(np.isfinite(stored.min()) and np.isfinite(stored.max()))
    return bool((stored & _EXPONENT_BITS[dtype]).max() < _EXPONENT_BITS[dtype])


def write_gguf(model: ModelFile, path: Path) -> None:
    writer = _Writer(None, model.architecture)
    writer.kv_data = [dict(model.metadata)]
    writer.data_alignment = model.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    for name, tensor in model.tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.dtype)
    with atomic_write(path) as temporary:
        try:
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in model.tensors.items():
                stored = tensor.load()
                if tensor.dtype in FLOAT_TYPES and not _is_finite(stored, tensor.dtype):
                    hint = " F16 ends at 65,504; try bf16 or f32." if tensor.dtype is DType.F16 else ""
                    raise NbllmError(
                        f"{name} holds a value that is not finite, so {path} was not written.{hint}"
                    )
                writer.write_tensor_data(stored)
        finally:
            writer.close()
