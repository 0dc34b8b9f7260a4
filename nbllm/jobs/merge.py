"""Folds adapters into their model."""

from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.formats.file_types import note_larger_tensors
from nbllm.formats.ollama.modelfile import write_modelfile
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import check_outputs
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.models.loading import open_adapters, open_model
from nbllm.models.lora import chat_format_of, merged_model, modelfile_for
from nbllm.settings import Adapters, MergeSettings, PathLike
from nbllm.summary.written_model import MergedModel, write_model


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
    for_ollama = modelfile_for(file, chat_format_of(adapters), Path(output), modelfile) if modelfile else ""
    note_other_parts(file)
    result, file_type = merged_model(file, adapters, settings.type, loss := RoundingLoss())
    written = write_model(result, Path(output), file_type)
    if modelfile:
        write_modelfile(modelfile, for_ollama)
    loss.report("A wider --type keeps it, and so does running the base with the adapter.")
    if settings.type:
        note_larger_tensors(result, settings.type)
    return MergedModel(**vars(written), tuning_lost=loss.tuning_lost, rounding_error=loss.rounding_error)
