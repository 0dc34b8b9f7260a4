"""Reads a GGUF header, trusting no count or offset in it.

`gguf.GGUFReader` builds an array for every string, which takes seconds on a vocabulary.
"""

import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import gguf
from gguf import GGUFValue, GGUFValueType

from nbllm.dtypes import DType, Shape, byte_size
from nbllm.errors import NbllmError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

#: The `struct` code of each type of number.
SCALAR_FORMATS = gguf.GGUFWriter._simple_value_packing
#: How the name of each file of a split model ends.
PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_LENGTH = struct.Struct("<Q")
_OTHER_FILES = {
    b"version https://git-lfs": "It is a Git LFS pointer; fetch the file itself with `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive or a PyTorch checkpoint.",
    b"<": "It looks like a web page; download the file itself.",
    b"tjgg": "It is in the GGJT format, which came before GGUF.",
}


class Source(Protocol):
    """A file, of which `bytes` may hold only the start so far."""

    bytes: Any
    size: int

    def reach(self, end: int) -> None:
        """Makes `bytes` hold the file up to the offset `end`."""

    def tensor(self, offset: int, shape: Shape, dtype: DType) -> StoredTensor: ...


class TruncatedError(NbllmError):
    """The file is shorter than its header says."""


class _Header:
    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.source = source
        self.data = source.bytes
        self.at = 0

    def damaged(self, problem: str) -> NbllmError:
        return NbllmError(f"{self.path} is damaged: {problem}.")

    def require(self, end: int) -> None:
        self.require_size(end)
        self.source.reach(end)

    def require_size(self, end: int) -> None:
        if end > self.source.size:
            raise TruncatedError(
                f"{self.path} is truncated or damaged: it has {self.source.size:,} bytes, and its header "
                f"calls for at least {end:,}. Download or copy it again."
            )

    def numbers(self, code: str, count: int) -> list[Any]:
        start = self.at
        self.at += count * struct.calcsize(f"<{code}")
        self.require(self.at)
        return list(struct.unpack_from(f"<{count}{code}", self.data, start))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        self.require(self.at + 8 * count)
        data = self.data
        at = self.at
        strings = []
        for _ in range(count):
            start = at + 8
            if start > len(data):
                self.require(start)
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                self.require(at)
            strings.append(data[start:at].decode(errors="surrogateescape"))  # so any bytes are written back
        self.at = at
        return strings

    def member_of(self, enumeration: Any, owner: str) -> Any:
        number = self.number("I")
        try:
            return enumeration(number)
        except ValueError:
            raise NbllmError(f"{self.path}: {owner} has type {number}, which nbllm does not know.") from None

    def items(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind is GGUFValueType.STRING:
            return self.strings(count)
        return self.numbers(SCALAR_FORMATS[kind], count)

    def value(self, key: str) -> GGUFValue:
        kind = self.member_of(GGUFValueType, key)
        if kind is not GGUFValueType.ARRAY:
            return GGUFValue(self.items(kind, 1)[0], kind)
        element = self.member_of(GGUFValueType, key)
        count = self.number("Q")
        if element is GGUFValueType.ARRAY:
            raise NbllmError(f"{self.path}: {key} is an array of arrays, which llama.cpp refuses too.")
        return GGUFValue(self.items(element, count), kind, element)

    def tensor(self, name: str) -> tuple[int, Shape, DType]:
        dimensions = self.number("I")
        if not 1 <= dimensions <= 4:
            raise self.damaged(f"{name} has {dimensions} dimensions")
        shape = tuple(reversed(self.numbers("Q", dimensions)))
        dtype = self.member_of(DType, name)
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[dtype][0]:
            raise self.damaged(f"{name} of type {dtype.name} cannot have the shape {list(shape)}")
        return self.number("Q"), shape, dtype

    def table(self, count: int, read_entry: Any) -> dict[str, Any]:
        entries = {}
        for _ in range(count):
            (name,) = self.strings(1)
            if name in entries:
                raise self.damaged(f"{name!r} occurs twice")
            entries[name] = read_entry(name)
        return entries


def _check_kind(header: _Header) -> None:
    path = header.path
    start = header.data[:32]
    if not start.startswith(b"GGUF"):
        hint = next((hint for magic, hint in _OTHER_FILES.items() if start.startswith(magic)), None)
        hint = hint or "Give a GGUF file, or the folder or hub id of a Hugging Face model."
        raise NbllmError(f"{path} is not a GGUF file. {hint}")
    _, version = header.numbers("I", 2)
    if version and version & 0xFFFF == 0:
        raise NbllmError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    if version not in (2, 3):
        raise NbllmError(f"{path} is GGUF version {version}; nbllm reads versions 2 and 3.")


def _read_file(path: Path, source: Source) -> ModelFile:
    header = _Header(path, source)
    _check_kind(header)
    tensor_count, key_count = header.numbers("Q", 2)
    model = ModelFile(str(path), header.table(key_count, header.value), {}, [path])
    places = header.table(tensor_count, header.tensor)

    alignment = model.get("general.alignment", int, gguf.GGUF_DEFAULT_ALIGNMENT)
    if not 0 < alignment <= 2**20 or alignment & (alignment - 1):
        raise header.damaged(f"its alignment is {alignment}")
    data_start = header.at + -header.at % alignment
    ends = [data_start + offset + byte_size(shape, dtype) for offset, shape, dtype in places.values()]
    header.require_size(max(ends, default=0))
    for name, (offset, shape, dtype) in places.items():
        if offset % alignment:
            raise header.damaged(f"{name} is not aligned")
        model.tensors[name] = source.tensor(data_start + offset, shape, dtype)
    return model


def parts_of(path: Path) -> list[Path]:
    """Lists the files of the model that a file belongs to, as their names tell."""
    part = PART.search(path.name)
    if not part:
        return [path]
    stem = path.name[: part.start()]
    count = int(part[1])
    return [path.with_name(f"{stem}-{number + 1:05}-of-{count:05}.gguf") for number in range(count)]


def read_gguf(
    path: Path,
    open_file: Callable[[Path], Source] = MappedFile.at,
    exists: Callable[[Path], bool] = Path.exists,
) -> ModelFile:
    """Reads a GGUF model. Any part of a split model stands for the whole."""
    given = _read_file(path, open_file(path))
    count = given.get("split.count", int, 1)
    paths = parts_of(path)
    if count <= 1:
        return given
    if len(paths) != count:
        raise given.error(
            f"this is one of {count} parts, which must be named as in NAME-00001-of-{count:05}.gguf."
        )
    if missing := [each for each in paths if not exists(each)]:
        raise given.error(f"this is a split model, and its part {missing[0]} is missing.")
    parts = [given if each == path else _read_file(each, open_file(each)) for each in paths]
    tensors: dict[str, StoredTensor] = {}
    total = given.get("split.tensors.count", int)
    for number, part in enumerate(parts):
        place = [part.get(f"split.{key}", int, -1) for key in ("no", "count", "tensors.count")]
        if place != [number, count, total] or not tensors.keys().isdisjoint(part.tensors):
            raise part.error(f"this is not part {number + 1} of the same split as {path}.")
        tensors |= part.tensors
    if len(tensors) != total:
        raise given.error(f"its parts hold {len(tensors)} tensors, where {total} were expected.")
    metadata = {key: value for key, value in parts[0].metadata.items() if not key.startswith("split.")}
    return ModelFile(given.name, metadata, tensors, paths)
