"""The settings for reading data and for running a model on it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from nbllm.errors import SettingError
from nbllm.settings.base import (
    CHANGEABLE,
    FILE,
    FIXED,
    MOST,
    PER_MACHINE,
    DataSource,
    File,
    Rule,
    Settings,
    compiled,
    count,
    one_of,
    option,
)
from nbllm.units import LARGEST_SIZE, parse_size

DATA_FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
DATA_KINDS = ("text", "completion", "messages", "sharegpt", "alpaca")
_ALPACA_FIELDS = ("instruction", "input", "output")
_CHAT_FIELDS = ("messages", "conversations", "system", "tools")
FIELDS = ("text", "prompt", "completion", *_CHAT_FIELDS, *_ALPACA_FIELDS, "chosen", "rejected")
MATMULS = ("auto", "f32", "bf16", "int8")
DEFAULT_CONTEXT = 512
LONGEST_DEFAULT_CONTEXT = 4096


def encodings_by_file(text: str | None) -> dict[str, str]:
    """Parses "cp1252", "a.txt=cp1252,b.csv=utf-16-le" and the like. The empty name stands for all others."""
    entries = (entry.rpartition("=") for entry in text.split(",")) if text else ()
    return {name.strip(): encoding.strip() for name, _, encoding in entries}


def _is_encoding(text: str) -> bool:
    try:
        for name in encodings_by_file(text).values():
            "".encode(name)
    except (LookupError, ValueError, AttributeError):
        return False
    return True


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"must be a JSON object ({error})") from None


def _parse_fields(texts: Sequence[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    if not all(name for _, _, name in pairs):
        raise ValueError("must be FIELD=NAME, such as prompt=query")
    return {field.strip().lower(): name for field, _, name in pairs}


def _parse_gpu_layers(text: str) -> int | str:
    word = {"-1": "auto", "-2": "all"}.get(text, text.lower())  # llama.cpp's numbers for the two words
    return int(word) if word.isdecimal() else word


def _parse_devices(text: str) -> tuple[str, ...]:
    return () if text.lower() in ("none", "cpu") else tuple(name.strip().upper() for name in text.split(","))


def _parse_overrides(texts: Sequence[str]) -> tuple[str, ...]:
    """A comma separates two overrides only after a buffer's name, so a pattern can hold one."""
    return tuple(each for text in texts for each in re.sub(r"(=\w+),", r"\1\n", text).split("\n"))


