"""The training loop."""

import logging
import math
import time

from nbllm.errors import Cancel, NbllmError
from nbllm.evaluation.scores import OnProgress, Phase, Progress, Score
from nbllm.evaluation.scoring import NotFiniteError, Scored, score_windows
from nbllm.runtime.program import Program
from nbllm.training.history import History
from nbllm.training.job import Job
from nbllm.training.keeper import RunKeeper
from nbllm.training.pace import Pace
from nbllm.training.step import OptimizerStoppedError, Task

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, job: Job, program: Program, keeper: RunKeeper, on_progress: OnProgress | None) -> None:
        self._job, self._program, self._keeper = job, program, keeper
        self._history: History = keeper.history
        self._pace: Pace = keeper.pace
        self._on_progress = job.ranks.cancellable(on_progress)
        self._epoch, self._epoch_score = 0, Score()

    def run(self) -> str:
        """Gives the run's status. The weights are then sound, and a cancelled run has its checkpoint."""
        try:
            status = self._until_stopped()
        except Cancel:
            status = "cancelled"
        self._require_sound_weights()
        if status == "cancelled" and self._history.steps:
            self._keeper.checkpoint()
        return status

    def _until_stopped(self) -> str:
        history, pace, settings = self._history, self._pace, self._job.settings
        while True:
            is_due = any(timer.is_due(history.steps) for timer in pace.evaluations)
            total, is_due = self._job.ranks.agreed(
                (pace.total_steps(self._job.data.steps, history.steps), is_due)
            )
            if is_due or history.steps in (0, total):
                self._evaluate()
            if (
                settings.patience
                and history.held_out.scores_since_best >= settings.patience
                and history.steps < total
            ):
                return "early_stopped"
            if history.steps == total:
                return "iteration_limit" if settings.optimizer == "lbfgs" else "completed"
            if self._keeper.is_checkpoint_due():
                self._require_sound_weights()
                self._keeper.checkpoint()
            try:
                self._step(total)
            except OptimizerStoppedError as stop:
                self._evaluate()
                return str(stop)

    def _step(self, total: int) -> None:
        data, history, start = self._job.data, self._history, time.perf_counter()
        epoch, chosen = history.steps // data.steps_per_epoch + 1, data.windows_of_step(history.steps)

        def on_batch(done: int, score: Score) -> None:
            self._on_progress(Progress.of("search", score, done, len(chosen)))

        self._pace.begin_step(history.steps)
        task = Task(data.training, chosen, history.steps, total, data.steps_per_epoch, on_batch)
        outcome = self._job.step.take(self._program, task)
        if not math.isfinite(outcome.score.loss + outcome.gradient_norm):
            raise self._not_finite("gradient" if math.isfinite(outcome.score.loss) else "loss")
        history.add_step(
            epoch, outcome, int(data.training.lengths[chosen].sum()), time.perf_counter() - start
        )
        self._epoch_score = outcome.score + (self._epoch_score if epoch == self._epoch else Score())
        self._epoch = epoch
        speed = history.tokens_per_s, history.seconds / history.steps * (total - history.steps)
        try:
            self._on_progress(
                Progress.of(
                    "train", self._epoch_score, history.steps, total, *speed, epoch, outcome.learning_rate
                )
            )
        finally:
            history.write_log()

    def _evaluate(self) -> None:
        history, pace = self._history, self._pace
        due = [phase for phase in self._job.data.scored if history.steps not in history.tracks[phase].losses]
        if due:
            pace.evaluation_seconds = sum(self._score(phase).seconds for phase in due)
            for timer in pace.evaluations:
                timer.restart()

    def _score(self, phase: Phase) -> Scored:
        job, history, track = self._job, self._history, self._history.tracks[phase]
        windows = job.data.scored[phase].first(track.windows)
        allowance = math.inf if track.windows else self._pace.evaluation_allowance / len(job.data.scored)
        try:
            scored = score_windows(
                job.step.network, self._program, windows, phase, self._on_progress, allowance
            )
        except NotFiniteError:
            raise self._not_finite(f"{phase} loss") from None
        if (count := len(scored.windows)) < len(windows):
            log.info("--max-time leaves room to score %d of the %d %s windows.", count, len(windows), phase)
        history.add_score(track, scored)
        history.write_log()
        score, (epochs, rest) = scored.score, divmod(history.steps, job.data.steps_per_epoch)
        log.info(
            "%s, %s: loss %.4f ± %.4f, perplexity %.5g, accuracy %.1f%%",
            phase.capitalize().replace("-", " "),
            f"step {history.steps}" if rest else f"epoch {epochs}" if epochs else "before training",
            score.loss,
            score.stderr,
            score.perplexity,
            100 * score.accuracy,
        )
        if track is history.held_out:
            self._keeper.keep_if_best()
        return scored

    def _require_sound_weights(self) -> None:
        """A step's loss is that before its update, so only another pass shows what the update has done."""
        job, history = self._job, self._history
        if history.steps and history.steps not in history.held_out.losses:
            try:
                score_windows(job.step.network, self._program, job.data.training.first(1), "score")
            except NotFiniteError:
                raise self._not_finite("loss") from None

    def _not_finite(self, quantity: str) -> NbllmError:
        """The best weights were good when they were kept, so they are still worth writing."""
        if self._history.steps == 0:
            return NbllmError(
                f"The {quantity} is not finite before any training: the model's weights are damaged."
            )
        result = "no result was written"
        if best := self._keeper.best_step:
            self._keeper.write_weights_of(best, is_sound=False)
            result = f"{self._job.output} has the best weights, those of step {best}"
        return NbllmError(
            f"The {quantity} is not finite after step {self._history.steps}, so the run stopped and "
            f"{result}. Try a lower learning rate (-lr), or --grad-clip 1."
        )
