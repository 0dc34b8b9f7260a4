"""Running statistics of token losses, and the progress reports that carry them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nbllm.dtypes import Array
from nbllm.evaluation.intervals import perplexity_of

#: "search" is a trial of L-BFGS's line search.
Phase: TypeAlias = Literal["prepare", "train", "search", "held-out", "watched", "score"]


@dataclass(frozen=True)
class Score:
    """Sums over some tokens. Scores add up."""

    tokens: int = 0
    loss_sum: float = 0.0
    squared_loss_sum: float = 0.0
    top_choices: int = 0

    @classmethod
    def of(cls, losses: Array, hits: Array) -> "Score":
        return cls(len(losses), float(losses.sum()), float((losses * losses).sum()), int(hits.sum()))

    def __add__(self, other: "Score") -> "Score":
        return Score(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def loss(self) -> float:
        return self.loss_sum / self.tokens

    @property
    def stderr(self) -> float:
        """The standard error of the mean loss, as llama-perplexity has it: as if tokens were independent."""
        variance = max(0.0, self.squared_loss_sum / self.tokens - self.loss * self.loss)
        return math.sqrt(variance / max(1, self.tokens - 1))

    @property
    def accuracy(self) -> float:
        return self.top_choices / self.tokens

    @property
    def perplexity(self) -> float:
        return perplexity_of(self.loss)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a job stands. A callback gets one after every training step and every batch that is scored."""

    phase: Phase
    #: Steps in training, bytes while a large data set is prepared, and otherwise windows.
    done: int
    total: int
    #: The mean so far in this epoch or scoring pass, with its standard error and the share of top choices.
    loss: float
    stderr: float
    accuracy: float
    tokens_per_s: float
    seconds_left: float
    #: In training only. Epochs count from 1.
    epoch: int | None = None
    learning_rate: float | None = None

    @classmethod
    def of(
        cls,
        phase: Phase,
        score: Score,
        done: int,
        total: int,
        tokens_per_s: float = 0.0,
        seconds_left: float = 0.0,
        epoch: int | None = None,
        learning_rate: float | None = None,
    ) -> "Progress":
        loss, stderr, accuracy = (score.loss, score.stderr, score.accuracy) if score.tokens else (0, 0, 0)
        return cls(
            phase=phase,
            done=done,
            total=total,
            loss=loss,
            stderr=stderr,
            accuracy=accuracy,
            tokens_per_s=tokens_per_s,
            seconds_left=seconds_left,
            epoch=epoch,
            learning_rate=learning_rate,
        )


OnProgress: TypeAlias = Callable[[Progress], object]
