"""Writes a GGUF file, a few rows at a time."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import atomic_write, write_tensor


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


def write_gguf(model: ModelFile, path: Path) -> None:
    model, writer = model.as_stored(), _Writer(None, model.architecture)
    writer.kv_data = [dict(model.metadata)]
    writer.data_alignment = alignment = model.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    for name, tensor in model.tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.dtype)
    with atomic_write(path) as temporary:
        try:
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with temporary.open("ab") as file:  # the package would want each tensor whole
            for name, tensor in model.tensors.items():
                file.write(bytes(-file.tell() % alignment))
                write_tensor(file, name, tensor, path)
            file.write(bytes(-file.tell() % alignment))
