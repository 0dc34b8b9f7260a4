"""The settings for measuring a model, and for letting it write."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from nbllm.errors import SettingError
from nbllm.settings.base import Adapters, PathLike, Settings
from nbllm.settings.running import InputSettings, MachineSettings, ReadingSettings, RunSettings

TASK_KINDS = ("hellaswag", "winogrande", "multiple-choice")
DEFAULT_HELLASWAG_TASKS = 400


@dataclass(frozen=True, kw_only=True)
class ComparingSettings(Settings):
    lora: Adapters = ()
    #: Models to score against the given one. An adapter is applied to that model, in place of `lora`.
    compare: Sequence[PathLike] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.compare, str | os.PathLike):
            object.__setattr__(self, "compare", (self.compare,))


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings(RunSettings, ComparingSettings):
    #: Score only the first so many windows of each text. None or -1 is all of them.
    chunks: int | None = None
    #: Score every token once, in windows that begin so many tokens apart. 0 is llama-perplexity's method.
    stride: int = 0
    #: A JSON Lines file to write, with a line for each scored token.
    token_losses: PathLike | None = None
    #: A logits file in llama.cpp's format. It is written, or with `kl_divergence` read and compared with.
    kl_divergence_base: PathLike | None = None
    kl_divergence: bool = False
    #: Limits for the compared models, or else for the given one. The result lists those that are exceeded.
    max_perplexity: float | None = None
    max_perplexity_ratio: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("context", self.context not in (1, 2), "at least 3 for a window to score a token")
        self._require_counts("stride", least=0)
        if self.chunks != -1:
            self._require_counts("chunks")
        for setting in ("max_perplexity", "max_perplexity_ratio", "max_kl"):
            self._require(setting, (getattr(self, setting) or 0) >= 0, "a number from 0 up")
        for setting in ("max_perplexity_ratio", "max_kl"):
            if getattr(self, setting) is not None and not (self.compare or self.kl_divergence):
                raise SettingError(setting, "needs a comparison: give --compare or --kl-divergence")
        if self.kl_divergence and self.kl_divergence_base is None:
            raise SettingError("kl_divergence", "needs the logits file that --kl-divergence-base names")
        if self.kl_divergence and self.compare:
            raise SettingError("compare", "has the model for its reference, and --kl-divergence a file")
        if self.stride and self.kl_divergence_base is not None:
            raise SettingError(
                "stride", "cannot go with a logits file, which holds llama-perplexity's chunks"
            )


@dataclass(frozen=True, kw_only=True)
class ChoiceSettings(InputSettings, MachineSettings, ComparingSettings):
    kind: str = "multiple-choice"
    #: Score so many tasks, drawn as llama.cpp draws them. 0 is all, and None is all but for HellaSwag's 400.
    tasks: int | None = None
    #: Leave out the tasks that cannot be read or do not fit the context, and count them.
    skip_invalid: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("kind", TASK_KINDS)
        self._require_counts("tasks", least=0)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ReadingSettings, MachineSettings):
    """`context` limits the prompt and its continuation together, and is the model's length by default."""

    lora: Adapters = ()
    parse_special: bool = True
    #: -1 is until the model ends its text; but at most 4,096 unless `context` is given.
    max_tokens: int = 128
    #: The prompt is a user's turn in the chat template. A template or a system prompt implies it.
    chat: bool = False
    system_prompt: str | None = None
    #: Texts that end the continuation.
    stop: Sequence[str] = ()
    #: Never choose a token that ends the text.
    ignore_eos: bool = False
    #: A file that keeps the KV cache, so that a later prompt with the same beginning starts sooner.
    prompt_cache: PathLike | None = None
    #: -1 is a new one each time.
    seed: int = 0
    #: These mean what they do in llama.cpp. A temperature of 0 always takes the likeliest token.
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_last_n: int = 64
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        self._require("stop", all(self.stop), "texts that are not empty")
        self._require_counts("max_tokens", "seed", "repeat_last_n", least=-1)
        self._require("max_tokens", self.max_tokens != 0, "at least 1, or -1 for no limit")
        self._require_counts("top_k", least=0)
        self._require("temperature", 0 <= self.temperature < math.inf, "a number from 0 up")
        self._require(
            "repeat_penalty", 1e-6 <= self.repeat_penalty <= 1e6, "a positive number, usually near 1"
        )
        for setting in ("top_p", "min_p"):
            self._require(setting, 0 <= getattr(self, setting) <= 1, "between 0 and 1")
        for setting in ("presence_penalty", "frequency_penalty"):
            self._require(setting, abs(getattr(self, setting)) <= 1e6, "a number, usually below 2")

    @property
    def is_chat(self) -> bool:
        implied = (
            self.system_prompt is not None or self.chat_template is not None or self.chat_template_kwargs
        )
        return self.chat or bool(implied)
