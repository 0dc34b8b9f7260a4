"""Scores every reply with the untrained model, once, so that DPO and KTO never hold a second model."""

import math
import time

from nbllm import cluster
from nbllm.errors import NotFiniteError
from nbllm.progress import OnProgress, Progress
from nbllm.runtime.program import Program
from nbllm.training.objectives.preferences import Preference
from nbllm.training.pace import Pace
from nbllm.training.step import Step

#: Scoring a step's replies takes about this share of the time that training on them does.
SCORING_SHARE = 0.45


def score_reference(step: Step, program: Program, done: int, pace: Pace, on_progress: OnProgress) -> None:
    """The program must still have the weights that the run began with. What a checkpoint has is kept.

    Under --max-time, it stops once there are as many steps as the rest of the time allows.
    """
    objective = step.objective
    ranks = cluster.current()
    if not (isinstance(objective, Preference) and objective.has_reference):
        return
    data = objective.data
    started = time.monotonic()
    missing = [
        number
        for number in range(min(data.steps, data.steps_per_epoch))
        if not all(row in data.reference for row in data.training.rows_of(data.windows_of_step(number)))
    ]
    for count, number in enumerate(missing, 1):
        for of_rank in ranks.gather(objective.reference_of(number, step.runner(program))):
            if not all(math.isfinite(sum(values)) for values in of_rank.values()):
                raise NotFiniteError(
                    "The loss is not finite before any training: the model's weights are damaged."
                )
            data.reference |= of_rank
        seconds = (time.monotonic() - started) / count
        left = seconds * (len(missing) - count)
        on_progress(Progress(phase="reference", done=count, total=len(missing), seconds_left=left))
        is_enough = done <= number and (number + 1 - done) * seconds / SCORING_SHARE >= pace.seconds_left
        if count < len(missing) and ranks.agreed(is_enough):
            pace.planned = number + 1
            return
