"""The files of a Hugging Face folder: JSON and safetensors."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nbllm.dtypes import FLOAT_TYPES, DType, dtype_named
from nbllm.errors import NbllmError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.output import atomic_folder, write_tensor
from nbllm.formats.stored_tensor import StoredTensor

GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise NbllmError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise NbllmError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise NbllmError(f"{path} should hold a JSON object.")
    return content


def shards_of(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise NbllmError(
            f"{folder} has no model.safetensors. nbllm does not load pickles such as pytorch_model.bin."
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise NbllmError(f"{index} should map each tensor to a file in the same folder.")
    return [folder / name for name in sorted(set(names.values()))]


def read_safetensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Maps the tensors of safetensors files.

    The library only reads and checks the header. It can neither map a tensor nor give NumPy a BF16 one.
    """
    tensors = {}
    for path in paths:
        mapped = MappedFile.at(path)
        try:
            file: Any = safe_open(path, "numpy")
        except SafetensorError as error:
            raise NbllmError(
                f"{path} is truncated or damaged ({error}). Download or copy it again."
            ) from None
        offset = 8 + int.from_bytes(mapped.bytes[:8], "little")  # the tensors follow the header with no gaps
        for name in file.offset_keys():
            dtype = file.get_slice(name).get_dtype()
            shape = file.get_slice(name).get_shape()
            if dtype == "U8" and name.endswith(("_blocks", "_scales")):  # the two parts of an MXFP4 tensor
                dtype = "I8"
            elif dtype not in [each.name for each in FLOAT_TYPES]:
                raise NbllmError(f"{path}: {name} is {dtype}; nbllm imports F32, F16 and BF16 weights.")
            tensors[name] = mapped.tensor(offset, tuple(shape), dtype_named(dtype))
            offset += tensors[name].nbytes
    return tensors


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode() + b"\n"


@dataclass(frozen=True)
class Folder:
    """The contents of a folder to write: some small files by name, and one file of tensors."""

    files: dict[str, bytes]
    weights_file: str
    tensors: dict[str, StoredTensor]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.files.values())) + sum(tensor.nbytes for tensor in self.tensors.values())


def write_folder(folder: Folder, path: Path) -> None:
    """Writes a folder, with a header made here, as the safetensors library wants all tensors in memory."""
    # Wider types go first, which keeps every tensor aligned.
    tensors = dict(sorted(folder.tensors.items(), key=lambda item: item[1].dtype is not DType.F32))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += tensor.nbytes
        entries[name] = {"dtype": tensor.dtype.name, "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with atomic_folder(path) as temporary:
        for name, content in folder.files.items():
            (temporary / name).write_bytes(content)
        with (temporary / folder.weights_file).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name, tensor in tensors.items():
                write_tensor(file, name, tensor, path)
