"""The settings for measuring a model, and for letting it write."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from nbllm.errors import SettingError
from nbllm.settings.base import (
    FILE,
    SEED,
    SHARE,
    Adapters,
    File,
    PathLike,
    Rule,
    Settings,
    count,
    one_of,
    option,
)
from nbllm.settings.checks import CheckSettings, checking_option
from nbllm.settings.flag_names import naming_settings
from nbllm.settings.running import (
    FIELD,
    BatchSettings,
    FieldNames,
    InputSettings,
    MachineSettings,
    ReadingSettings,
    RunSettings,
    TextSettings,
)

TASK_KINDS = ("hellaswag", "winogrande", "multiple-choice")
DEFAULT_HELLASWAG_TASKS = 400

_Limit = Annotated[float | None, Rule("a number from 0 up", lambda value: value >= 0)]
_SEED = Rule(f"{SEED.text}, or -1", lambda value: value == -1 or SEED.holds(value))
_CHUNKS = Rule(f"{count().text}, or -1", lambda value: value == -1 or count().holds(value))
_PENALTY = Rule("a number from -1e6 to 1e6, usually below 2", lambda value: abs(value) <= 1e6)
_TEMPERATURE = Rule("a number from 0 up", lambda value: 0 <= value < math.inf)
_DIVISOR = Rule("a number from 1e-6 to 1e6, usually near 1", lambda value: 1e-6 <= value <= 1e6)
_scoring = functools.partial(option, heading="Scoring")
_comparing = functools.partial(option, heading="Comparing")
_gate = functools.partial(option, None, heading="Gates")
_prompt = functools.partial(option, heading="Prompt")
_ending = functools.partial(option, heading="Length and ending")
_sampling = functools.partial(option, heading="Sampling")


@dataclass(frozen=True, kw_only=True)
class ComparingSettings(Settings):
    lora: Annotated[Adapters, FILE] = option(())
    #: An adapter is applied to the given model, in place of `lora`.
    compare: Annotated[Sequence[PathLike], FILE] = _comparing(
        (), "--compare MODEL...", "A model or adapter to compare with -m. It may repeat."
    )


@dataclass(frozen=True, kw_only=True)
class PerplexitySettings(RunSettings, ComparingSettings):
    #: None or -1 is all of them.
    chunks: Annotated[int | None, _CHUNKS] = _scoring(
        None, "--chunks", "Score only this many windows, from the start of each text."
    )
    #: 0 is llama-perplexity's method.
    stride: Annotated[int, count(least=0)] = _scoring(
        0,
        "--ppl-stride",
        "Score every token once, with overlapping windows that start this many tokens apart.",
    )
    token_losses: File = _scoring(None, "--token-losses FILE", "Write a JSON line for each scored token.")
    report: File = _scoring(
        None,
        "--report FILE.html",
        "Write an HTML page that colours each token by its loss, or by its change with --compare.",
    )
    kl_divergence_base: File = _comparing(
        None,
        "--kl-divergence-base --save-all-logits FILE",
        "Write the model's predictions to this file, in the format of llama-perplexity.",
    )
    kl_divergence: bool = _comparing(
        False,
        "--kl-divergence",
        "Read the file of --kl-divergence-base, and compare the model's predictions with it.",
    )
    #: Limits for the compared models, or else for the given one. The result lists those that are exceeded.
    max_perplexity: _Limit = _gate("--max-ppl LIMIT", "Exit with code 3 if the perplexity is above this.")
    max_perplexity_ratio: _Limit = _gate(
        "--max-ppl-ratio LIMIT",
        "Exit with code 3 if the perplexity, divided by the reference's, is above this.",
    )
    max_kl: _Limit = _gate(
        "--max-kl LIMIT", "Exit with code 3 if the mean KL divergence from the reference is above this."
    )

    @naming_settings()
    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("context", Rule("at least 3 for a window to score a token", lambda x: x not in (1, 2)))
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
class ChoiceSettings(InputSettings, BatchSettings, ComparingSettings):
    kind: Annotated[str, one_of(TASK_KINDS)] = option("multiple-choice")
    #: Score so many tasks, drawn as llama.cpp draws them. 0 is all, and None is all but for HellaSwag's 400.
    tasks: Annotated[int | None, count(least=0)] = option(None)
    #: Leave out the tasks that cannot be read or do not fit the context, and count them.
    skip_invalid: bool = option(False)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(CheckSettings, TextSettings, MachineSettings, ComparingSettings):
    @property
    def asks_for(self) -> str:
        return "last reply"

    train_on_prompts: bool = option(False)
    answers: File = checking_option(
        None, "--answers FILE.jsonl", "Write each row's reply and score to this file, as JSON Lines."
    )
    report: File = checking_option(
        None, "--report FILE.html", "Write an HTML page that shows the wrong answers."
    )
    #: For the compared models, or else for the given one.
    min_score: Annotated[float | None, Rule("a finite number", math.isfinite)] = _gate(
        "--min-score X", "Exit with code 3 if the score, which is from 0 to 1, is below this."
    )


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(ReadingSettings, MachineSettings, ComparingSettings):
    """The sampling options mean what they do in llama.cpp."""

    #: For a file of prompts.
    fields: FieldNames = _prompt({}, *FIELD)
    #: A template or a system prompt implies it.
    chat: bool = _prompt(
        False,
        "--chat -cnv --conversation",
        "The prompt is a user's turn, and the model replies. With no prompt, chat in the terminal.",
    )
    system_prompt: str | None = _prompt(None, "-sys --system-prompt TEXT", "The system prompt of the chat.")
    parse_special: bool = _prompt(
        True,
        "--parse-special/--no-parse-special",
        "Read markers such as <|im_start|> as single tokens.  [default: on]",
    )
    prompt_cache: PathLike | None = _prompt(
        None,
        "--prompt-cache FILE",
        "Keep the KV cache in this file, so that a prompt with the same beginning starts sooner.",
    )
    #: With -1 it is at most 4,096, unless `context` is given.
    max_tokens: Annotated[int, count(least=-1)] = _ending(
        128,
        "-n --predict --n-predict",
        "Write at most this many tokens; -1 writes until the model ends its text, as --prompts does "
        "by default.",
    )
    context: Annotated[int | None, count(least=0)] = _ending(
        None,
        "-c --ctx-size",
        "The most tokens that the prompt and the reply may have together.  [default: the model's length]",
    )
    stop: Annotated[Sequence[str], Rule("texts that are not empty", all)] = _ending(
        (),
        "-r --reverse-prompt --stop TEXT...",
        "Stop when the model writes this text, and leave it out. It may repeat.",
    )
    ignore_eos: bool = _ending(False, "--ignore-eos", "Never choose a token that ends the text.")
    seed: Annotated[int, _SEED] = _sampling(
        0, "-s --seed", "The random seed for sampling; -1 takes a new seed each time."
    )
    temperature: Annotated[float, _TEMPERATURE] = _sampling(
        0.8, "--temp --temperature", "The sampling temperature; 0 always takes the likeliest token."
    )
    top_k: Annotated[int, count(least=0)] = _sampling(
        40, "--top-k", "Sample only from this many of the likeliest tokens; 0 allows all."
    )
    top_p: Annotated[float, SHARE] = _sampling(
        0.95, "--top-p", "Sample only from the likeliest tokens whose probabilities add up to this."
    )
    min_p: Annotated[float, SHARE] = _sampling(
        0.05,
        "--min-p",
        "Sample only from tokens that have at least this share of the likeliest token's probability.",
    )
    repeat_last_n: Annotated[int, count(least=-1)] = _sampling(
        64, "--repeat-last-n", "How many recent tokens the three penalties apply to; -1 is all of them."
    )
    repeat_penalty: Annotated[float, _DIVISOR] = _sampling(
        1.0, "--repeat-penalty", "Make recent tokens less likely by scaling their logits; 1 turns this off."
    )
    presence_penalty: Annotated[float, _PENALTY] = _sampling(
        0.0, "--presence-penalty", "Subtract this from the logit of each recent token."
    )
    frequency_penalty: Annotated[float, _PENALTY] = _sampling(
        0.0,
        "--frequency-penalty",
        "Subtract this from a recent token's logit once for each time that it occurred.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("max_tokens", Rule("at least 1, or -1 for no limit", lambda value: value != 0))

    @property
    def is_chat(self) -> bool:
        implied = (
            self.system_prompt is not None or self.chat_template is not None or self.chat_template_kwargs
        )
        return self.chat or bool(implied)
