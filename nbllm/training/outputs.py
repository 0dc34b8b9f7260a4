"""Where a run writes, and its result: an adapter, or the model with its frozen tensors as they were."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm import cluster
from nbllm.dtypes import dtype_named
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.file_types import note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.ollama.modelfile import write_modelfile
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import check_outputs
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.models.loading import open_adapter
from nbllm.models.lora import merged_model, modelfile_for
from nbllm.models.parametrization import Reader
from nbllm.models.weights import Weights
from nbllm.settings import FinetuneSettings, PathLike
from nbllm.settings.training import DEFAULT_ADAPTER, DEFAULT_OUTPUT
from nbllm.training.checkpoints.store import CheckpointStore, first_values
from nbllm.training.selection import uses_lora

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    result: Path
    #: The file type of the tensors that train, if the user chose one.
    out_type: str | None
    chat: ChatFormat
    #: Ollama takes no adapters, so a Modelfile needs the whole model too.
    merged: Path | None
    modelfile: Path | None
    modelfile_text: str
    checkpoints: CheckpointStore


def choose_outputs(
    model: ModelFile,
    output: PathLike | None,
    chat: ChatFormat,
    settings: FinetuneSettings,
    inputs: Sequence[object],
) -> Outputs:
    """Refuses any that cannot be written, or that would replace one of `inputs`."""
    lora = uses_lora(model, settings)
    default = DEFAULT_ADAPTER if lora else DEFAULT_OUTPUT
    result = Path(default if output is None else output)
    modelfile = Path(settings.modelfile) if settings.modelfile else None
    merged = result.with_stem(f"{result.stem}-merged") if lora and modelfile else None
    paths = [result, merged, settings.log, settings.report, modelfile]
    cluster.current().on_first(lambda: check_outputs(paths, inputs))
    text = modelfile_for(model, chat, merged or result, modelfile) if modelfile else ""
    if merged or not lora:
        note_other_parts(model)
    return Outputs(
        result, settings.out_type, chat, merged, modelfile, text, CheckpointStore(result, settings)
    )


def _result(weights: Weights, outputs: Outputs, read: Reader, loss: RoundingLoss) -> ModelFile:
    file_type, trained = outputs.out_type or weights.tuning.dtype.name.lower(), weights.export(read)
    if weights.tuning.adapters:
        adapter = weights.tuning.adapters[0].file
        typed = {name: tensor.as_type(dtype_named(file_type)) for name, tensor in trained.items()}
        return outputs.chat.applied_to(replace(adapter, tensors=adapter.tensors | typed))
    tuned = loss.watching(with_tensors(weights.model, trained, file_type), weights.model, trained)
    return outputs.chat.applied_to(tuned)


def result_bytes(weights: Weights, outputs: Outputs) -> int:
    size = _result(weights, outputs, first_values, RoundingLoss()).nbytes  # which reads no values
    if outputs.merged:
        size += merged_model(weights.model, weights.tuning.adapters, None, RoundingLoss())[0].nbytes
    return size


def write_result(weights: Weights, outputs: Outputs, read: Reader) -> None:
    result = _result(weights, outputs, read, loss := RoundingLoss())
    write_gguf(result, outputs.result)
    loss.report("A wider --out-type keeps it.")
    if outputs.out_type and not weights.tuning.adapters:
        note_larger_tensors(result, outputs.out_type)
    if outputs.chat.template and weights.tuning.adapters:
        log.warning(
            "The adapter holds its chat template, which nbllm uses and `nbllm merge` writes into the model. "
            "With --lora, llama.cpp does not read it, so give it the same --chat-template."
        )
    elif outputs.chat.template:
        log.info("The model's chat template is now the one that it was trained with.")


def write_for_ollama(base: ModelFile, outputs: Outputs) -> None:
    """From the result on disk."""
    if outputs.merged:
        model, _ = merged_model(base, [open_adapter(base, outputs.result)], None, loss := RoundingLoss())
        write_gguf(model, outputs.merged)
        loss.report("`nbllm merge --type f16 --modelfile` keeps it.")
    if outputs.modelfile:
        write_modelfile(outputs.modelfile, outputs.modelfile_text)
