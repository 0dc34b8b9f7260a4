"""Scores the held-out and watched data as a run goes."""

import logging
import math
from collections.abc import Callable
from pathlib import Path

from nbllm.errors import NbllmError, NotFiniteError
from nbllm.evaluation.scoring import Scored, score_windows
from nbllm.progress import OnProgress, Phase
from nbllm.runtime.program import Program
from nbllm.training.history import History
from nbllm.training.inputs import Inputs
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
        self._data, self._patience = inputs.data, inputs.settings.patience
        self._replies = inputs.replies
        self._step, self._program, self._history, self._pace = step, program, history, pace
        self._on_held_out_score, self._on_progress = on_held_out_score, on_progress
        self._timers = list(map(Timer, evaluation_intervals(inputs.settings, inputs.data)))

    def is_due(self) -> bool:
        return any(timer.is_due(self._history.steps) for timer in self._timers)

    def has_lost_patience(self) -> bool:
        return self._patience is not None and self._history.judged.scores_since_best >= self._patience

    def validate(self) -> None:
        """Scores whatever has no score at this step yet."""
        history = self._history
        due = [phase for phase in self._data.scored if history.steps not in history.tracks[phase].losses]
        if due:
            self._pace.evaluation_seconds = sum(self._validate(phase).seconds for phase in due)
            for timer in self._timers:
                timer.restart()

    def _validate(self, phase: Phase) -> Scored:
        data, history, track = self._data, self._history, self._history.tracks[phase]
        windows = data.scored[phase].first(track.windows)
        allowance = math.inf if track.windows else self._pace.evaluation_allowance / len(data.scored)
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
        score, (epochs, rest) = scored.score, divmod(history.steps, data.steps_per_epoch)
        when = f"step {history.steps}" if rest else f"epoch {epochs}" if epochs else "before training"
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
        if self._history.steps and self._history.steps not in self._history.held_out.losses:
            try:
                score_windows(self._step.cross_entropy, self._program, self._data.training.first(1), "score")
            except NotFiniteError:
                raise DivergedError("loss") from None
