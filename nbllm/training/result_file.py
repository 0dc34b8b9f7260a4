"""What a run writes: an adapter, or the model with its frozen tensors as they were."""

import logging
from dataclasses import replace
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from nbllm.datasets.template import TEMPLATE_KEY
from nbllm.dtypes import dtype_named
from nbllm.formats.file_types import note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.ollama.modelfile import write_modelfile
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.models.loading import open_adapter
from nbllm.models.merging import merged_model
from nbllm.training.checkpoints import Reader, first_values, stored_tensors
from nbllm.training.job import Job

log = logging.getLogger(__name__)


def _result(job: Job, read: Reader, loss: RoundingLoss) -> ModelFile:
    file_type = job.settings.out_type or job.settings.dtype
    source = job.tuning.adapters[0].file if job.tuning.adapters else job.file
    trained = {
        name: tensor.reshaped(source.tensors[name].shape)
        for name, tensor in stored_tensors(job.step.weights.trained, read).items()
    }
    if job.tuning.adapters:
        typed = {name: tensor.as_type(dtype_named(file_type)) for name, tensor in trained.items()}
        return replace(source, tensors=source.tensors | typed)
    return _with_template(loss.watching(with_tensors(job.file, trained, file_type), job.file, trained), job)


def _with_template(model: ModelFile, job: Job) -> ModelFile:
    if not job.new_template:
        return model
    # Served with any other, the model would not see what it was trained on.
    kept = {key: value for key, value in model.metadata.items() if not key.startswith(TEMPLATE_KEY)}
    return replace(model, metadata=kept | {TEMPLATE_KEY: GGUFValue(job.new_template, GGUFValueType.STRING)})


def result_bytes(job: Job) -> int:
    size = _result(job, first_values, RoundingLoss()).nbytes  # which reads no values
    return size + (
        merged_model(job.file, job.tuning.adapters, None, RoundingLoss())[0].nbytes if job.merged else 0
    )


def write_for_ollama(job: Job) -> None:
    """From the result on disk."""
    if job.merged:
        model, _ = merged_model(job.file, [open_adapter(job.file, job.output)], None, loss := RoundingLoss())
        write_gguf(_with_template(model, job), job.merged)
        loss.report("`nbllm merge --type f16 --modelfile` keeps it.")
    if job.settings.modelfile and job.modelfile:
        write_modelfile(Path(job.settings.modelfile), str(job.modelfile))
        if job.new_template and job.file.serving:
            log.warning("The Modelfile keeps Ollama's chat format. See that it matches --chat-template.")


def write_result(job: Job, read: Reader) -> None:
    loss = RoundingLoss()
    result = _result(job, read, loss)
    write_gguf(result, job.output)
    loss.report("A wider --out-type keeps it.")
    if job.settings.out_type and not job.tuning.adapters:
        note_larger_tensors(result, job.settings.out_type)
    if job.new_template and job.tuning.adapters:
        log.warning("An adapter holds no chat template, so serve it with the one that it was trained with.")
    elif job.new_template:
        log.info("The model's chat template is now the one that it was trained with.")
