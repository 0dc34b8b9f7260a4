"""What a checkpoint says beside its tensors, as types that are checked when one is opened."""

import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nbllm.runtime.precision import Products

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
    ranked: Number = 0
    reward: Number = 0
    equal_groups: Number = 0
    reply_tokens: Number = 0


class _Judged(Struct):
    after_step: Count
    objective: Number
    windows: Positive
    ranked: Number = 0
    reward: Number = 0


class _Score(Struct):
    after_step: Count
    loss: Number
    stderr: Number
    accuracy: Number
    windows: Positive
    kl: Number = 0
    objective: Number = 0


class _Units(Struct, forbid_unknown_fields=True):
    sums: list[Number]
    counts: Annotated[list[Positive], Meta(min_length=1)]

    def __post_init__(self) -> None:
        _require(len(self.sums) == len(self.counts), "Its losses and counts differ in number")


class _Lbfgs(Struct, forbid_unknown_fields=True):
    loss: Number | None = None
    iterations: Count = 0
    pairs: list[tuple[Count, Annotated[float, Meta(ge=1e-100, le=1e100)]]] = []


class _Settings(Struct, rename={"context": "-c", "batch": "-b", "matmul": "--matmul"}):
    """Those that a resumed run takes over."""

    context: Positive
    batch: Positive
    matmul: Literal["auto"] | Products


class _Identity(Struct):
    settings: _Settings
    contents: dict[str, str | None]


class BestWeights(Struct):
    steps_done: Positive


class Description(BestWeights):
    identity: _Identity
    steps: Positive
    finished: bool
    best_step: Count | None
    history: list[dict[str, Any]]
    unit_losses: list[tuple[Literal["held-out", "watched", "divergence", "objective"], Count, _Units]]
    optimizer: _Lbfgs
    seconds: Seconds
    evaluation_seconds: Seconds
    date: datetime.date
    windows_at_once: Positive
    recompute: bool
    threads: Annotated[int, Meta(ge=1, le=1024)]
    cpu_products: Products | None = None
    reading: Positive = 1
    #: It holds the logarithm of each vector that must stay negative.
    keeps_signs: bool = False
    right_answers: list[tuple[Count, list[bool]]] = []
    #: The first step whose weights could be kept as the best.
    first_kept: Count = 0
    #: The rate that -lr auto chose, and each prompt and reply of --replay.
    learning_rate: Annotated[float, Meta(gt=0, lt=1e38)] | None = None
    replay: list[tuple[_Tokens, _Tokens]] = []
    #: The base's cross-entropy of each token of those replies. There are none if they are mixed into the
    #: data.
    replay_losses: list[list[Number]] = []
    #: For DPO and KTO, the untrained model's log-likelihoods.
    reference: list[tuple[Count, Annotated[list[Number], Meta(min_length=1, max_length=2)]]] = []
    held_out_reference: list[Number] = []

    def __post_init__(self) -> None:
        steps = [msgspec.convert(line, _Step).step for line in self.history if "step" in line]
        _require(
            steps == list(range(1, len(steps) + 1)) and len(steps) == self.steps_done, "Its log lacks steps"
        )
        for line in self.history:
            kinds: dict[str, type[_Score | _Judged]] = {
                x: _Score for x in ("val_", "watch_") if f"{x}loss" in line
            }
            if "val_objective" in line:
                kinds.setdefault("val_", _Judged)
            for prefix, kind in kinds.items():
                score = msgspec.convert({key.removeprefix(prefix): x for key, x in line.items()}, kind)
                _require(score.after_step <= self.steps_done, "It has a score of a later step")
        counts = {(phase, tuple(units.counts)) for phase, _, units in self.unit_losses}
        _require(len(counts) == len(dict(counts)), "Its scores are of different windows")
        _require(self.optimizer.iterations <= self.steps_done, "It has more iterations than steps")
        scored = [len(reply) for _, reply in self.replay] if self.replay_losses else []
        _require(scored == list(map(len, self.replay_losses)), "Its replayed replies and their losses differ")
        slots = sorted(slot for slot, _ in self.optimizer.pairs)
        _require(slots == list(range(len(slots))), "Its L-BFGS history has gaps")


def migrated(description: dict[str, Any], matmul: str | None) -> dict[str, Any]:
    """Without `cpu_products`, "f32" also stands for the default, which was f32 on the CPU and bf16 on a card.

    `matmul` is the setting of the run that resumes, which tells the two apart.
    """
    if description.get("cpu_products"):
        return description
    identity = description["identity"]
    if identity["settings"]["--matmul"] == "f32" and matmul is None:
        identity = identity | {"settings": identity["settings"] | {"--matmul": "auto"}}
    return description | {"identity": identity, "cpu_products": "f32"}
