"""Flags that several commands take. A flag's default and range belong to its field in `nbllm.settings`."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import click

from nbllm import cluster
from nbllm.settings import Adapters, RunSettings, TextSettings, TextSource
from nbllm.settings.running import DATA_FORMATS, DATA_KINDS, MATMULS
from nbllm.units import parse_bytes

Decorator: TypeAlias = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def heading(title: str) -> Decorator:
    """In the help, it stands over the flags that follow it, up to the next heading."""

    def decorate(command: Any) -> Any:
        for option in command.__click_params__:
            vars(option).setdefault("heading", title)
        return command

    return decorate


def setting(settings: type, field: str, flags: str, help: str, **details: Any) -> Decorator:
    """A flag for a field of a settings class."""
    default = getattr(settings, field)
    if isinstance(default, bool):
        details["is_flag"] = True
    elif default is None and "/" not in flags:
        details.setdefault("type", int)
    if len(choices := getattr(details.get("type"), "choices", ())) > 6:  # too many for one line
        details["metavar"], help = "TYPE", help.replace(".", f": {', '.join(choices)}.", 1)
    shown = not isinstance(default, bool) and default not in (None, -1, ())
    return click.option(*flags.split(), field, default=default, show_default=shown, help=help, **details)


def choice(names: tuple[str, ...]) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def ignored(flags: str, **details: Any) -> Decorator:
    """A llama.cpp flag that means nothing here, so that its command lines run unchanged."""
    return click.option(*flags.split(), hidden=True, expose_value=False, **details)


def sources(paths: Sequence[str]) -> list[TextSource]:
    if "-" in paths and cluster.current().size > 1:
        raise click.UsageError(
            "Standard input reaches only the first rank. Give a file.", click.get_current_context()
        )
    return [sys.stdin.buffer if path == "-" else path for path in paths]


def take_text(flags: dict[str, Any], is_needed: bool = True) -> list[TextSource]:
    """Removes the flags that name the data, and sets `verbatim`."""
    files, binary_files, prompt = flags.pop("file"), flags.pop("binary_file"), flags.pop("prompt")
    if files and binary_files:
        raise click.UsageError(
            "Give the files either all with -f or all with -bf.", click.get_current_context()
        )
    found = sources(files + binary_files) + ([] if prompt is None else [io.StringIO(prompt)])
    if is_needed and not found:
        raise click.UsageError("Give a text or a data set with -f FILE.", click.get_current_context())
    flags["verbatim"] = bool(binary_files)
    return found


def _fields(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [value.partition("=") for value in values]
    if not all(name for _, _, name in pairs):
        raise click.BadParameter("must be FIELD=NAME, such as prompt=query")
    return {field.strip().lower(): name for field, _, name in pairs}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise click.BadParameter(f"must be a JSON object ({error})") from None


def steps_or_time(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _gpu_layers(text: str) -> int | str:
    word = {"-1": "auto", "-2": "all"}.get(text, text.lower())  # llama.cpp's numbers for the two words
    return int(word) if word.isdecimal() else word


def _devices(text: str) -> tuple[str, ...]:
    return () if text.lower() in ("none", "cpu") else tuple(name.strip().upper() for name in text.split(","))


def _split_overrides(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """A comma separates two overrides only after a buffer's name, so a pattern can hold one."""
    return tuple(each for value in values for each in re.sub(r"(=\w+),", r"\1\n", value).split("\n"))


