"""The settings for reading data and for running a model on it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nbllm.errors import SettingError
from nbllm.settings.base import PathLike, Settings, compiled

DATA_FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
DATA_KINDS = ("text", "completion", "messages", "sharegpt", "alpaca")
FIELDS = (
    "text",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
    "system",
    "tools",
)
MATMULS = ("f32", "bf16", "int8")
DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT = 512, 4096


@dataclass(frozen=True, kw_only=True)
class InputSettings(Settings):
    """What every job has that gives a model a file to read."""

    #: Use no network: a hub id must already be on disk.
    offline: bool = False
    #: Tokens in a window; 0 is the model's length. None is 512, or enough for the longest sample up to 4,096.
    context: int | None = None
    #: Of the files that have no byte-order mark. None is UTF-8.
    encoding: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("context", least=0)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            self._require("encoding", False, "the name of an encoding, such as cp1252 or utf-16-le")


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(InputSettings):
    """How a text or a conversation becomes tokens."""

    #: Expand \n, \r, \t, \', \", \\ and \xHH.
    escape: bool = False
    #: Read control tokens such as <|im_start|> as tokens, not as their letters.
    parse_special: bool = False
    #: A Jinja file, a template's source, "chatml" or "none". None is the model's own.
    chat_template: PathLike | None = None
    #: More variables for the template, such as {"enable_thinking": False}.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("chat_template_kwargs", isinstance(self.chat_template_kwargs, Mapping), "a JSON object")


@dataclass(frozen=True, kw_only=True)
class TextSettings(ReadingSettings):
    """How files become samples."""

    #: Keep the file's byte-order mark, carriage returns and final newline.
    verbatim: bool = False
    #: None is detected for each file, and for each record.
    data_format: str | None = None
    data_kind: str | None = None
    #: The names that the data has for our fields, such as {"prompt": "query", "completion": "sql"}.
    fields: Mapping[str, str] = field(default_factory=dict)
    #: Leave out the records that cannot be read, and count them.
    skip_invalid: bool = False
    #: Count every token of a conversation, not only the replies.
    train_on_prompts: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_one_of("data_format", DATA_FORMATS)
        self._require_one_of("data_kind", DATA_KINDS)
        if unknown := [name for name in self.fields if name not in FIELDS]:
            raise SettingError("fields", f"can name {', '.join(FIELDS)}; not {unknown[0]!r}")


@dataclass(frozen=True, kw_only=True)
class MachineSettings(Settings):
    """Where a model runs, and in how much memory."""

    #: Tokens in memory at once, in whole windows. None is 512 tokens, or whatever fits in memory.
    micro_batch_size: int | None = None
    #: Bytes of host memory for the whole process. None is what is free, within any container's limit.
    max_memory: int | None = None
    #: Zero or less is one for each physical core.
    threads: int = 0
    #: For speed, "int8" rounds the activations that meet quantized weights on the CPU, and "bf16" rounds
    #: both operands for a card's tensor cores. None is "bf16" for training steps, and "f32" for scores.
    matmul: str | None = None
    #: Layers on the GPU: the head, then the blocks from the last down. "auto" is as many as fit.
    gpu_layers: int | Literal["auto", "all"] = "auto"
    #: The cards to use, such as ("CUDA0", "CUDA1"). None is the first, and the others if it is too small.
    devices: tuple[str, ...] | None = None
    #: Each is "REGEX=BUFFER", and places the weights whose names contain a match. The first match wins.
    override_tensors: tuple[str, ...] = ()

    @property
    def uses_tensor_cores(self) -> bool:
        return self.matmul == "bf16"

    def overrides(self) -> list[tuple[re.Pattern[str], str]]:
        pairs = []
        for override in self.override_tensors:
            pattern, _, buffer = override.rpartition("=")
            if not pattern or not re.fullmatch(r"CPU|CPU_Mapped|CUDA_Host|CUDA\d+", buffer):
                buffers = "CPU, CPU_Mapped, CUDA_Host or a card such as CUDA0"
                raise SettingError(
                    "override_tensors", f"must be REGEX=BUFFER, with {buffers}, not {override!r}"
                )
            pairs.append((compiled("override_tensors", pattern), buffer))
        return pairs

    def __post_init__(self) -> None:
        super().__post_init__()
        is_count = type(self.gpu_layers) is int and self.gpu_layers >= 0
        self._require("gpu_layers", is_count or self.gpu_layers in ("auto", "all"), "a count, auto or all")
        are_cards = all(re.fullmatch(r"CUDA\d+", name) for name in self.devices or ())
        self._require("devices", are_cards, "cards such as CUDA0")
        self.overrides()
        self._require_one_of("matmul", MATMULS)
        self._require_counts("micro_batch_size", least=0)
        self._require_counts("max_memory")
        self._require("threads", self.threads <= 1024, "at most 1024")


@dataclass(frozen=True, kw_only=True)
class RunSettings(TextSettings, MachineSettings):
    """What scoring and training share."""

    #: A self-contained HTML page to write.
    report: PathLike | None = None
    #: Time each op, for the result's `profile`.
    profile: bool = False
