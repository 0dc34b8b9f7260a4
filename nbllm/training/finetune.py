"""A whole fine-tuning job: check everything, train, and write the result."""

import logging
from dataclasses import dataclass

from nbllm import host
from nbllm.errors import NbllmError
from nbllm.evaluation.budget import note_compromises, start
from nbllm.evaluation.scores import OnProgress
from nbllm.settings import FinetuneSettings, PathLike, TextSource
from nbllm.training.job import Job
from nbllm.training.loop import train
from nbllm.training.outline import FinetunePlan, outline
from nbllm.training.reporter import Reporter
from nbllm.training.saving import check_room, save

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    status: str
    output: str
    #: The output is a LoRA adapter, not a whole model.
    is_adapter: bool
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
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> FinetuneResult:
    """Trains `model` on `text`, and writes a GGUF with the same metadata, or an adapter, to `output`."""
    job = Job(model, text, output, settings or FinetuneSettings())
    choice = job.budget.checked(job.choice, job.ways_out)
    check_room(job)
    program = start(choice)
    report = Reporter(job.data.steps, job.log_path, on_progress)
    train(program, job.step, job.data, job.settings, report)
    save(job, program.read)

    losses = [score.loss for score in report.held_out_scores]
    return FinetuneResult(
        status="completed",
        output=str(job.output),
        is_adapter=bool(job.tuning.adapters),
        steps=report.steps,
        tokens_trained=report.tokens,
        trainable_parameters=job.trainable_parameters,
        val_loss_before=losses[0] if losses else None,
        val_loss_after=losses[-1] if losses else None,
        tokens_per_s=report.tokens / report.seconds,
        planned_memory_mib=choice.planned_bytes / 2**20,
        peak_memory_mib=host.peak_memory() / 2**20,
    )


def plan_finetune(
    model: PathLike,
    text: TextSource,
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    assume_gpu: int | None = None,
) -> FinetunePlan:
    """What `finetune` would do. `assume_gpu` plans for one card of so many bytes, present or not."""
    job = Job(model, text, output, settings or FinetuneSettings(), assume_gpu)
    problem = job.budget.refusal(job.choice, job.ways_out)
    if problem is None:
        note_compromises(job.choice)
    elif job.choice.placed.refused or job.settings.max_memory:
        raise NbllmError(problem)
    else:  # the plan may be for a machine with more memory
        log.warning("%s", problem)
    return outline(job)
