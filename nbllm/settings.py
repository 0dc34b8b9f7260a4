"""The settings of each job, with their defaults and ranges. Light to import, so that `--help` is quick."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TextIO, TypeAlias

from nbllm.errors import SettingError

PathLike: TypeAlias = str | os.PathLike[str]
#: The path of a text file, or an open text stream such as `io.StringIO`.
TextSource: TypeAlias = PathLike | TextIO
#: A LoRA adapter's path, or a list whose entries are paths or (path, strength) pairs. Their effects add up.
Adapters: TypeAlias = PathLike | Sequence[PathLike | tuple[PathLike, float]]

OPTIMIZERS = ("adamw", "sgd", "adamw8bit")
SCHEDULES = ("constant", "linear", "cosine", "exponential")
TRAINED_TYPES = ("f32", "bf16")
ADAPTER_TYPES = ("f32", "f16", "bf16")
FILE_TYPES = (*ADAPTER_TYPES, "q8_0", "q6_k", "q5_k_m", "q5_1", "q5_0", "q4_k_m", "q4_1", "q4_0")
DEFAULT_CONTEXT = 512
DEFAULT_LORA_RANK = 16
DEFAULT_OUTPUT, DEFAULT_ADAPTER = "finetuned-model.gguf", "finetuned-lora.gguf"

PRESETS = {
    name: dict(
        zip(
            ("width", "feed_forward", "layers", "heads", "kv_heads", "vocabulary", "context", "tied"),
            values,
            strict=True,
        )
    )
    for name, values in {
        "tiny": (128, 384, 4, 4, 2, 1024, 512, True),
        "135m": (576, 1536, 30, 9, 3, 49152, 8192, True),
        "1b": (2048, 8192, 16, 32, 8, 128256, 8192, True),
        "9b": (4096, 14336, 37, 32, 8, 128256, 8192, False),
    }.items()
}


def _compiled(setting: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise SettingError(setting, f"has the invalid pattern {pattern!r}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class _Settings:
    def __post_init__(self) -> None:
        pass

    def _require(self, setting: str, holds: bool, rule: str) -> None:
        if not holds:
            raise SettingError(setting, f"must be {rule}, not {getattr(self, setting)!r}")

    def _require_counts(self, *settings: str, least: int = 1) -> None:
        for setting in settings:
            value = getattr(self, setting)
            holds = value is None or (hasattr(value, "__index__") and value >= least)
            self._require(setting, holds, f"a whole number from {least} up")

    def _require_one_of(self, setting: str, choices: tuple[str, ...]) -> None:
        is_default = getattr(self, setting) == getattr(type(self), setting)
        self._require(
            setting, is_default or getattr(self, setting) in choices, f"one of {', '.join(choices)}"
        )

    def _require_patterns(self, setting: str) -> None:
        if isinstance(patterns := getattr(self, setting), str):  # one pattern, not a list of letters
            object.__setattr__(self, setting, patterns := (patterns,))
        for pattern in patterns:
            _compiled(setting, pattern)


@dataclass(frozen=True, kw_only=True)
class TextSettings(_Settings):
    """How a text becomes tokens."""

    #: Use no network: a hub id must already be on disk.
    offline: bool = False
    #: Keep the file's byte-order mark, carriage returns and final newline.
    verbatim: bool = False
    #: Expand \n, \r, \t, \', \", \\ and \xHH.
    escape: bool = False
    #: Read control tokens such as <|im_start|> as tokens, not as their letters.
    parse_special: bool = False


@dataclass(frozen=True, kw_only=True)
class RunSettings(TextSettings):
    """What scoring and training share."""

    #: Tokens in a window. None is 512, or the model's length if that is less; 0 is the model's length.
    context: int | None = None
    #: Tokens in memory at once, in whole windows. None is 512 tokens, or whatever fits in memory.
    micro_batch_size: int | None = None
    #: Bytes of host memory for the whole process. None is what is free, within any container's limit.
    max_memory: int | None = None
    #: Zero or less is one for each physical core.
    threads: int = 0
    #: Layers on the GPU: the head, then the blocks from the last down. "auto" is as many as fit.
    gpu_layers: int | Literal["auto", "all"] = "auto"
    #: The cards to use, such as ("CUDA0", "CUDA1"). None is the first, and the others if it is too small.
    devices: tuple[str, ...] | None = None
    #: Each is "REGEX=BUFFER", and places the weights whose names contain a match. The first match wins.
    override_tensors: tuple[str, ...] = ()

    def overrides(self) -> list[tuple[re.Pattern[str], str]]:
        pairs = []
        for override in self.override_tensors:
            pattern, _, buffer = override.rpartition("=")
            if not pattern or not re.fullmatch(r"CPU|CPU_Mapped|CUDA_Host|CUDA\d+", buffer):
                buffers = "CPU, CPU_Mapped, CUDA_Host or a card such as CUDA0"
                raise SettingError(
                    "override_tensors", f"must be REGEX=BUFFER, with {buffers}, not {override!r}"
                )
            pairs.append((_compiled("override_tensors", pattern), buffer))
        return pairs

    def __post_init__(self) -> None:
        is_count = type(self.gpu_layers) is int and self.gpu_layers >= 0
        self._require("gpu_layers", is_count or self.gpu_layers in ("auto", "all"), "a count, auto or all")
        are_cards = all(re.fullmatch(r"CUDA\d+", name) for name in self.devices or ())
        self._require("devices", are_cards, "cards such as CUDA0")
        self.overrides()
        self._require_counts("context", "micro_batch_size", least=0)
        self._require_counts("max_memory")
        self._require("threads", self.threads <= 1024, "at most 1024")


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings(RunSettings):
    #: Score only the first so many windows. None or -1 is all of them.
    chunks: int | None = None
    lora: Adapters = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("context", self.context not in (1, 2), "at least 3 for a window to score a token")
        if self.chunks != -1:
            self._require_counts("chunks")


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(RunSettings):
    #: Tokens in an optimizer step, rounded to whole windows. None is one window.
    batch_size: int | None = None
    #: Tokens from the start of one window to the next. None is the context.
    stride: int | None = None
    epochs: int = 2
    #: Overrides `epochs`.
    steps: int | None = None
    shuffle: bool = True
    seed: int = 0
    #: The share of the text, at its end, that is held out.
    val_split: float = 0.05
    #: A text to hold out instead.
    val_file: TextSource | None = None
    optimizer: str = "adamw"
    #: For SGD.
    momentum: float = 0.0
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("batch_size", "stride", "epochs", "steps", "last_layers", "lora_rank")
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
        if self.momentum and self.optimizer != "sgd":
            raise SettingError("momentum", f"is for sgd, and the optimizer is {self.optimizer}")
        if self.full and self.asks_for_lora:
            raise SettingError("full", "trains the model itself, so it cannot go with a LoRA setting")
        if self.schedule == "constant" and self.learning_rate_min > 0:
            raise SettingError("schedule", "is constant, so it would never reach the minimum rate")
        if self.schedule == "exponential" and self.learning_rate_min <= 0:
            raise SettingError("schedule", "is exponential, which needs a minimum rate to fall to")

    @property
    def asks_for_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_alpha or self.lora_targets) or self.lora is not None

    def with_defaults(self, lora: bool) -> Self:
        """Fills in what depends on whether an adapter trains, which may depend on the model."""
        if lora and self.out_type not in (None, *ADAPTER_TYPES):
            way_out = "`nbllm merge` quantizes the result, and --full trains the model itself"
            raise SettingError("out_type", f"must be f32, f16 or bf16 for an adapter. {way_out}")
        decay = "exponential" if self.learning_rate_min > 0 else "constant"
        defaults: dict[str, Any] = {
            "learning_rate": 2e-4 if lora else 1e-5,
            "schedule": "linear" if lora else decay,
            "warmup": 0.03 if lora else 0,
            "grad_clip": 1.0 if lora else 0,
        }
        return replace(self, **{key: each for key, each in defaults.items() if getattr(self, key) is None})


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(_Settings):
    #: The type of the matrices. Vectors stay float32, as llama.cpp expects.
    type: str = "f32"
    offline: bool = False

    def __post_init__(self) -> None:
        self._require_one_of("type", FILE_TYPES)


@dataclass(frozen=True, kw_only=True)
class MergeSettings(_Settings):
    #: The type of the matrices that change. None is their own, or q8_0 in a quantized model.
    type: str | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        self._require_one_of("type", FILE_TYPES)


@dataclass(frozen=True, kw_only=True)
class InitSettings(_Settings):
    """A random llama model. Each dimension that is None comes from the preset."""

    preset: str = "tiny"
    type: str = "f32"
    seed: int = 0
    #: A text to learn the vocabulary from. Without one, the tokens are single bytes.
    vocabulary_text: TextSource | None = None
    width: int | None = None
    feed_forward: int | None = None
    layers: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocabulary: int | None = None
    context: int | None = None
    tied: bool | None = None

    def __post_init__(self) -> None:
        self._require_one_of("preset", tuple(PRESETS))
        self._require_one_of("type", FILE_TYPES)
        self._require_counts("seed", least=0)
        self._require_counts("width", "feed_forward", "layers", "heads", "kv_heads", "context")
        self._require_counts("vocabulary", least=258)  # the bytes, the end marker and one merge
        width, heads, kv_heads = map(self.dimension, ("width", "heads", "kv_heads"))
        if width % (2 * heads):
            raise SettingError("width", f"must be a multiple of twice the {heads} heads, not {width}")
        if heads % kv_heads:
            raise SettingError("kv_heads", f"must divide the {heads} heads, which {kv_heads} does not")

    def dimension(self, name: str) -> int:
        chosen: int | None = getattr(self, name)
        return PRESETS[self.preset][name] if chosen is None else chosen
