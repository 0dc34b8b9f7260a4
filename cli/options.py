"""Flags that several commands take. A flag's default and range belong to its field in `nbllm.settings`."""

import io
from collections.abc import Callable
from typing import Any, TypeAlias

import click

from nbllm.settings import RunSettings, TextSettings, TextSource

from .output import say

Decorator: TypeAlias = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def setting(settings: type, field: str, flags: str, help: str, **details: Any) -> Decorator:
    """A flag for a field of a settings class."""
    default = getattr(settings, field)
    if isinstance(default, bool):
        details["is_flag"] = True
    elif default is None and "/" not in flags:
        details.setdefault("type", int)
    shown = not isinstance(default, bool) and default is not None and default != -1
    return click.option(*flags.split(), field, default=default, show_default=shown, help=help, **details)


def choice(names: tuple[str, ...]) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def ignored(flags: str, **details: Any) -> Decorator:
    """A llama.cpp flag that means nothing here, so that its command lines run unchanged."""
    return click.option(*flags.split(), hidden=True, expose_value=False, **details)


def take_text(flags: dict[str, Any]) -> TextSource:
    """Removes the flags that name the text, and sets `verbatim`."""
    files, binary_files, prompt = flags.pop("file"), flags.pop("binary_file"), flags.pop("prompt")
    sources: list[TextSource] = [*files, *binary_files, *([] if prompt is None else [io.StringIO(prompt)])]
    if len(sources) != 1:
        problem = "Give one text; join several files first." if sources else "Give a text with -f FILE."
        raise click.UsageError(problem, click.get_current_context())
    flags["verbatim"] = bool(binary_files)
    return sources[0]


def _note_no_gpu(_: click.Context, option: click.Parameter, value: str | None) -> None:
    if value not in (None, "0", "auto", "none"):
        say(f"Warning: {option.opts[0]} {value} has no effect: nbllm runs on the CPU.")


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")

model = together(
    click.option(
        "-m",
        "--model",
        required=True,
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder or a hub id.",
    ),
    setting(TextSettings, "offline", "--offline", "Use only what is on disk."),
)

text = together(
    click.option("-f", "--file", multiple=True, metavar="FILE", help="The text."),
    click.option(
        "-bf",
        "--binary-file",
        multiple=True,
        metavar="FILE",
        help="The text, with its line ends left as they are.",
    ),
    click.option("-p", "--prompt", metavar="TEXT", help="The text itself."),
    setting(TextSettings, "escape", "-e --escape/--no-escape", r"Expand \n, \t, \xHH and the like."),
    setting(
        TextSettings,
        "parse_special",
        "--parse-special",
        "Read markers such as <|im_start|> as single tokens.",
    ),
)

run = together(
    setting(
        RunSettings,
        "context",
        "-c --ctx-size",
        "Tokens in a window; 0 is the model's length.  [default: 512]",
    ),
    setting(RunSettings, "threads", "-t --threads", "CPU threads; 0 is one for each physical core."),
    ignored("-ngl --gpu-layers --n-gpu-layers", callback=_note_no_gpu),
    ignored("-dev --device", callback=_note_no_gpu),
    ignored("-fa --flash-attn", is_flag=False, flag_value="on"),
    ignored("-ctk --cache-type-k"),
    ignored("-ctv --cache-type-v"),
    ignored("--no-mmap", is_flag=True),
    ignored("--mlock", is_flag=True),
    ignored("--numa"),
)
