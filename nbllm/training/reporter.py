"""Tells the outside about a run: the progress callback, and the JSON Lines log."""

import json
import logging
from pathlib import Path

from nbllm.evaluation.scores import OnProgress, Progress, Score
from nbllm.formats.output import writing

log = logging.getLogger(__name__)

LOG_VERSION = 1


class Reporter:
    def __init__(self, total_steps: int, log_path: Path | None, on_progress: OnProgress | None) -> None:
        self.on_progress = on_progress
        self.steps = self.tokens = 0
        self.seconds = 0.0
        self.held_out_scores: list[Score] = []
        self._total_steps, self._log_path = total_steps, log_path
        self._epoch, self._epoch_score = 0, Score()
        self._log_started = False

    def trained(
        self, epoch: int, score: Score, gradient_norm: float, learning_rate: float, seconds: float
    ) -> None:
        self._epoch_score = score + (self._epoch_score if epoch == self._epoch else Score())
        self._epoch = epoch
        self.steps += 1
        self.tokens += score.tokens
        self.seconds += seconds
        self._write(
            step=self.steps,
            epoch=epoch,
            loss=score.loss,
            lr=learning_rate,
            tokens=score.tokens,
            accuracy=score.accuracy,
            grad_norm=gradient_norm,
            seconds=seconds,
        )
        if self.on_progress:
            self.on_progress(
                Progress(
                    phase="train",
                    done=self.steps,
                    total=self._total_steps,
                    loss=self._epoch_score.loss,
                    stderr=self._epoch_score.stderr,
                    accuracy=self._epoch_score.accuracy,
                    tokens_per_s=self.tokens / self.seconds,
                    seconds_left=self.seconds / self.steps * (self._total_steps - self.steps),
                    epoch=epoch,
                    learning_rate=learning_rate,
                )
            )

    def held_out(self, score: Score) -> None:
        self.held_out_scores.append(score)
        self._write(
            after_step=self.steps, val_loss=score.loss, val_stderr=score.stderr, val_accuracy=score.accuracy
        )
        log.info(
            "Held out, %s: loss %.4f ± %.4f, perplexity %.5g, accuracy %.1f%%",
            f"epoch {self._epoch}" if self.steps else "before training",
            score.loss,
            score.stderr,
            score.perplexity,
            100 * score.accuracy,
        )

    def _write(self, **fields: float) -> None:
        if self._log_path is not None:
            with writing(self._log_path), self._log_path.open("a" if self._log_started else "w") as file:
                file.write(json.dumps({**fields, "version": LOG_VERSION}) + "\n")
            self._log_started = True
