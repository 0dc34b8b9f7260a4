"""The jobs that write a model without training it."""

import logging
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from nbllm.datasets.sources import opened
from nbllm.dtypes import FLOAT_TYPES
from nbllm.errors import NbllmError
from nbllm.formats.file_types import as_file_type, note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output, check_space
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.models.loading import open_model
from nbllm.models.lora import merged, open_adapters
from nbllm.models.network import Network
from nbllm.models.random_model import random_model
from nbllm.settings import (
    Adapters,
    ConvertSettings,
    InitSettings,
    MergeSettings,
    PathLike,
    TextSettings,
)

log = logging.getLogger(__name__)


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


def convert(model: PathLike, output: PathLike, settings: ConvertSettings | None = None) -> WrittenModel:
    """Writes a Hugging Face model as a GGUF, or a GGUF with matrices of another type."""
    settings = settings or ConvertSettings()
    check_output(Path(output), [model])
    file = open_model(model, settings.offline)
    check_output(Path(output), file.paths)
    Network(file, rows=1)  # an adapter, or a type that cannot be read, is refused before anything is said
    converted = as_file_type(file, settings.type)
    changes = ((file.tensors[name].dtype, tensor.dtype) for name, tensor in converted.tensors.items())
    if any(old is not new and old not in FLOAT_TYPES and new not in FLOAT_TYPES for old, new in changes):
        log.warning("%s is quantized already. Quantizing the original would lose less.", file.name)
    return _write(converted, Path(output), settings.type)


def merge(
    model: PathLike, lora: Adapters, output: PathLike, settings: MergeSettings | None = None
) -> MergedModel:
    """Writes the model with the adapters folded in. The tensors that they do not change keep their bytes."""
    settings = settings or MergeSettings()
    check_output(Path(output), [model])
    file = open_model(model, settings.offline)
    Network(file, rows=1)  # an adapter needs a sound base to be checked against
    adapters = open_adapters(file, lora)
    if not adapters:
        raise NbllmError("There is no adapter to merge. Give one with --lora.")
    check_output(Path(output), [*file.paths, *(path for each in adapters for path in each.file.paths)])
    tuned = {name: merged(file, name, adapters) for adapter in adapters for name in adapter.pairs}
    own_type = statistics.mode(file.tensors[name].dtype for name in tuned).name.lower()
    file_type, loss = settings.type or ("q8_0" if file.is_quantized else own_type), RoundingLoss()
    result = with_tensors(file, tuned, file_type)
    written = _write(loss.watching(result, file, tuned), Path(output), file_type)
    loss.report("A wider --type keeps it, and so does running the base with the adapter.")
    if settings.type:
        note_larger_tensors(result, settings.type)
    return MergedModel(**vars(written), tuning_lost=loss.tuning_lost, rounding_error=loss.rounding_error)


def init(output: PathLike, settings: InitSettings | None = None) -> WrittenModel:
    """Writes a llama model with random weights."""
    settings = settings or InitSettings()
    source = settings.vocabulary_text
    with opened(source, TextSettings()) as files:
        check_output(Path(output), [file.path for file in files])
        text = "\n".join("".join(file.chunks(keep_final_newline=False)) for file in files) if files else None
    return _write(as_file_type(random_model(settings, text), settings.type), Path(output), settings.type)


def _write(model: ModelFile, output: Path, file_type: str) -> WrittenModel:
    weights = Network(model, rows=1).weights  # only a model that can run is worth writing
    check_space(output, model.nbytes)
    write_gguf(model, output)
    parameters = sum(math.prod(weight.shape) for weight in weights.values())
    return WrittenModel(
        output=str(output), type=file_type, parameters=parameters, size_bytes=output.stat().st_size
    )
