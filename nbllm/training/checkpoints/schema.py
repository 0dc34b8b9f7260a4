"""What a checkpoint says beside its tensors, as types that are checked when one is opened."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nbllm.evaluation.measures import Measure
from nbllm.training.run import Choices, Conventions

Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**53)]
#: Finite, and far enough from overflow that sums and squares are too.
Number = Annotated[float, Meta(ge=-1e100, le=1e100)]
_Tokens = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


class _Step(Struct):
    step: Positive
    epoch: Positive
    loss: Number
    lr: Number
    tokens: Count
    tokens_read: Count
    accuracy: Number
    grad_norm: Number
    seconds: Annotated[float, Meta(ge=1e-9, le=1e12)]


class _Score(Struct):
    after_step: Count
    windows: Positive


class _Units(Struct):
    sums: list[Number]
    counts: Annotated[list[Positive], Meta(min_length=1)]


class _Lbfgs(Struct, forbid_unknown_fields=True):
    loss: Number | None = None
    iterations: Count = 0
    pairs: list[tuple[Count, Annotated[float, Meta(ge=1e-100, le=1e100)]]] = []


class BestWeights(Struct):
    steps_done: Positive


class StoredRun(Struct):
    """A `Run`, and digests of what it reads. A resumed run must have the same."""

    #: The settings that a resumed run takes over, by their names.
    settings: dict[str, bool | int | float | str | None]
    #: The keys are the words of the message that names a difference.
    contents: dict[str, str | None]
    conventions: Conventions
    choices: Choices


class Checkpoint(BestWeights):
    run: StoredRun
    steps: Positive
    finished: bool
    best_step: Count | None
    #: The lines of the log, and the measures that the verdict may need, by text and step.
    history: list[dict[str, Any]]
    measures: list[tuple[Literal["held-out", "watched"], Count, Measure]]
    optimizer: dict[str, Any]
    method: dict[str, Any]
    seconds: Seconds
    evaluation_seconds: Seconds
    windows_at_once: Positive
    recompute: bool
    threads: Annotated[int, Meta(ge=1, le=1024)]
    #: The first step whose weights could be kept as the best.
    first_kept: Count = 0
    #: Each prompt and reply of --replay. Unless they are mixed into the data, each token has its base's loss.
    replay: list[tuple[_Tokens, _Tokens]] = []
    replay_losses: list[list[Number]] = []
    #: The version of the way in which its data was read. Under another, the same files may give other tokens.
    reading: int = 3

    def __post_init__(self) -> None:
        self._check_history()
        self._check_measures()
        lbfgs = msgspec.convert(self.optimizer, _Lbfgs)
        _require(lbfgs.iterations <= self.steps_done, "It has more iterations than steps")
        slots = sorted(slot for slot, _ in lbfgs.pairs)
        _require(slots == list(range(len(slots))), "Its L-BFGS history has gaps")
        scored = [len(reply) for _, reply in self.replay] if self.replay_losses else []
        _require(scored == list(map(len, self.replay_losses)), "Its replayed replies and their losses differ")

    def _check_history(self) -> None:
        msgspec.convert(self.history, list[dict[str, Number]])
        steps = [msgspec.convert(line, _Step).step for line in self.history if "step" in line]
        _require(
            steps == list(range(1, len(steps) + 1)) and len(steps) == self.steps_done, "Its log lacks steps"
        )
        for line in self.history:
            for prefix in ("val_", "watch_"):
                if any(key.startswith(prefix) for key in line):
                    score = msgspec.convert({key.removeprefix(prefix): x for key, x in line.items()}, _Score)
                    _require(score.after_step <= self.steps_done, "It has a score of a later step")

    def _check_measures(self) -> None:
        firsts: dict[str, Measure] = {}
        for text, _, measure in self.measures:
            for units in measure.units.values():
                msgspec.convert(vars(units), _Units)
                _require(len(units.sums) == len(units.counts), "Its losses and counts differ in number")
            _require(
                measure.is_of_same_data(firsts.setdefault(text, measure)),
                "Its scores are of different windows",
            )
