"""What the jobs report that write a model without training it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile
from nbllm.formats.output import check_space
from nbllm.formats.stored_tensor import StoredTensor


@dataclass(frozen=True, kw_only=True)
class WrittenModel:
    output: str
    type: str
    parameters: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class MergedModel(WrittenModel):
    #: The share of the adapter's change that rounding to `type` undid.
    tuning_lost: float
    #: The size of the rounding error, relative to that change.
    rounding_error: float


def describe_written(output: Path, file_type: str, tensors: Mapping[str, StoredTensor]) -> WrittenModel:
    parameters = sum(math.prod(x.shape) for name, x in tensors.items() if not name.startswith(ROPE_FACTORS))
    size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
    return WrittenModel(output=str(output), type=file_type, parameters=parameters, size_bytes=size)


def write_model(model: ModelFile, output: Path, file_type: str) -> WrittenModel:
    check_space(output, model.nbytes)
    write_gguf(model, output)
    return describe_written(output, file_type, model.tensors)
