"""Changes the format or the weight types of a model or an adapter."""

import os
from dataclasses import replace
from pathlib import Path

from nbllm import file_guards
from nbllm.dtypes import dtype_named
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.adapter import Adapter, as_adapter
from nbllm.formats.file_types import as_file_type, file_type_of, note_requantizing, with_own_types
from nbllm.formats.huggingface import write_folder
from nbllm.formats.model_file import ModelFile
from nbllm.formats.other_parts import note_other_parts, text_model_alone
from nbllm.formats.output import check_space, claim_new_folder, claim_outputs
from nbllm.models.hf.exporting import export_model
from nbllm.models.hf.peft import export_adapter, import_adapter, named_base
from nbllm.models.loading import checked_model, find_file, is_adapter, open_adapter, open_model
from nbllm.quantizing.writing import WrittenModel, describe_written, write_model
from nbllm.settings import ConvertSettings, PathLike
from nbllm.settings.writing import ADAPTER_TYPES


def _base_and_adapter(model: PathLike, settings: ConvertSettings) -> tuple[ModelFile, Adapter | None]:
    """An adapter that is given by itself comes with what it knows of its base: settings, but no tensors."""
    is_folder = os.path.isdir(model) and settings.lora is None  # noqa: PTH112
    if is_folder and (name := named_base(Path(model))) is not None:
        try:
            base = open_model(name or "Its base", settings, weights=False)
        except NbllmError as error:
            raise NbllmError(f"{model} is an adapter, so give -m BASE --lora {model}. {error}") from None
        return base, as_adapter(import_adapter(Path(model), base))
    file = find_file(model, settings, tokenizes=False)
    if is_adapter(file) and settings.lora is None:
        if settings.to == "hf" and f"{file.architecture}.block_count" not in file.metadata:
            raise file.error(f"this adapter does not describe its base. Give -m BASE --lora {file.name}.")
        return replace(file, tensors={}), as_adapter(file)
    return checked_model(file), None if settings.lora is None else open_adapter(file, settings.lora)


@file_guards.job()
def convert(model: PathLike, output: PathLike, settings: ConvertSettings | None = None) -> WrittenModel:
    """Writes a model or an adapter, from either format, as a GGUF or as a transformers or PEFT folder."""
    settings = settings or ConvertSettings()
    path = Path(output)
    if settings.to == "hf":
        claim_new_folder(path, [model])
    else:
        claim_outputs([path], [model, settings.lora])
    file, adapter = _base_and_adapter(model, settings)
    if adapter:
        adapter.require_only_pairs("converted")
    file_type = settings.type or "f32"
    if adapter and file_type not in ADAPTER_TYPES:
        raise SettingError("type", f"must be one of {', '.join(ADAPTER_TYPES)} for an adapter")
    if not adapter:
        note_other_parts(file, are_kept=settings.to == "gguf" and not settings.text_only)
        file = text_model_alone(file) if settings.text_only else file
    if settings.to == "hf":
        dtype = dtype_named(file_type)
        folder = (
            export_adapter(adapter, file, dtype, settings.text_only) if adapter else export_model(file, dtype)
        )
        check_space(path, folder.nbytes)
        write_folder(folder, path)
        return describe_written(path, file_type, folder.tensors)
    claim_outputs([path], file.paths + (adapter.file.paths if adapter else []))
    if adapter:
        halves = {name: x.as_type(dtype_named(file_type)) for name, x in adapter.file.tensors.items()}
        return write_model(replace(adapter.file, tensors=halves), path, file_type)
    if settings.type is None and settings.text_only:
        return write_model(with_own_types(file), path, file_type_of(file))
    converted = as_file_type(file, file_type)
    note_requantizing(file, converted)
    return write_model(converted, path, file_type)
