"""Tensors and a JSON description in one checksummed GGUF file. Checkpoints and caches are these."""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import TruncatedError, read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.mapped import MappedFile
from nbllm.formats.migrate import checkpoint_of_version_1
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

CHECKPOINT = "checkpoint"
PROMPT_CACHE = "prompt_cache"
TEACHER_CACHE = "teacher_cache"
ROUNDING_CACHE = "rounding_cache"
VERSIONS = {CHECKPOINT: 2, PROMPT_CACHE: 1, TEACHER_CACHE: 1, ROUNDING_CACHE: 1}
#: The last tensor: a CRC-32 of the description, and then one of each other tensor.
_CHECKSUMS = "nbllm.checksums"


def checksum(tensor: StoredTensor) -> int:
    total = 0
    for piece in tensor.pieces():
        total = zlib.crc32(np.ascontiguousarray(piece).data, total)
    return total


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def content_digest(file: ModelFile) -> str:
    """Reads every tensor. A copy under another name is the same model."""
    metadata = {key: each.value for key, each in file.metadata.items() if not key.startswith("general.")}
    return digest(metadata, {name: checksum(tensor) for name, tensor in file.tensors.items()})


def write_snapshot(
    path: Path, tensors: Mapping[str, StoredTensor], description: Mapping[str, Any], kind: str = CHECKPOINT
) -> None:
    text = json.dumps(msgspec.to_builtins(description, enc_hook=lambda number: number.item()))
    writer = gguf.GGUFWriter(None, "nbllm")
    writer.add_type(kind)
    writer.add_uint32(f"nbllm.{kind}.version", VERSIONS[kind])
    writer.add_string(f"nbllm.{kind}.description", text)
    checksums = [zlib.crc32(text.encode())]

    def summed(tensor: StoredTensor) -> StoredTensor:
        def stream() -> Iterator[Array]:  # so that a tensor on a card is fetched once
            checksums.append(0)
            for piece in tensor.pieces():
                checksums[-1] = zlib.crc32(piece.data, checksums[-1])
                yield piece

        return StoredTensor.streamed(tensor.shape, tensor.dtype, stream)

    last = StoredTensor((len(tensors) + 1,), DType.I32, lambda: np.array(checksums, np.uint32).view(np.int32))
    content = {name: summed(tensor) for name, tensor in tensors.items()} | {_CHECKSUMS: last}
    write_gguf(ModelFile(str(path), writer.kv_data[0], content), path)


class Snapshot[Description]:
    def __init__(self, path: Path, schema: type[Description], kind: str = CHECKPOINT) -> None:
        """`schema` is a msgspec type that the description must fit."""
        other_kind = f"this is not an nbllm {kind.replace('_', ' ')}."
        if MappedFile.at(path).bytes[:4] != b"GGUF":  # the reader's advice is for models
            raise NbllmError(f"{path}: it is damaged, or {other_kind}")
        try:
            self._file = file = read_gguf(path)
        except TruncatedError:
            raise NbllmError(f"{path} is truncated or damaged: it is shorter than its header says.") from None
        if file.get("general.type", str, "") != kind:
            raise file.error(other_kind)
        version = file.get(f"nbllm.{kind}.version", int)
        if version > VERSIONS[kind]:
            raise file.error("it was written by a later nbllm. Upgrade to use it.")
        stored = file.tensors.get(_CHECKSUMS)
        text = file.get(f"nbllm.{kind}.description", str)
        is_sound = stored and (stored.dtype, len(stored.shape)) == (DType.I32, 1)
        sums = stored.load().view(np.uint32).tolist() if stored and is_sound else []
        if len(sums) != len(file.tensors) or sums[:1] != [zlib.crc32(text.encode(errors="replace"))]:
            raise file.error("it is damaged: its description does not match its checksum.")
        self._checksums = dict(zip(file.tensors, sums[1:], strict=False))
        try:
            description = json.loads(text)
            if kind == CHECKPOINT and version < VERSIONS[kind]:
                description = checkpoint_of_version_1(description)
            self.description = msgspec.convert(description, schema)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise file.error(f"its description is damaged: {error}.") from None

    @property
    def names(self) -> list[str]:
        return [name for name in self._file.tensors if name != _CHECKSUMS]

    def tensor(self, name: str, like: Any = None) -> StoredTensor:
        """Checks a tensor and gives it. `like` has the shape and type that it must have."""
        tensor = self._file.tensors.get(name)
        if tensor is None or (like and (tensor.shape, tensor.dtype) != (like.shape, like.dtype)):
            shape = f" of the shape {list(like.shape)}" if like else ""
            raise self._file.error(f"it is damaged: it has no {name}{shape}.")
        if checksum(tensor) != self._checksums.get(name):
            raise self._file.error(f"it is damaged: {name} does not match its checksum.")
        return tensor

    def load(self, name: str, like: Any) -> Array:
        return self.tensor(name, like).load()
