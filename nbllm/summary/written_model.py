"""What the jobs report that write a model without training it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nbllm.formats.file_types import shares_by_type
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile
from nbllm.formats.output import check_space
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class WrittenModel:
    output: str
    type: str
    parameters: int
    size_bytes: int
    #: Each tensor type's share of the weights, with the largest first.
    tensor_types: dict[str, float]


def describe_written(output: Path, file_type: str, tensors: Mapping[str, StoredTensor]) -> WrittenModel:
    parameters = sum(math.prod(x.shape) for name, x in tensors.items() if not name.startswith(ROPE_FACTORS))
    size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
    return WrittenModel(
        output=str(output),
        type=file_type,
        parameters=parameters,
        size_bytes=size,
        tensor_types=shares_by_type(tensors),
    )


def write_model(model: ModelFile, output: Path, file_type: str) -> WrittenModel:
    check_space(output, model.nbytes)
    write_gguf(model, output)
    return describe_written(output, file_type, model.tensors)


def describe_size(size_bytes: int, tensor_types: Mapping[str, float]) -> str:
    """A file type is a mix, so this names the types that the weights really have."""
    shares = {name: share for name, share in tensor_types.items() if share >= 0.005}
    if len(shares) == 1:
        return f"{format_bytes(size_bytes)}, as {next(iter(shares))}"
    *most, last = (f"{share:.0%} {name}" for name, share in shares.items())
    return f"{format_bytes(size_bytes)}, as {', '.join(most)} and {last}"
