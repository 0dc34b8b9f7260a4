"""What has happened in a run, as the lines of its log. A checkpoint holds them, so the log can be remade."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from nbllm.evaluation.scores import Score
from nbllm.formats.output import writing
from nbllm.training.step import Outcome

LOG_VERSION = 1
Line: TypeAlias = dict[str, Any]


class History:
    def __init__(self, log_path: Path | None, earlier: Iterable[Line] = ()) -> None:
        self.lines: list[Line] = []
        self.evaluations: list[Line] = []
        self.steps = self.tokens = self.tokens_read = 0
        #: In training steps alone.
        self.seconds = 0.0
        self._log_path, self._logged = log_path, 0
        for line in earlier:
            self._add(line)

    def _add(self, line: Line) -> None:
        self.lines.append(line)
        if "step" in line:
            self.steps, self.tokens = line["step"], self.tokens + line["tokens"]
            self.seconds, self.tokens_read = (
                self.seconds + line["seconds"],
                self.tokens_read + line["tokens_read"],
            )
        else:
            self.evaluations.append(line)

    def add_step(self, epoch: int, outcome: Outcome, tokens_read: int, seconds: float) -> None:
        score = outcome.score
        self._add(
            {
                "step": self.steps + 1,
                "epoch": epoch,
                "loss": score.loss,
                "lr": outcome.learning_rate,
                "tokens": score.tokens,
                "tokens_read": tokens_read,
                "accuracy": score.accuracy,
                "grad_norm": outcome.gradient_norm,
                "seconds": seconds,
            }
        )

    def add_evaluation(self, score: Score, windows: int) -> None:
        self._add(
            {
                "after_step": self.steps,
                "val_loss": score.loss,
                "val_stderr": score.stderr,
                "val_accuracy": score.accuracy,
                "val_windows": windows,
            }
        )

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_read / self.seconds if self.steps else 0.0

    @property
    def is_evaluated(self) -> bool:
        return bool(self.evaluations) and self.evaluations[-1]["after_step"] == self.steps

    @property
    def best(self) -> Line:
        return min(self.evaluations, key=lambda line: line["val_loss"])

    @property
    def evaluations_since_best(self) -> int:
        return len(self.evaluations) - 1 - self.evaluations.index(self.best) if self.evaluations else 0

    def write_log(self) -> None:
        """The first call starts the file again, which drops any lines from after the checkpoint."""
        if self._log_path and self._logged < len(self.lines):
            with writing(self._log_path), self._log_path.open("a" if self._logged else "w") as file:
                for line in self.lines[self._logged :]:
                    file.write(json.dumps(line | {"version": LOG_VERSION}) + "\n")
            self._logged = len(self.lines)