def split_patterns(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """A comma within braces or brackets belongs to its pattern."""
    parts = (part.strip() for value in values for part in re.split(r",(?![^{\[]*[}\]])", value))
    return tuple(filter(None, parts)) or values


def size(text: str) -> int:
    count = parse_bytes(text)
    if not count or (text.replace(".", "").isdecimal() and count < 2**20):
        raise click.BadParameter(f"must be a size such as 24G or 512M, not {text!r}")
    return count


def _scaled_adapter(text: str) -> tuple[str, float]:
    path, _, strength = text.rpartition(":")
    with suppress(ValueError):
        if path and math.isfinite(float(strength)):
            return path, float(strength)
    raise click.BadParameter(f"must be FILE:SCALE, not {text!r}", param_hint="--lora-scaled")


def take_adapters(flags: dict[str, Any]) -> Adapters:
    """Removes the flags that name adapters. As in llama.cpp, each may be a comma-separated list."""
    plain = [
        path for each in flags.pop("lora") for path in ([each] if os.path.lexists(each) else each.split(","))
    ]
    return [*plain, *(_scaled_adapter(part) for each in flags.pop("lora_scaled") for part in each.split(","))]


adapters = together(
    click.option("--lora", multiple=True, metavar="FILE", help="An adapter: GGUF or PEFT. Several add up."),
    click.option("--lora-scaled", multiple=True, metavar="FILE:SCALE", help="The same, at another strength."),
)

as_json = together(
    heading("General"),
    click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object."),
)

profile = setting(RunSettings, "profile", "--profile", "Show each op's time and speed.")


def _note_repository(context: click.Context, _: click.Parameter, value: str | None) -> None:
    context.meta["repository"] = value


def _model(context: click.Context, parameter: click.Parameter, value: str | None) -> str:
    repository = context.meta.get("repository")
    if repository is None and value is None:
        raise click.MissingParameter(ctx=context, param=parameter)
    if repository is not None and value is not None:
        raise click.UsageError("Give the model either with -m or with -hf.", context)
    return f"hf:{repository}" if value is None else value


model = together(
    heading("Model"),
    click.option(
        "-m",
        "--model",
        callback=_model,
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, a hub id, or ollama:NAME.",
    ),
    click.option(
        *("-hf", "-hfr", "--hf-repo"),
        callback=_note_repository,
        is_eager=True,
        expose_value=False,
        metavar="REPO[:QUANT]",
        help="Instead of -m, a GGUF on the hub; Q4_K_M by default.",
    ),
    setting(TextSettings, "offline", "--offline", "Use only what is on disk."),
)

reading = together(
    setting(TextSettings, "escape", "-e --escape/--no-escape", r"Expand \n, \t, \xHH and the like."),
    setting(
        TextSettings, "encoding", "--encoding", "Of the files, such as cp1252.  [default: UTF-8]", type=str
    ),
    setting(
        TextSettings,
        "chat_template",
        "--chat-template --chat-template-file",
        "A Jinja file or template, chatml, or none.  [default: the model's]",
        type=str,
        metavar="TEMPLATE",
    ),
    click.option(
        "--chat-template-kwargs",
        type=_json,
        default="{}",
        metavar="JSON",
        help="More variables for the template.",
    ),
)

text = together(
    heading("Data"),
    click.option(
        "-f",
        "--file",
        multiple=True,
        metavar="FILE",
        help="A text, a data set, a folder of them, or - for standard input. It may repeat.",
    ),
    click.option(
        "-bf",
        "--binary-file",
        multiple=True,
        metavar="FILE",
        help="The text, with its line ends left as they are.",
    ),
    click.option("-p", "--prompt", metavar="TEXT", help="The text itself."),
    reading,
    setting(
        TextSettings,
        "parse_special",
        "--parse-special",
        "Read markers such as <|im_start|> as single tokens.",
    ),
    setting(
        TextSettings,
        "context",
        "-c --ctx-size",
        "Tokens in a window; 0 is the model's length.  [default: 512, or the longest sample's]",
    ),
    setting(
        TextSettings,
        "data_format",
        "--data-format",
        "Overrides the detected format.",
        type=choice(DATA_FORMATS),
    ),
    setting(
        TextSettings, "data_kind", "--data-kind", "Overrides the detected kind.", type=choice(DATA_KINDS)
    ),
    click.option(
        "--field",
        "fields",
        multiple=True,
        callback=_fields,
        metavar="FIELD=NAME",
        help="The data's name for a field, such as prompt=query.",
    ),
    setting(TextSettings, "skip_invalid", "--skip-invalid", "Leave out bad records, and count them."),
    setting(
        TextSettings, "train_on_prompts", "--train-on-prompts", "Count prompts in the loss, not only replies."
    ),
)

run = together(
    heading("Memory and devices"),
    setting(
        RunSettings,
        "max_memory",
        "--max-memory",
        "Host memory to stay within, such as 8G.  [default: what is free]",
        type=size,
        metavar="SIZE",
    ),
    setting(RunSettings, "threads", "-t --threads", "CPU threads; 0 is one for each physical core."),
    setting(
        RunSettings,
        "matmul",
        "--matmul",
        "Rounds for speed: int8 for a quantized model on the CPU, bf16 for a GPU.  "
        "[default: bf16 for training steps on a GPU, else f32]",
        type=click.Choice(MATMULS),
    ),
    setting(
        RunSettings,
        "gpu_layers",
        "-ngl --gpu-layers --n-gpu-layers",
        "Layers on the GPU; auto is as many as fit.",
        type=_gpu_layers,
        metavar="N|all|auto",
    ),
    setting(
        RunSettings,
        "devices",
        "-dev --device",
        "The cards to use, such as CUDA0,CUDA1, or none.",
        type=_devices,
        metavar="LIST",
    ),
    setting(
        RunSettings,
        "override_tensors",
        "-ot --override-tensor",
        "Put the matching weights in CPU, CPU_Mapped, CUDA0 or CUDA_Host.",
        multiple=True,
        callback=_split_overrides,
        metavar="REGEX=BUFFER",
    ),
    ignored("-fa --flash-attn", is_flag=False, flag_value="on"),
    ignored("-ctk --cache-type-k"),
    ignored("-ctv --cache-type-v"),
    ignored("--no-mmap", is_flag=True),
    ignored("--mlock", is_flag=True),
    ignored("--numa"),
)

modelfile = click.option(
    "--modelfile", metavar="FILE", help="Also write a Modelfile, to serve the result with Ollama."
)
