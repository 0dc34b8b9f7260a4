"""Makes the flags of a settings class from its fields, and declares those that stand for no one field."""

import io
import math
import os
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import click

from nbllm import cluster
from nbllm.settings import Adapters, TextSource
from nbllm.settings.base import Option, options_of

from .output import standard_input

type Decorator = Callable[[Any], Any]

MOST_CHOICES_IN_A_LINE = 6


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def heading(title: str) -> Decorator:
    """Gives the help's heading for the flags that follow, up to the next one."""

    def decorate(command: Any) -> Any:
        for option in command.__click_params__:
            vars(option).setdefault("heading", title)
        return command

    return decorate


def parsed_by(parse: Callable[[Any], Any], default: Any = None) -> Callable[..., Any]:
    """A callback that makes a flag's value from its text."""

    def callback(_: click.Context, __: click.Parameter, text: Any) -> Any:
        try:
            return default if text is None else parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def flag(usage: str, help: str, *name: str, **details: Any) -> Decorator:
    """`usage` is spelt as an `Option`'s is."""
    declared = Option(usage)
    if (word := usage.split()[-1]) not in declared.flags:
        details["metavar"] = word.removesuffix("...")
    return click.option(*declared.flags, *name, help=help, multiple=declared.repeats, **details)


def _flag_of(name: str, declared: Option, default: Any) -> Decorator:
    kinds = typing.get_args(declared.kind) or (declared.kind,)
    choices = list(declared.rule.choices) if declared.rule else []
    help = declared.help
    details: dict[str, Any] = {"default": default, "hidden": declared.heading is None}
    details["show_default"] = bool not in kinds and default not in (None, -1, (), {})
    if declared.parse:
        details |= {"type": str, "callback": parsed_by(declared.parse, default), "default": default or None}
    elif choices:
        details["type"] = click.Choice(choices, case_sensitive=False)
    elif bool in kinds:
        details["is_flag"] = True
    else:
        details["type"] = kinds[0] if kinds[0] in (int, float) else str
    if len(choices) > MOST_CHOICES_IN_A_LINE:
        details["metavar"] = "TYPE"
        help = help.replace(".", f": {', '.join(choices)}.", 1)
    return flag(declared.usage, help, name, **details)


def flags_of(settings: type, **headings: str) -> Decorator:
    """`headings` gives some of the help's sections another name."""
    defaults = settings()
    decorators = []
    for name, declared in options_of(settings).items():
        if declared.flags:
            title = declared.heading or "General"
            decorators.append(heading(headings.get(title, title)))
            decorators.append(_flag_of(name, declared, getattr(defaults, name)))
    return together(*decorators)


def ignored(flags: str, **details: Any) -> Decorator:
    """A llama.cpp flag that means nothing here, so that its command lines run unchanged."""
    return flag(flags, "", hidden=True, expose_value=False, **details)


def sources(paths: Sequence[str]) -> list[TextSource]:
    if "-" in paths and cluster.current().size > 1:
        raise click.UsageError("Standard input reaches only the first rank. Give a file.")
    return [standard_input().buffer if path == "-" else path for path in paths]


def take_text(flags: dict[str, Any], is_needed: bool = True) -> list[TextSource]:
    """Removes the flags that name the data, and sets `verbatim`."""
    files = flags.pop("file")
    binary_files = flags.pop("binary_file")
    prompt = flags.pop("prompt")
    if files and binary_files:
        raise click.UsageError("Give the files either all with -f or all with -bf.")
    found = sources(files + binary_files) + ([] if prompt is None else [io.StringIO(prompt)])
    if is_needed and not found:
        raise click.UsageError("Give a text or a data set with -f FILE.")
    flags["verbatim"] = bool(binary_files)
    return found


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
    flag(
        "--lora FILE...",
        "Apply this LoRA adapter, which is a GGUF file or a PEFT folder. Repeat the flag to apply several.",
    ),
    flag("--lora-scaled FILE:SCALE...", "Apply this adapter with its effect multiplied by SCALE."),
)
as_json = together(
    heading("General"), flag("--json", "Print the result as one JSON object.", "as_json", is_flag=True)
)


def _note_repository(context: click.Context, _: click.Parameter, value: str | None) -> None:
    context.meta["repository"] = value


def _model(context: click.Context, parameter: click.Parameter, value: str | None) -> str:
    repository = context.meta.get("repository")
    if repository is None and value is None:
        if context.meta.get("needs_no_model"):
            return ""
        raise click.MissingParameter(ctx=context, param=parameter)
    if repository is not None and value is not None:
        raise click.UsageError("Give the model either with -m or with -hf.", context)
    return f"hf:{repository}" if value is None else value


model = together(
    heading("Model"),
    flag(
        "-m --model MODEL", "A GGUF file, a Hugging Face folder, a hub id, or ollama:NAME.", callback=_model
    ),
    flag(
        "-hf -hfr --hf-repo REPO[:QUANT]",
        "Download a GGUF from the Hugging Face hub, in place of -m. QUANT is Q4_K_M by default.",
        callback=_note_repository,
        is_eager=True,
        expose_value=False,
    ),
)

text = together(
    heading("Data"),
    flag(
        "-f --file FILE...",
        "A text, a document, a data set, a folder of them, hf:OWNER/NAME[:SPLIT], or - for standard input. "
        "It may repeat.",
    ),
    flag("-bf --binary-file FILE...", "Like -f, but the file's line ends are left as they are."),
    flag("-p --prompt TEXT", "Give the text on the command line, in place of a file."),
)

llama_cpp_only = together(
    ignored("-fa --flash-attn", is_flag=False, flag_value="on"),
    ignored("-ctk --cache-type-k"),
    ignored("-ctv --cache-type-v"),
    ignored("--no-mmap", is_flag=True),
    ignored("--mlock", is_flag=True),
    ignored("--numa"),
)

#: For the commands that run no model, so that one script or config file suits every command.
unused_threads = ignored("-t --threads", type=int)

output_file = together(heading("Output"), flag("-o --output FILE", "The GGUF to write.", required=True))