def _split_commas(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(each.strip() for text in texts for each in text.split(","))


def _parse_kv_overrides(texts: Sequence[str]) -> tuple[str, ...]:
    """A comma separates two overrides only before KEY=TYPE:, so a string can hold one."""
    return tuple(each for text in texts for each in re.split(r",(?=[\w.-]+=\w+:)", text))


def kv_override(text: str) -> tuple[str, int | float | bool | str]:
    """The key and value of llama.cpp's KEY=TYPE:VALUE."""
    key, _, typed = text.partition("=")
    kind, colon, value = typed.partition(":")
    if key and colon:
        if kind == "int" and -(2**63) <= int(value) < 2**63:
            return key, int(value)
        if kind == "float" and abs(float(value)) < 3e38:
            return key, float(value)
        if kind == "bool" and value in ("true", "false"):
            return key, value == "true"
        if kind == "str":
            return key, value
    raise ValueError(text)


def _are_kv_overrides(texts: Sequence[str]) -> bool:
    try:
        list(map(kv_override, texts))
    except (ValueError, AttributeError):
        return False
    return True


_KV_OVERRIDES = Rule(
    "KEY=int:N, KEY=float:X, KEY=bool:true, KEY=bool:false or KEY=str:TEXT", _are_kv_overrides
)
_ENCODING = Rule("the name of an encoding, such as cp1252 or utf-16-le", _is_encoding)
PART = Rule("at least 0 and below 1, to leave text to train on", lambda value: 0 <= value < 1)
_OBJECT = Rule("a JSON object", lambda value: isinstance(value, Mapping))
_LAYERS = Rule(
    f"a count, auto or all, and at most {MOST:,}",
    lambda x: x in ("auto", "all") or (type(x) is int and 0 <= x <= MOST),
)
_CARDS = Rule("cards such as CUDA0", lambda names: all(re.fullmatch(r"CUDA\d+", name) for name in names))
#: Such as {"prompt": "query", "completion": "sql"}.
FieldNames = Annotated[Mapping[str, str], _parse_fields]
FIELD = (
    "--field FIELD=NAME...",
    "Say which column holds a field. For example, prompt=query reads the prompts from the "
    "column named query.",
)
data_option = functools.partial(option, heading="Data", sameness=CHANGEABLE)
judging_option = functools.partial(option, heading="Judging the result", sameness=CHANGEABLE)
_model_option = functools.partial(option, heading="Model", sameness=CHANGEABLE)
machine_option = functools.partial(option, heading="Memory and devices", sameness=PER_MACHINE)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """What every job has that opens a model."""

    offline: bool = machine_option(
        False, "--offline", "Download nothing, and use only files that are on disk.", heading="Model"
    )
    override_kv: Annotated[Sequence[str], _KV_OVERRIDES, _parse_kv_overrides] = _model_option(
        (),
        "--override-kv KEY=TYPE:VALUE...",
        "Read the model as if its metadata had this value. TYPE is int, float, bool or str.",
    )
    ignore_keys: Annotated[Sequence[str], _split_commas] = _model_option(
        (),
        "--ignore-key KEY...",
        "Read the model as if it lacked this key. A model that is written keeps it.",
    )


@dataclass(frozen=True, kw_only=True)
class InputSettings(ModelSettings):
    """What every job has that gives a model a file to read."""

    #: None is 512, or enough for the longest sample, up to the model's context length.
    context: Annotated[int | None, count(least=0), FIXED] = data_option(
        None,
        "-c --ctx-size",
        "The number of tokens in a window, which the model reads at once; 0 is the model's own "
        "context length.  [default: 512, or the longest sample's]",
    )
    #: It applies to the files that have no byte-order mark.
    encoding: Annotated[str | None, _ENCODING] = data_option(
        None,
        "--encoding",
        "The text encoding of all files, such as cp1252, or of one file, as in old.txt=cp1252.  "
        "[default: UTF-8]",
    )


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(InputSettings):
    """How a text or a conversation becomes tokens."""

    escape: bool = data_option(False, "-e --escape/--no-escape", r"Expand \n, \t, \xHH and the like.")
    parse_special: bool = data_option(
        False, "--parse-special", "Read markers such as <|im_start|> as single tokens."
    )
    chat_template: File = data_option(
        None,
        "--chat-template --chat-template-file TEMPLATE",
        "The chat template: a Jinja file, Jinja text, chatml or none.  [default: the model's]",
    )
    #: Such as {"enable_thinking": False}.
    chat_template_kwargs: Annotated[Mapping[str, Any], _OBJECT, _parse_json] = data_option(
        {}, "--chat-template-kwargs JSON", "Extra variables for the chat template, as a JSON object."
    )


@dataclass(frozen=True, kw_only=True)
class TextSettings(ReadingSettings):
    """How files become samples."""

    #: Keep the file's byte-order mark, carriage returns and final newline, as -bf does.
    verbatim: bool = data_option(False)
    data_format: Annotated[str | None, one_of(DATA_FORMATS)] = data_option(
        None, "--data-format", "Overrides the detected format."
    )
    data_kind: Annotated[str | None, one_of(DATA_KINDS)] = data_option(
        None, "--data-kind", "Overrides the detected kind."
    )
    fields: FieldNames = data_option({}, *FIELD)
    system_prompt: str | None = data_option(
        None, "-sys --system-prompt TEXT", "Give this system prompt to every record that has none."
    )
    skip_invalid: bool = data_option(False, "--skip-invalid", "Leave out bad records, and count them.")
    train_on_prompts: Annotated[bool, FIXED] = data_option(
        False, "--train-on-prompts", "Train on and score the prompts too, and not only the replies."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := [name for name in self.fields if name not in FIELDS]:
            raise SettingError("fields", f"can name {', '.join(FIELDS)}; not {unknown[0]!r}")

    @property
    def asks_for(self) -> str | None:
        """The reply that a job writes for a record, which then needs only a prompt.

        It asks for its "last reply" if it has one, or for the "next reply" if it ends with a question.
        """
        return None

    @property
    def record_kind(self) -> str | None:
        """The kind of record that the job learns from. None takes any kind."""
        return None

    @property
    def marks_columns(self) -> bool:
        """Whether the job needs the cells of a PDF's tables apart. They then get tabs between them."""
        return False


@dataclass(frozen=True, kw_only=True)
class _AskingSettings(TextSettings):
    @property
    def asks_for(self) -> str:
        return "last reply"


def asking_for_replies(settings: TextSettings) -> TextSettings:
    """Gives settings that read the same files, and let a record have only a prompt."""
    return _AskingSettings(**{name: getattr(settings, name) for name in TextSettings.__dataclass_fields__})


@dataclass(frozen=True, kw_only=True)
class HeldOutSettings(TextSettings):
    """What every job has that learns from one part of its data and is judged on the rest."""

    val_split: Annotated[float | None, PART, FIXED] = judging_option(
        None,
        "-val-split --val-split",
        "The share of the data that is held out of training, to measure the result on. It is the "
        "end of a text, or whole samples of a data set.  [default: 0.05; up to 0.2 to get 50 replies]",
    )
    val_file: Annotated[DataSource | None, FILE] = judging_option(
        None,
        "--val-file FILE...",
        "Measure the result on this data, in place of a share of the training data. It may repeat.",
    )


@dataclass(frozen=True, kw_only=True)
class ThreadSettings(Settings):
    threads: Annotated[
        int, Rule("at most 1024, with 0 or less for the default", lambda value: value <= 1024)
    ] = machine_option(0, "-t --threads", "The number of CPU threads; 0 is one for each physical core.")


@dataclass(frozen=True, kw_only=True)
class MachineSettings(ThreadSettings):
    """Where a model runs, and in how much memory."""

    micro_batch_size: Annotated[int | None, count(least=0)] = machine_option(
        None,
        "-b --batch-size -ub --ubatch-size",
        "How many tokens are processed at once. Fewer need less memory.  [default: what fits, about 512]",
    )
    #: In bytes, for the whole process.
    max_memory: Annotated[int | None, count(most=LARGEST_SIZE), parse_size] = machine_option(
        None, "--max-memory SIZE", "Use at most this much RAM, such as 8G.  [default: what is free]"
    )
    #: "auto" becomes None.
    matmul: Annotated[str | None, one_of(MATMULS), FIXED] = machine_option(
        None,
        "--matmul",
        "The number type of matrix products. auto takes the fastest type that leaves the "
        "result as good, and f32 is exact.  [default: auto]",
    )
    #: The head goes first, and then the blocks from the last down.
    gpu_layers: Annotated[int | Literal["auto", "all"], _LAYERS, _parse_gpu_layers] = machine_option(
        "auto",
        "-ngl --gpu-layers --n-gpu-layers N|all|auto",
        "How many layers to put on the GPU; auto is as many as fit.",
    )
    #: None is the first card, and the others if it is too small.
    devices: Annotated[tuple[str, ...] | None, _CARDS, _parse_devices] = machine_option(
        None, "-dev --device LIST", "The cards to use, such as CUDA0,CUDA1, or none."
    )
    #: The first that matches a weight's name wins.
    override_tensors: Annotated[tuple[str, ...], _parse_overrides] = machine_option(
        (),
        "-ot --override-tensor REGEX=BUFFER...",
        "Put the matching weights in CPU, CPU_Mapped, CUDA0 or CUDA_Host.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.overrides()
        if self.matmul == "auto":
            object.__setattr__(self, "matmul", None)

    @property
    def products_on_tensor_cores(self) -> tuple[str, str]:
        """The products of training steps, and those of scores."""
        products = {None: "bf16x3", "bf16": "bf16"}.get(self.matmul, "f32")
        return products, products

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


@dataclass(frozen=True, kw_only=True)
class BatchSettings(MachineSettings):
    """What every job has that packs samples into batches."""

    share_prefix: Annotated[bool, CHANGEABLE] = machine_option(
        True,
        "--share-prefix/--no-share-prefix",
        "Compute a prefix that samples share only once.  [default: on]",
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(TextSettings, BatchSettings):
    """What scoring and training share."""

    profile: Annotated[bool, CHANGEABLE] = option(False, "--profile", "Show each op's time and speed.")
