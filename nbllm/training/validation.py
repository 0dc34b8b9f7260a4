"""Scores the held-out and watched data as a run goes."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from nbllm.errors import NbllmError, NotFiniteError
from nbllm.evaluation.scoring import Scored, score_windows
from nbllm.progress import OnProgress, Phase
from nbllm.runtime.program import Program
from nbllm.training.history import History, Track
from nbllm.training.inputs import Inputs
from nbllm.training.objectives.base import FeedbackObjective
from nbllm.training.pace import Pace, Timer, evaluation_intervals
from nbllm.training.step import Step

log = logging.getLogger(__name__)


class DivergedError(Exception):
    """The argument names what is not finite."""

    def explained(self, steps: int, written_step: int | None, result: Path, may_clip: bool) -> NbllmError:
        if steps == 0:
            return NbllmError(
                f"The {self} is not finite before any training: the model's weights are damaged."
            )
        written = "no result was written"
        if written_step is not None:
            written = f"{result} has the best weights, those of step {written_step}"
        clipping = ", or --grad-clip 1" if may_clip else ""
        return NbllmError(
            f"The {self} is not finite after step {steps}, so the run stopped and {written}. "
            f"Try a lower learning rate (-lr){clipping}."
        )


class Validator:
    def __init__(
        self,
        inputs: Inputs,
        step: Step,
        program: Program,
        history: History,
        pace: Pace,
        on_held_out_score: Callable[[], None],
        on_progress: OnProgress,
    ) -> None:
        self._data = inputs.data
        self._patience = inputs.settings.patience
        self._replies = inputs.replies
        self._step = step
        self._program = program
        self._history = history
        self._pace = pace
        self._on_held_out_score = on_held_out_score
        self._on_progress = on_progress
        self._timers = list(map(Timer, evaluation_intervals(inputs.settings, inputs.data)))

    def is_due(self) -> bool:
        return any(timer.is_due(self._history.steps) for timer in self._timers)

    def has_lost_patience(self) -> bool:
        return self._patience is not None and self._history.judged.scores_since_best >= self._patience

    def validate(self) -> None:
        """Scores whatever has no score at this step yet."""
        history = self._history
        due = [phase for phase in self._data.scored if history.steps not in history.tracks[phase].losses]
        objective = self._step.objective
        seconds = list[float]()
        if (
            isinstance(objective, FeedbackObjective)
            and self._data.held_out
            and history.steps not in history.judged.losses
        ):
            seconds.append(self._judge(objective))
        seconds += [self._validate(phase).seconds for phase in due]
        if seconds:
            self._pace.evaluation_seconds = sum(seconds)
            for timer in self._timers:
                timer.restart()

    def _allowance(self, track: Track) -> float:
        return math.inf if track.windows else self._pace.evaluation_allowance / len(self._data.evaluated)

    def _when(self) -> str:
        epochs, rest = divmod(self._history.steps, self._data.steps_per_epoch)
        return f"step {self._history.steps}" if rest else f"epoch {epochs}" if epochs else "before training"

    def _judge(self, objective: FeedbackObjective) -> float:
        """Gives the seconds that it took."""
        history = self._history
        track = self._history.judged
        started = time.perf_counter()
        runner = self._step.runner(self._program)
        total = track.windows or len(self._data.held_out)
        try:
            judged = objective.judge(history.steps, runner, total, self._allowance(track), self._on_progress)
        except NotFiniteError:
            raise DivergedError("held-out loss") from None
        if judged.windows < total:
            log.info("--max-time leaves room to score %d of the %d held-out samples.", judged.windows, total)
        history.add_judged(judged)
        history.write_log()
        figures = f"loss {judged.units.loss:.4f}"
        if "reward" in judged.figures:
            figures = f"reward {judged.figures['reward']:.4g}"
        elif "ranked" in judged.figures:
            figures += f", ranked rightly {judged.figures['ranked']:.1%}"
        log.info("Held out, %s: %s", self._when(), figures)
        self._on_held_out_score()
        return time.perf_counter() - started

    def _validate(self, phase: Phase) -> Scored:
        data = self._data
        history = self._history
        track = self._history.tracks[phase]
        windows = data.scored[phase].first(track.windows)
        allowance = self._allowance(track)
        losses = self._step.held_out if track is history.held_out else self._step.cross_entropy
        try:
            scored = score_windows(losses, self._program, windows, phase, self._on_progress, allowance)
        except NotFiniteError:
            raise DivergedError(f"{phase} loss") from None
        if (count := len(scored.windows)) < len(windows):
            log.info("--max-time leaves room to score %d of the %d %s windows.", count, len(windows), phase)
        rights = self._replies.rights(scored) if track is history.held_out else []
        history.add_score(track, scored, rights)
        history.write_log()
        score = scored.score
        when = self._when()
        figures = f"loss {score.loss:.4f} ± {score.stderr:.4f}, perplexity {score.perplexity:.5g}"
        if scored.figures.size:
            figures = f"KL divergence {history.divergence.losses[history.steps]:.4g}, {figures}"
        name = phase.capitalize().replace("-", " ")
        right = f", right answers {sum(rights) / len(rights):.1%}" if any(rights) else ""
        log.info("%s, %s: %s, token accuracy %.1f%%%s", name, when, figures, 100 * score.accuracy, right)
        if track is history.held_out:
            self._on_held_out_score()
        return scored

    def require_sound_weights(self) -> None:
        """A step's loss is that before its update, so only another pass shows what the update has done."""
        if self._history.steps and self._history.steps not in self._history.judged.losses:
            try:
                score_windows(self._step.cross_entropy, self._program, self._data.training.first(1), "score")
            except NotFiniteError:
                raise DivergedError("loss") from None
