"""A model as GGUF sees it: typed metadata and named tensors, whatever it was read from."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType

from nbllm.dtypes import FLOAT_TYPES, Array, DType, Shape, byte_size, from_float32, to_float32
from nbllm.errors import NbllmError

Value = TypeVar("Value")

_FILE_TYPES = {
    DType.F32: gguf.LlamaFileType.ALL_F32,
    DType.F16: gguf.LlamaFileType.MOSTLY_F16,
    DType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read, or computed, only when it is loaded."""

    shape: Shape
    dtype: DType
    load: Callable[[], Array]

    @classmethod
    def of(cls, values: Array) -> StoredTensor:
        return cls(values.shape, DType.F32, lambda: values.astype(np.float32, copy=False))

    @property
    def nbytes(self) -> int:
        return byte_size(self.shape, self.dtype)

    def as_type(self, dtype: DType) -> StoredTensor:
        if dtype is self.dtype:
            return self
        return StoredTensor(
            self.shape, dtype, lambda: from_float32(to_float32(self.load(), self.dtype), dtype)
        )


@dataclass(frozen=True)
class ModelFile:
    #: What the user called it, for messages.
    name: str
    metadata: dict[str, GGUFValue]
    tensors: dict[str, StoredTensor]
    #: The files behind it, which no output may replace.
    paths: list[Path] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def error(self, problem: str) -> NbllmError:
        return NbllmError(f"{self.name}: {problem}")

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """A metadata value, checked to be of `kind`. The key must exist unless there is a default."""
        if key not in self.metadata:
            if default is None:
                raise self.error(f"the metadata has no {key}.")
            return default
        value: Any = self.metadata[key].value
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.error(f"{key} is {reprlib.repr(value)}, where one {kind.__name__} was expected.")
        return value

    def get_list(self, key: str, *kinds: type, length: int | None = None) -> list[Any]:
        values = self.get(key, list)
        if values and type(values[0]) not in kinds:  # a GGUF array has one element type
            raise self.error(f"{key} should be a list of {kinds[0].__name__}.")
        if length is not None and len(values) != length:
            raise self.error(f"{key} has {len(values):,} entries, where {length:,} were expected.")
        return values

    def require_float_tensors(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.dtype not in FLOAT_TYPES:
                raise self.error(
                    f"{name} is stored as {tensor.dtype.name}, and nbllm reads F32, F16 and BF16. "
                    "Use an unquantized file of this model, or its Hugging Face folder."
                )

    def with_matrices_as(self, dtype: DType) -> ModelFile:
        tensors = {
            name: tensor.as_type(dtype if len(tensor.shape) > 1 else DType.F32)
            for name, tensor in self.tensors.items()
        }
        file_type = {"general.file_type": GGUFValue(int(_FILE_TYPES[dtype]), GGUFValueType.UINT32)}
        return replace(self, metadata=self.metadata | file_type, tensors=tensors)
