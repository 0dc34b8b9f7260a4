"""-lr auto: chooses the learning rate from short trials, each a small copy of the whole run."""

import logging
import math
import time

import numpy as np

from nbllm import cluster
from nbllm.dtypes import element_of
from nbllm.inference.scoring import Score
from nbllm.progress import OnProgress
from nbllm.runtime.program import Program
from nbllm.training.checkpoints.store import first_values
from nbllm.training.data import TrainingData
from nbllm.training.resolving import usual_rate
from nbllm.training.setup import Training
from nbllm.training.step import Step

log = logging.getLogger(__name__)

MOST_TRIALS = 4
#: Of the run's steps, for each trial; and of a trial's windows, for its score.
TRIAL_SHARE = 0.07
SCORED_SHARE = 0.3
FEWEST_STEPS = 3
#: From one trial's rate to the next.
RATIO = 3.0
#: The best rate falls by about this power of a run's length.
LENGTH_EXPONENT = 0.3


def trial_steps(steps: int) -> int:
    """Gives 0 if the run is too short for trials to tell anything."""
    count = round(TRIAL_SHARE * steps)
    return count if count >= FEWEST_STEPS else 0


def scoring_windows(data: TrainingData, steps: int) -> list[int]:
    """The windows that score a trial end the first epoch, so the held-out data has no say."""
    wanted = max(2, math.ceil(SCORED_SHARE * steps))
    last_steps = range(max(0, data.steps_per_epoch - wanted), data.steps_per_epoch)
    return [window for done in last_steps for window in data.windows_of_step(done)]


def _lowest(losses: dict[int, float]) -> float:
    """Finds where the parabola through the best trial and its neighbours is lowest, in steps of RATIO."""
    best = min(losses, key=losses.__getitem__)
    below, above = (losses.get(best + side, math.inf) - losses[best] for side in (-1, 1))
    if not 0 < below + above < math.inf:
        return best
    return best + (below - above) / (below + above) / 2


class RateSearch:
    def __init__(
        self, step: Step, program: Program, data: TrainingData, on_progress: OnProgress, seconds: float
    ) -> None:
        """`seconds` is the run's --max-time."""
        self._seconds = seconds
        self._step = step
        self._program = program
        self._data = data
        self._on_progress = on_progress

    def _reset(self) -> None:
        step = self._step
        for weight in step.weights.trained:
            step.restore(self._program, weight, first_values(weight))
        for state in step.optimizer_state:
            step.restore(self._program, state, np.zeros(state.shape, element_of(state.dtype)))

    def _unseen_loss(self, steps: int) -> float:
        """Scores a trial by the measure that the held-out data is judged by."""
        losses = self._step.held_out
        body = self._step.body
        ranks = cluster.current()
        own = scoring_windows(self._data, steps)[ranks.rank :: ranks.size]
        score = Score()
        for batch, _ in self._data.training.batches(own, body.rows, body.sharing_limit):
            cross_entropies, hits = losses.run(self._program, losses.name, batch)
            figures = losses.figures(self._program, batch)
            score += Score.of(cross_entropies if figures is None else figures[:, -1], hits)
        loss = sum(ranks.gather(score), Score()).loss
        return loss if math.isfinite(loss) else math.inf

    def _trial(self, rate: float, steps: int, number: int) -> float:
        self._step.optimizer.schedule.peak = rate
        for done in range(steps):
            score = self._step.take(self._program, done, steps, lambda _: None).score
            if not math.isfinite(score.loss):
                break
            place = number * steps + done + 1, MOST_TRIALS * steps
            self._on_progress(score.progress("trial", *place, learning_rate=rate))
        loss = self._unseen_loss(steps)
        self._reset()
        log.info("A trial of %d steps at -lr %.2g gives a loss of %.4f.", steps, rate, loss)
        return loss

    def _steps_in_time(self, rate: float) -> int:
        """Times one step to count those that fit, if there is a limit."""
        if self._seconds == math.inf:
            return self._data.steps
        self._step.optimizer.schedule.peak = rate
        started = time.monotonic()
        self._step.take(self._program, 0, 1, lambda _: None)
        steps = int(self._seconds / (time.monotonic() - started) / (1 + MOST_TRIALS * TRIAL_SHARE))
        self._reset()
        return cluster.current().agreed(steps)

    def best_rate(self, guess: float, run_steps: int) -> float:
        """Walks from the guess until the loss rises on both sides. The weights end as they began."""
        run_steps = min(run_steps, self._steps_in_time(guess))
        # Windows that a trial has trained on could not score it.
        steps = min(trial_steps(run_steps), int(self._data.steps_per_epoch / (1 + SCORED_SHARE)) - 1)
        if steps < FEWEST_STEPS:
            log.info("The run is too short for trials of the learning rate, so it uses -lr %.2g.", guess)
            return guess
        shortening = (run_steps / steps) ** LENGTH_EXPONENT
        losses: dict[int, float] = {}
        while len(losses) < MOST_TRIALS:
            best = min(losses, key=lambda at: (losses[at], at), default=0)
            untried = [at for at in (best, best - 1, best + 1) if at not in losses]
            if not untried:
                break
            losses[untried[0]] = self._trial(guess * shortening * RATIO ** untried[0], steps, len(losses))
        lowest = _lowest(losses) if math.isfinite(min(losses.values())) else min(losses) - 1
        rate = float(f"{guess * RATIO**lowest:.2g}")
        log.info("A longer run does best at a lower rate than a trial does, so this one uses -lr %.2g.", rate)
        return rate


def settle_rate(
    training: Training, step: Step, program: Program, steps: int, on_progress: OnProgress
) -> None:
    """Gives the schedule its rate, if that is still to be chosen."""
    settings = training.settings
    if settings.learning_rate != "auto":
        return
    search = RateSearch(step, program, training.data, on_progress, settings.max_seconds)
    chosen = training.saved.learning_rate if training.saved else None
    step.optimizer.schedule.peak = chosen or search.best_rate(usual_rate(settings, training.weights), steps)
