"""A whole fine-tuning job: check everything, train, and write the result."""

import functools
import logging
from dataclasses import dataclass, replace

from nbllm import host
from nbllm.dtypes import dtype_named
from nbllm.evaluation.preparation import host_shortfall, start
from nbllm.evaluation.scores import OnProgress
from nbllm.formats.gguf_writer import check_room_for, write_gguf
from nbllm.formats.model_file import StoredTensor
from nbllm.settings import DEFAULT_OUTPUT, FinetuneSettings, PathLike, TextSource
from nbllm.training.job import Job
from nbllm.training.loop import train
from nbllm.training.outline import FinetunePlan, outline
from nbllm.training.reporter import Reporter

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    status: str
    output: str
    steps: int
    #: The targets that counted in a loss, over all epochs.
    tokens_trained: int
    trainable_parameters: int
    #: None if nothing was held out.
    val_loss_before: float | None
    val_loss_after: float | None
    #: Over the training steps alone.
    tokens_per_s: float
    planned_memory_mib: float
    peak_memory_mib: float


def finetune(
    model: PathLike,
    text: TextSource,
    output: PathLike = DEFAULT_OUTPUT,
    settings: FinetuneSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> FinetuneResult:
    """Trains every weight of `model` on `text`, and writes a GGUF with the same metadata to `output`."""
    settings = settings or FinetuneSettings()
    job, out_type = Job(model, text, output, settings), dtype_named(settings.out_type)
    check_room_for(job.file.with_matrices_as(out_type), job.output)
    program = start(job.placed)
    report = Reporter(job.data.steps, job.log_path, on_progress)
    train(program, job.step, job.data, settings, report)
    trained = {
        name: StoredTensor(weight.shape, weight.dtype, functools.partial(program.read, weight))
        for name, weight in job.step.network.weights.items()
    }
    write_gguf(replace(job.file, tensors=job.file.tensors | trained).with_matrices_as(out_type), job.output)

    losses = [score.loss for score in report.held_out_scores]
    return FinetuneResult(
        status="completed",
        output=str(job.output),
        steps=report.steps,
        tokens_trained=report.tokens,
        trainable_parameters=job.trainable_parameters,
        val_loss_before=losses[0] if losses else None,
        val_loss_after=losses[-1] if losses else None,
        tokens_per_s=report.tokens / report.seconds,
        planned_memory_mib=job.placed.memory.total / 2**20,
        peak_memory_mib=host.peak_memory() / 2**20,
    )


def plan_finetune(
    model: PathLike,
    text: TextSource,
    output: PathLike = DEFAULT_OUTPUT,
    settings: FinetuneSettings | None = None,
    *,
    assume_gpu: int | None = None,
) -> FinetunePlan:
    """What `finetune` would do. `assume_gpu` plans for one card of so many bytes, present or not."""
    job = Job(model, text, output, settings or FinetuneSettings(), dry_run=True, assumed_memory=assume_gpu)
    if problem := host_shortfall(job.placed.memory):
        log.warning("%s", problem)
    return outline(job)
