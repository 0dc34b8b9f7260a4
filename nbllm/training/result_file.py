"""What a run writes: an adapter, or the model with its frozen tensors as they were."""

import logging
from dataclasses import replace

from gguf import GGUFValue, GGUFValueType

from nbllm.datasets.template import TEMPLATE_KEY
from nbllm.dtypes import dtype_named
from nbllm.formats.file_types import note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.training.checkpoints import Reader, stored_tensors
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
    model = with_tensors(job.file, trained, file_type)
    if job.new_template:  # served with any other, the model would not see what it was trained on
        kept = {key: value for key, value in model.metadata.items() if not key.startswith(TEMPLATE_KEY)}
        model = replace(
            model, metadata=kept | {TEMPLATE_KEY: GGUFValue(job.new_template, GGUFValueType.STRING)}
        )
    return loss.watching(model, job.file, trained)


def result_bytes(job: Job) -> int:
    return _result(job, lambda _: NotImplemented, RoundingLoss()).nbytes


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
