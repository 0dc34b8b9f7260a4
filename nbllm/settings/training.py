"""The settings of a fine-tuning run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from nbllm.errors import SettingError
from nbllm.settings.base import DataSource, PathLike
from nbllm.settings.running import RunSettings
from nbllm.settings.writing import ADAPTER_TYPES, FILE_TYPES
from nbllm.units import parse_duration

#: A number of steps, where 0 is never, or a duration such as "30m".
Interval: TypeAlias = int | str

OPTIMIZERS = ("adamw", "sgd", "adamw8bit", "lbfgs")
LINE_SEARCHES = ("armijo", "wolfe", "strong-wolfe")
SCHEDULES = ("constant", "linear", "cosine", "exponential")
TRAINED_TYPES = ("f32", "bf16")
DEFAULT_EPOCHS, DEFAULT_ITERATIONS = 2, 100
DEFAULT_LORA_RANK = 16
DEFAULT_OUTPUT, DEFAULT_ADAPTER = "finetuned-model.gguf", "finetuned-lora.gguf"

_ONLY_FOR_LBFGS = ("lbfgs_history", "line_search", "lbfgs_armijo", "lbfgs_wolfe", "lbfgs_tolerance")
_NOT_FOR_LBFGS = (
    "batch_size",
    "learning_rate",
    "learning_rate_min",
    "schedule",
    "warmup",
    "grad_clip",
    "weight_decay",
    "dtype",
)


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings):
    #: Tokens in an optimizer step, rounded to whole windows. None is one window.
    batch_size: int | None = None
    #: Tokens from the start of one window to the next. None is the context.
    stride: int | None = None
    #: None is 2, or 100 for L-BFGS, which takes one step in each.
    epochs: int | None = None
    #: Overrides `epochs`.
    steps: int | None = None
    #: Seconds, or a duration such as "8h". The run and its schedule are shortened to end within it.
    max_time: float | str | None = None
    shuffle: bool = True
    seed: int = 0
    #: The share that is held out: the end of one text, or else whole samples.
    val_split: float = 0.05
    #: Data to hold out instead.
    val_file: DataSource | None = None
    #: More data to score whenever the held-out data is, to show what the model forgets.
    watch_file: DataSource | None = None
    #: None is after each epoch, and at least every half hour.
    eval_every: Interval | None = None
    #: Write the weights whose held-out loss was lowest.
    keep_best: bool = False
    #: Stop after so many held-out scores without a new lowest. It implies `keep_best`.
    patience: int | None = None
    #: None is the output's name plus ".checkpoints".
    checkpoint_dir: PathLike | None = None
    #: None is every ten minutes. If this or the folder is given, the last checkpoint outlasts the run.
    checkpoint_every: Interval | None = None
    #: Go on from the checkpoint, if there is one.
    resume: bool = False
    optimizer: str = "adamw"
    #: For SGD.
    momentum: float = 0.0
    #: For L-BFGS: the steps that it remembers, the conditions for a step with their two constants, and the
    #: ratio of the gradient's norm to the weights' at which it has converged.
    lbfgs_history: int = 6
    line_search: str = "wolfe"
    lbfgs_armijo: float = 1e-4
    lbfgs_wolfe: float = 0.9
    lbfgs_tolerance: float = 1e-5
    #: None is 1e-5, or 2e-4 for LoRA.
    learning_rate: float | None = None
    #: None is exponential, as in llama-finetune, if there is a minimum; else constant. For LoRA it is linear.
    schedule: str | None = None
    #: Steps, or below 1 a share of the run, over which the rate rises. None is 0, or 0.03 for LoRA.
    warmup: float | None = None
    #: The largest norm of the whole gradient; 0 is no limit. None is 0, or 1 for LoRA.
    grad_clip: float | None = None
    #: If positive, the rate that the schedule ends at.
    learning_rate_min: float = -1.0
    #: The epochs that the fall takes. If not positive, all of them.
    decay_epochs: float = -1.0
    weight_decay: float = 0.0
    #: Keep the optimizer's state in host memory, and take its steps on the CPU.
    offload_optimizer: bool = False
    #: Compute each block's activations again in the backward pass. None does so if memory is short.
    recompute: bool | None = None
    #: The type of the matrices that train.
    dtype: str = "f32"
    #: The type that they are written in. None is `dtype`.
    out_type: str | None = None
    #: Where to write a Modelfile for Ollama. An adapter is then also merged, into OUTPUT-merged.gguf.
    modelfile: PathLike | None = None
    #: Train only so many blocks at the end, the final norm and an untied head.
    last_layers: int | None = None
    #: Regular expressions. A tensor trains only if its name has a match of `train` and none of `freeze`.
    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    #: Train only the tensors for whose names this is true.
    tensor_filter: Callable[[str], bool] | None = None
    #: Train a quantized model itself, not an adapter.
    full: bool = False
    #: Any of these four trains an adapter. The rank is 16 and alpha twice the rank, unless they are given.
    lora_rank: int | None = None
    lora_alpha: float | None = None
    #: Regular expressions. The default is every linear layer in the blocks.
    lora_targets: Sequence[str] = ()
    #: An adapter to go on training.
    lora: PathLike | None = None
    #: A JSON Lines file with a line for each step and each held-out score.
    log: PathLike | None = None
    #: The prompts that the report continues, before and after. By default they come from the held-out data.
    report_prompts: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts(
            "batch_size", "stride", "epochs", "steps", "last_layers", "lora_rank", "patience", "lbfgs_history"
        )
        self._require_counts("seed", least=0)
        self._require(
            "val_split", 0 <= self.val_split < 1, "at least 0 and below 1, to leave text to train on"
        )
        for setting in ("learning_rate", "lora_alpha"):
            value = getattr(self, setting)
            self._require(setting, value is None or 0 < value < 1e38, "a positive float32 number")
        for setting in ("warmup", "grad_clip"):
            self._require(setting, 0 <= (getattr(self, setting) or 0) < 1e38, "a number from 0 up")
        self._require("lora_rank", (self.lora_rank or 0) <= 4096, "at most 4096")
        self._require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        self._require("learning_rate_min", -math.inf < self.learning_rate_min < 1e38, "a float32 number")
        self._require("decay_epochs", math.isfinite(self.decay_epochs), "a finite number")
        self._require("weight_decay", 0 <= self.weight_decay <= 1, "between 0 and 1")
        self._require_one_of("optimizer", OPTIMIZERS)
        self._require_one_of("schedule", SCHEDULES)
        self._require_one_of("dtype", TRAINED_TYPES)
        self._require_one_of("out_type", FILE_TYPES)
        for setting in ("train", "freeze", "lora_targets"):
            self._require_patterns(setting)
        if isinstance(self.report_prompts, str):
            object.__setattr__(self, "report_prompts", (self.report_prompts,))
        for setting in ("eval_every", "checkpoint_every"):
            if isinstance(every := getattr(self, setting), str):
                self._require(setting, bool(parse_duration(every)), "a number of steps or a time such as 10m")
            else:
                self._require_counts(setting, least=0)
        self._require("max_time", self.max_seconds > 0, "a time such as 8h or 90m")
        self._require("lbfgs_history", self.lbfgs_history <= 100, "at most 100")
        if problem := self.line_search_problem():
            raise problem
        self._refuse_conflicts()

    def line_search_problem(self) -> SettingError | None:
        if self.line_search not in LINE_SEARCHES:
            return SettingError("line_search", f"must be one of {', '.join(LINE_SEARCHES)}")
        if not 0 < self.lbfgs_armijo < self.lbfgs_wolfe < 1:
            return SettingError(
                "lbfgs_wolfe", "must lie below 1 and above Armijo's constant, which is above 0"
            )
        return None if self.lbfgs_tolerance >= 0 else SettingError("lbfgs_tolerance", "cannot be negative")

    def _refuse_conflicts(self) -> None:
        """A setting that would have no effect is an error too."""
        is_lbfgs = self.optimizer == "lbfgs"
        for setting in _NOT_FOR_LBFGS if is_lbfgs else _ONLY_FOR_LBFGS:
            if getattr(self, setting) != getattr(type(self), setting):
                why = "searches for each step on all the data, in float32" if is_lbfgs else "is not L-BFGS"
                raise SettingError(setting, f"does not apply to {self.optimizer}, which {why}")
        if self.momentum and self.optimizer != "sgd":
            raise SettingError("momentum", f"is for sgd, and the optimizer is {self.optimizer}")
        if self.report_prompts and self.report is None:
            raise SettingError("report_prompts", "needs --report")
        if self.full and self.asks_for_lora:
            raise SettingError("full", "trains the model itself, so it cannot go with a LoRA setting")
        if self.schedule == "constant" and self.learning_rate_min > 0:
            raise SettingError("schedule", "is constant, so it would never reach the minimum rate")
        if self.schedule == "exponential" and self.learning_rate_min <= 0:
            raise SettingError("schedule", "is exponential, which needs a minimum rate to fall to")

    @property
    def uses_tensor_cores(self) -> bool:
        """A line search compares losses that differ by less than bf16's rounding."""
        return super().uses_tensor_cores or (self.matmul is None and self.optimizer != "lbfgs")

    @property
    def asks_for_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_alpha or self.lora_targets) or self.lora is not None

    @property
    def asks_for_checkpoints(self) -> bool:
        return self.checkpoint_every != 0 and (self.checkpoint_every, self.checkpoint_dir) != (None, None)

    @property
    def max_seconds(self) -> float:
        if isinstance(self.max_time, str):
            return parse_duration(self.max_time) or 0
        return math.inf if self.max_time is None else self.max_time

    def with_defaults(self, lora: bool) -> Self:
        """Fills in what depends on whether an adapter trains, which may depend on the model."""
        if lora and self.out_type not in (None, *ADAPTER_TYPES):
            way_out = "`nbllm merge` quantizes the result, and --full trains the model itself"
            raise SettingError("out_type", f"must be f32, f16 or bf16 for an adapter. {way_out}")
        settled = replace(self, keep_best=self.keep_best or self.patience is not None)
        if self.optimizer == "lbfgs":
            return settled
        decay = "exponential" if self.learning_rate_min > 0 else "constant"
        defaults: dict[str, Any] = {
            "learning_rate": 2e-4 if lora else 1e-5,
            "schedule": "linear" if lora else decay,
            "warmup": 0.03 if lora else 0,
            "grad_clip": 1.0 if lora else 0,
        }
        return replace(settled, **{key: each for key, each in defaults.items() if getattr(self, key) is None})
