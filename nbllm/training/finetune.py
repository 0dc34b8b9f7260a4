"""A whole fine-tuning job: check everything, train, and write the result."""

import logging
from dataclasses import dataclass

from nbllm import host
from nbllm.errors import NbllmError
from nbllm.evaluation.budget import note_compromises, start
from nbllm.evaluation.scores import OnProgress
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.training.job import Job
from nbllm.training.keeper import RunKeeper
from nbllm.training.loop import Loop
from nbllm.training.outline import FinetunePlan, outline

log = logging.getLogger(__name__)

_ENDINGS = {
    "early_stopped": "The held-out loss has stopped falling, so the run ends early.",
    "converged": "L-BFGS has converged.",
    "search_failed": "The line search found no lower loss, so the run ends with the last accepted weights.",
}


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    #: completed, early_stopped or cancelled. For L-BFGS also converged, iteration_limit or search_failed.
    status: str
    #: None if the run was cancelled.
    output: str | None
    #: The output is a LoRA adapter, not a whole model.
    is_adapter: bool
    #: The folder to resume from, if a checkpoint remains.
    checkpoint: str | None
    #: These counts include what was done before a resumption.
    steps: int
    #: The targets that counted in a loss, over all epochs.
    tokens_trained: int
    trainable_parameters: int
    #: None if nothing was held out.
    val_loss_before: float | None
    val_loss_after: float | None
    #: With `keep_best`, the step whose weights were written. `val_loss_after` is then its loss.
    best_step: int | None
    #: Tokens read, targets or not, over the time in training steps.
    tokens_per_s: float
    planned_memory_mib: float
    peak_memory_mib: float


def _train_and_write(job: Job, keeper: RunKeeper, on_progress: OnProgress | None) -> str:
    program = start(job.choice)
    keeper.attach(program)
    try:
        status = Loop(job, program, keeper, on_progress).run()
        if status == "search_failed" and not keeper.history.steps:
            raise NbllmError("The first line search found no lower loss, so nothing was trained or written.")
        if status != "cancelled":
            keeper.finish()
    except NbllmError as error:
        if not keeper.saved_step:
            job.checkpoints.discard()  # best weights are of no use without a checkpoint
            raise
        intact = f"The checkpoint of step {keeper.saved_step:,} in {job.checkpoints.folder} is intact."
        raise NbllmError(f"{error} {intact}") from None
    return status


def finetune(
    model: PathLike,
    text: DataSource,
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> FinetuneResult:
    """Trains `model` on `text`, and writes a GGUF with the same metadata, or an adapter, to `output`.

    If `on_progress` raises `Cancel` once training has begun, the run writes a checkpoint and returns.
    """
    job = Job(model, text, output, settings or FinetuneSettings(), on_progress)
    job.choice = job.budget.checked(job.choice, job.ways_out)
    try:
        job.checkpoints.claim()
        keeper = RunKeeper(job)
        status, history = _train_and_write(job, keeper, on_progress), keeper.history
    finally:
        job.checkpoints.release()
    if status in _ENDINGS:
        log.info("%s", _ENDINGS[status])
    elif status != "cancelled" and history.steps < job.data.steps:
        log.info("--max-time left room for %d of the %d steps.", history.steps, job.data.steps)
    if keeper.best_step == 0 and status != "cancelled":
        log.warning("No step lowered the held-out loss, so the weights are written as they were.")

    losses = [line["val_loss"] for line in history.evaluations]
    last_loss = losses[-1] if history.is_evaluated else None
    return FinetuneResult(
        status=status,
        output=None if status == "cancelled" else str(job.output),
        is_adapter=bool(job.tuning.adapters),
        checkpoint=str(job.checkpoints.folder) if job.checkpoints.latest.exists() else None,
        steps=history.steps,
        tokens_trained=history.tokens,
        trainable_parameters=job.trainable_parameters,
        val_loss_before=losses[0] if losses else None,
        val_loss_after=last_loss if keeper.best_step is None else min(losses),
        best_step=keeper.best_step,
        tokens_per_s=history.tokens_per_s,
        planned_memory_mib=job.choice.planned_bytes / 2**20,
        peak_memory_mib=host.peak_memory() / 2**20,
    )


def plan_finetune(
    model: PathLike,
    text: DataSource,
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    assume_gpu: int | None = None,
    on_progress: OnProgress | None = None,
) -> FinetunePlan:
    """What `finetune` would do. `assume_gpu` plans for one card of so many bytes, present or not."""
    job = Job(model, text, output, settings or FinetuneSettings(), on_progress, assume_gpu)
    problem = job.budget.refusal(job.choice, job.ways_out)
    if problem is None:
        note_compromises(job.choice)
    elif job.choice.placed.refused or job.settings.max_memory:
        raise NbllmError(problem)
    else:  # the plan may be for a machine with more memory
        log.warning("%s", problem)
    return outline(job)
