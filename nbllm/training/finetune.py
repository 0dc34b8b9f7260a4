"""A whole fine-tuning job: check everything, train, and write the result."""

import logging
from pathlib import Path

from nbllm import cluster
from nbllm.errors import Cancel, NbllmError
from nbllm.evaluation.budget import note_compromises, start
from nbllm.evaluation.scores import OnProgress
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.training.history import History
from nbllm.training.job import Job
from nbllm.training.keeper import RunKeeper
from nbllm.training.loop import Loop
from nbllm.training.outline import FinetunePlan, outline
from nbllm.training.result import FinetuneResult, result_of
from nbllm.training.result_file import write_for_ollama
from nbllm.training.samples import sample_prompts
from nbllm.training.verdict import Judgement, judge

log = logging.getLogger(__name__)

_ENDINGS = {
    "early_stopped": "The held-out loss has stopped falling, so the run ends early.",
    "converged": "L-BFGS has converged.",
    "search_failed": "The line search found no lower loss, so the run ends with the last accepted weights.",
}


def _train_and_write(job: Job, on_progress: OnProgress | None) -> tuple[str, History, int]:
    """Gives the status, and the step whose weights were written. The run's memory is free on return."""
    keeper = RunKeeper(job)
    keeper.attach(program := start(job.choice, timings=job.timings))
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
    return status, keeper.history, keeper.history.steps if keeper.best_step is None else keeper.best_step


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
    with cluster.together("finetune", settings := settings or FinetuneSettings()) as ranks:
        job = Job(model, text, output, settings, on_progress)
        job.choice = job.budget.checked(job.choice, job.ways_out)
        prompts = [] if job.settings.report is None else sample_prompts(job)  # a bad one should fail now
        try:
            ranks.on_first(job.checkpoints.claim)
            ending = _train_and_write(job, on_progress)
        finally:
            job.checkpoints.release()
        return ranks.on_first(lambda: _conclude(job, *ending, prompts, on_progress))


def _conclude(
    job: Job,
    status: str,
    history: History,
    written_step: int,
    prompts: list[list[int]],
    on_progress: OnProgress | None,
) -> FinetuneResult:
    if status == "cancelled":
        return result_of(job, history, status, Judgement())
    if status in _ENDINGS:
        log.info("%s", _ENDINGS[status])
    elif history.steps < job.data.steps:
        log.info("--max-time left room for %d of the %d steps.", history.steps, job.data.steps)

    done = f"The run itself is done, and its result is in {job.output}."
    try:
        write_for_ollama(job)
        result = result_of(job, history, status, judge(job, history, written_step, on_progress))
        if job.settings.report is not None:
            from nbllm.training.report import write_run_report  # Matplotlib takes a second to import

            write_run_report(Path(job.settings.report), job, history, result, prompts)
    except Cancel:
        return result_of(job, history, status, Judgement(findings=("Stopped before the verdict.",)))
    except NbllmError as error:
        raise NbllmError(f"{error} {done}") from None
    except BaseException as interruption:
        interruption.add_note(done)
        raise
    return result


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
    with cluster.together("plan", settings := settings or FinetuneSettings()):
        return _plan(Job(model, text, output, settings, on_progress, assume_gpu))


def _plan(job: Job) -> FinetunePlan:
    problem = job.budget.refusal(job.choice, job.ways_out)
    if problem is None:
        note_compromises(job.choice)
    elif job.choice.placed.refused or job.settings.max_memory:
        raise NbllmError(problem)
    else:  # the plan may be for a machine with more memory
        log.warning("%s", problem)
    return outline(job)
