"""Writes what was trained: an adapter, or the model with its frozen tensors as they were."""

import functools
from collections.abc import Callable
from dataclasses import replace

from nbllm.dtypes import Array, dtype_named
from nbllm.formats.file_types import note_larger_tensors, with_tensors
from nbllm.formats.gguf_writer import check_room_for, write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph.tensor import Tensor
from nbllm.training.job import Job

Reader = Callable[[Tensor], Array]


def _result(job: Job, read: Reader, loss: RoundingLoss) -> ModelFile:
    file_type = job.settings.out_type or job.settings.dtype
    trained = {
        weight.name: StoredTensor(weight.shape, weight.dtype, functools.partial(read, weight))
        for weight in job.step.network.weights.trained
    }
    if not job.tuning.adapters:
        return loss.watching(with_tensors(job.file, trained, file_type), job.file, trained)
    adapter = job.tuning.adapters[0].file
    typed = {name: tensor.as_type(dtype_named(file_type)) for name, tensor in trained.items()}
    return replace(adapter, tensors=adapter.tensors | typed)


def check_room(job: Job) -> None:
    check_room_for(_result(job, lambda _: NotImplemented, RoundingLoss()), job.output)


def save(job: Job, read: Reader) -> None:
    loss = RoundingLoss()
    result = _result(job, read, loss)
    write_gguf(result, job.output)
    loss.report("A wider --out-type keeps it.")
    if job.settings.out_type and not job.tuning.adapters:
        note_larger_tensors(result, job.settings.out_type)
