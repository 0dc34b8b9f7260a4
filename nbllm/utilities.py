"""The jobs that write a model without training it."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.datasets.sources import opened
from nbllm.dtypes import FLOAT_TYPES, dtype_named
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.adapter import Adapter, as_adapter
from nbllm.formats.file_types import as_file_type, note_larger_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.huggingface import write_folder
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile
from nbllm.formats.ollama.modelfile import write_modelfile
from nbllm.formats.other_parts import note_other_parts, text_model_alone
from nbllm.formats.output import check_new_folder, check_output, check_outputs, check_space
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.exporting import export_model
from nbllm.models.hf.peft_exporting import export_adapter
from nbllm.models.hf.peft_importing import import_adapter, named_base
from nbllm.models.loading import checked_model, find_file, is_adapter, open_adapter, open_adapters, open_model
from nbllm.models.merging import merged_model, modelfile_for
from nbllm.models.random_model import random_model
from nbllm.settings import (
    Adapters,
    ConvertSettings,
    InitSettings,
    MergeSettings,
    PathLike,
    TextSettings,
)
from nbllm.settings.writing import ADAPTER_TYPES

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


def _base_and_adapter(model: PathLike, settings: ConvertSettings) -> tuple[ModelFile, Adapter | None]:
    """An adapter that is given by itself comes with what it knows of its base: settings, but no tensors."""
    is_folder = os.path.isdir(model) and settings.lora is None  # noqa: PTH112
    if is_folder and (name := named_base(Path(model))) is not None:
        try:
            base = open_model(name or "Its base", settings.offline, weights=False)
        except NbllmError as error:
            raise NbllmError(f"{model} is an adapter, so give -m BASE --lora {model}. {error}") from None
        return base, as_adapter(import_adapter(Path(model), base))
    file = find_file(model, settings.offline)
    if is_adapter(file) and settings.lora is None:
        if settings.to == "hf" and f"{file.architecture}.block_count" not in file.metadata:
            raise file.error(f"this adapter does not describe its base. Give -m BASE --lora {file.name}.")
        return replace(file, tensors={}), as_adapter(file)
    return checked_model(file), None if settings.lora is None else open_adapter(file, settings.lora)


def convert(model: PathLike, output: PathLike, settings: ConvertSettings | None = None) -> WrittenModel:
    """Writes a model or an adapter, from either format, as a GGUF or as a transformers or PEFT folder."""
    settings, path = settings or ConvertSettings(), Path(output)
    if settings.to == "hf":
        check_new_folder(path, [model])
    else:
        check_output(path, [model, settings.lora])
    file, adapter = _base_and_adapter(model, settings)
    if adapter and settings.type not in ADAPTER_TYPES:
        raise SettingError("type", f"must be one of {', '.join(ADAPTER_TYPES)} for an adapter")
    if not adapter:
        note_other_parts(file, are_kept=settings.to == "gguf" and not settings.text_only)
        file = text_model_alone(file) if settings.text_only else file
    if settings.to == "hf":
        dtype = dtype_named(settings.type)
        folder = export_adapter(adapter, file, dtype) if adapter else export_model(file, dtype)
        check_space(path, folder.nbytes)
        write_folder(folder, path)
        return _written(path, settings.type, folder.tensors)
    check_output(path, file.paths + (adapter.file.paths if adapter else []))
    if adapter:
        halves = {name: x.as_type(dtype_named(settings.type)) for name, x in adapter.file.tensors.items()}
        return _write(replace(adapter.file, tensors=halves), path, settings.type)
    converted = as_file_type(file, settings.type)
    changes = ((file.tensors[name].dtype, tensor.dtype) for name, tensor in converted.tensors.items())
    if any(old is not new and old not in FLOAT_TYPES and new not in FLOAT_TYPES for old, new in changes):
        log.warning("%s is quantized already. Quantizing the original would lose less.", file.name)
    return _write(converted, path, settings.type)


def merge(
    model: PathLike, lora: Adapters, output: PathLike, settings: MergeSettings | None = None
) -> MergedModel:
    """Writes the model with the adapters folded in. The tensors that they do not change keep their bytes."""
    settings = settings or MergeSettings()
    check_outputs([output, settings.modelfile], [model])
    file = open_model(model, settings.offline)
    adapters = open_adapters(file, lora)
    if not adapters:
        raise NbllmError("There is no adapter to merge. Give one with --lora.")
    inputs = [*file.paths, *(path for each in adapters for path in each.file.paths)]
    check_outputs([output, settings.modelfile], inputs)
    modelfile = None if settings.modelfile is None else Path(settings.modelfile)
    for_ollama = modelfile_for(file, Path(output), modelfile) if modelfile else ""
    note_other_parts(file)
    result, file_type = merged_model(file, adapters, settings.type, loss := RoundingLoss())
    written = _write(result, Path(output), file_type)
    if modelfile:
        write_modelfile(modelfile, for_ollama)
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
    return _write(
        as_file_type(checked_model(random_model(settings, text)), settings.type), Path(output), settings.type
    )


def _written(output: Path, file_type: str, tensors: Mapping[str, StoredTensor]) -> WrittenModel:
    parameters = sum(math.prod(x.shape) for name, x in tensors.items() if not name.startswith(ROPE_FACTORS))
    size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
    return WrittenModel(output=str(output), type=file_type, parameters=parameters, size_bytes=size)


def _write(model: ModelFile, output: Path, file_type: str) -> WrittenModel:
    check_space(output, model.nbytes)
    write_gguf(model, output)
    return _written(output, file_type, model.tensors)
