"""Writes a GGUF file, a few rows at a time."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import atomic_write, write_tensor


def _pack_string(text: str | bytes) -> bytes:
    encoded = text.encode(errors="surrogateescape") if isinstance(text, str) else text
    return struct.pack("<Q", len(encoded)) + encoded


class _Writer(gguf.GGUFWriter):
    """The package's writer, extended to empty arrays and to strings that are not UTF-8.

    It packs a vocabulary's arrays at once, where the package takes several calls for each item.
    """

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        prefix = struct.pack("<I", vtype) if add_vtype else b""
        if vtype is GGUFValueType.STRING:
            return prefix + _pack_string(val)
        if sub_type is GGUFValueType.STRING:
            items = b"".join(map(_pack_string, val))
        elif sub_type in self._simple_value_packing:
            items = struct.pack(f"<{len(val)}{self._simple_value_packing[sub_type]}", *val)
        elif vtype is GGUFValueType.ARRAY and not val:
            items = b""
        else:
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        return prefix + struct.pack("<IQ", sub_type, len(val)) + items


def write_gguf(model: ModelFile, path: Path) -> None:
    model = model.as_stored()
    writer = _Writer(None, "")
    writer.kv_data = [dict(model.metadata)]
    alignment = model.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    writer.data_alignment = alignment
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
