"""A run from its plan to its result: any teacher or reference, the loop, and the file."""

import functools
import logging

from nbllm import cluster
from nbllm.errors import Cancel, NbllmError
from nbllm.planning.budget import Plan, start
from nbllm.progress import OnProgress
from nbllm.training.checkpoints.checkpointer import Checkpointer, affordable_interval
from nbllm.training.history import History
from nbllm.training.inputs import Inputs, base_of
from nbllm.training.loop import Loop
from nbllm.training.outputs import Outputs, result_bytes, write_result
from nbllm.training.pace import Pace
from nbllm.training.rate_search import settle_rate
from nbllm.training.reference import score_reference
from nbllm.training.step import Step
from nbllm.training.teaching import run_teacher
from nbllm.training.validation import DivergedError, Validator

log = logging.getLogger(__name__)

_ENDINGS = {
    "early_stopped": "The held-out loss has stopped falling, so the run ends early.",
    "converged": "L-BFGS has converged.",
    "search_failed": "The line search found no lower loss, so the run ends with the last accepted weights.",
}


def train(
    inputs: Inputs,
    outputs: Outputs,
    plan: Plan[Step],
    history: History,
    started: float,
    on_progress: OnProgress | None,
) -> str:
    """Writes the result too, and gives the status. The run's memory is free on return."""
    ranks = cluster.current()
    step = plan.work
    store = outputs.checkpoints
    on_progress = ranks.cancellable(on_progress)
    size = result_bytes(inputs.weights, outputs)
    interval = ranks.on_first(lambda: affordable_interval(step, outputs, size, inputs.settings))
    pace = Pace(inputs, started, size)
    try:
        run_teacher(inputs, plan, store, history, pace, on_progress)
        if replay := inputs.data.replay:
            replay.write(
                base_of(inputs.model, inputs.settings), inputs.tokenizer, inputs.settings, pace.planned
            )
        program = start(plan, timings=history.timings)
        score_reference(step, program, history.steps, pace, on_progress)
    except Cancel:
        return "cancelled"
    checkpointer = Checkpointer(inputs, store, plan, program, history, pace, interval)
    validator = Validator(inputs, step, program, history, pace, checkpointer.save_if_best, on_progress)
    prepare = functools.partial(settle_rate, inputs, step, program, pace.planned, on_progress)
    loop = Loop(step, program, inputs.data, history, pace, validator, checkpointer, on_progress, prepare)

    def write(kept_step: int | None, is_final: bool = False) -> None:
        """The weights that were kept at a step, or else those in the program."""
        read = program.read if kept_step is None else store.best_weights(kept_step)
        write_result(inputs.weights, outputs, read, is_final)

    with checkpointer.reassuring():
        try:
            status = loop.run()
        except DivergedError as error:
            # The best weights were good when they were kept. A file that is only rounded is a result too.
            has_rounded = inputs.weights.tuning.keeps_types
            has_best = checkpointer.best_step and inputs.settings.keep_best
            best = checkpointer.best_step if has_best or has_rounded else None
            if best is not None:
                ranks.on_first(lambda: write(best, is_final=True))
            raise error.explained(
                history.steps, best, outputs.staged(outputs.result), may_clip=not has_rounded
            ) from None
        if status == "cancelled":
            return status
        if status == "search_failed" and not history.steps:
            raise NbllmError("The first line search found no lower loss, so nothing was trained or written.")
        kept_step = None if history.written_step == history.steps else history.written_step
        with checkpointer.finishing(outputs.is_quantized_next):
            ranks.on_first(lambda: write(kept_step))
    if status in _ENDINGS:
        log.info("%s", _ENDINGS[status])
    elif history.steps < inputs.data.steps:
        log.info("--max-time left room for %d of the %d steps.", history.steps, inputs.data.steps)
    return status


def let_go(inputs: Inputs, outputs: Outputs, status: str) -> None:
    """Frees the checkpoint folder, once nothing more is scored against a teacher."""
    if inputs.data.teacher and status != "cancelled":
        inputs.data.teacher.cache.close()
        outputs.checkpoints.discard_caches()
    outputs.checkpoints.release()
