"""What a job tells its caller as it goes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

#: "search" is L-BFGS's line search, "trial" is of -lr auto, and "general" is the check for forgetting.
Phase: TypeAlias = Literal[
    "prepare",
    "train",
    "search",
    "held-out",
    "watched",
    "score",
    "trial",
    "general",
    "answer",
    "round",
    "teacher",
    "reference",
]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a job stands. A callback gets one after every training step and every batch that is scored."""

    phase: Phase
    #: Steps in training, bytes while a large data set is prepared, replies that are written, or else windows.
    done: int
    total: int
    #: The mean so far in this epoch or scoring pass, with its standard error and the share of top choices.
    loss: float = 0.0
    stderr: float = 0.0
    accuracy: float = 0.0
    tokens_per_s: float = 0.0
    seconds_left: float = 0.0
    #: In training only. Epochs count from 1.
    epoch: int | None = None
    learning_rate: float | None = None
    #: Of the last step: the share of its pairs that were ranked rightly, or its replies' mean reward.
    ranked: float | None = None
    reward: float | None = None


OnProgress: TypeAlias = Callable[[Progress], object]
