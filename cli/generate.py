"""`nbllm generate`."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import nbllm
from nbllm.printing import inert

from . import options
from .command import Command
from .output import say, show_result, show_text, standard_input
from .progress import show_progress

_ENDINGS = {
    "end": "The model ended its text",
    "stop": "A stop string came",
    "length": "-n was reached",
    "context": "The context was full",
    "cancelled": "Stopped",
}


@click.command(
    cls=Command,
    example='nbllm generate -m tuned.gguf -p "The keeper climbed" -n 64',
    most_used="-m -p --chat -n --temp",
)
@options.model
@options.adapters
@options.heading("Prompt")
@options.flag("-p --prompt TEXT", "The text to continue.")
@options.flag("-f --file FILE", "Read the prompt from this file, or from standard input if it is -.")
@options.flag("--prompts FILE...", "A data set, or a text with a prompt on each line, to answer in batches.")
@options.flag(
    "-o --output FILE", "With --prompts, write the replies to this JSON Lines file, which finetune can read."
)
@options.flags_of(nbllm.GenerateSettings, Data="Prompt")
@options.llama_cpp_only
@options.ignored("-no-cnv --no-conversation", is_flag=True)
@options.ignored("-st --single-turn", is_flag=True)
@options.ignored("--no-display-prompt", is_flag=True)
@options.as_json
def generate(
    model: str,
    prompt: str | None,
    file: str | None,
    prompts: tuple[str, ...],
    output: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Let a model continue a text, reply to it, answer a file of prompts, or chat."""
    flags["lora"] = options.take_adapters(flags)
    if prompts and click.get_current_context().get_parameter_source("max_tokens") is ParameterSource.DEFAULT:
        flags["max_tokens"] = -1  # only a reply that has ended is fit to train on
    settings = nbllm.GenerateSettings(**flags)
    given = (prompt is not None) + (file is not None) + bool(prompts)
    if bool(prompts) != (output is not None):
        raise click.UsageError("--prompts FILE and -o FILE go together.")
    if given > 1 or (not given and (as_json or not settings.chat)):
        raise click.UsageError(
            "Give a prompt, either with -p TEXT or with -f FILE; or give --prompts, or -cnv."
        )
    if output is not None:
        with show_progress() as show:
            written = nbllm.generate_replies(
                model, options.sources(prompts), output, settings, on_progress=show
            )
        if written.side_by_side and not as_json:
            _side_by_side(written.side_by_side)
        show_result(written, as_json, [f"Wrote {written.count:,} replies to {written.output}."])
    elif not given:
        _chat(model, settings)
    else:
        source = (prompt or "") if file is None else standard_input().buffer if file == "-" else Path(file)
        result = _reply(model, source, settings, as_json)
        speed = f", at {result.tokens_per_s:,.1f} tokens/s" if result.tokens_per_s else ""
        count = len(result.tokens)
        say(f"{_ENDINGS[result.ending]} after {count:,} token{'s' if count > 1 else ''}{speed}.")


def _reply(
    model: "str | nbllm.LoadedModel", prompt: Any, settings: "nbllm.GenerateSettings", as_json: bool
) -> "nbllm.GenerateResult":
    streams = not (as_json or settings.compare)
    result = nbllm.generate(model, prompt, settings, on_text=show_text if streams else None)
    show_result(result, as_json, [""] if streams else [])
    if settings.compare and not as_json:
        results = result, *result.comparisons
        _side_by_side([[each.model for each in results], [each.text for each in results]])
    return result


def _side_by_side(rows: list[list[str]]) -> None:
    """The first row has the titles."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    columns = Table(box=None, expand=True, pad_edge=False, leading=int(len(rows) > 2))
    for title in rows[0]:
        columns.add_column(Text(inert(title)), ratio=1, overflow="fold")
    for row in rows[1:]:
        columns.add_row(*(Text(inert(cell)) for cell in row))
    with (console := Console(color_system=None)).capture() as drawn:
        console.print(columns)
    show_text("".join(line.rstrip() + "\n" for line in drawn.get().splitlines()))


def _chat(model: str, settings: "nbllm.GenerateSettings") -> None:
    """A compared model replies to the same conversation, which goes on with the first model's replies."""
    reading = {"override_kv": settings.override_kv, "ignore_keys": settings.ignore_keys}
    loaded = nbllm.load(model, settings.lora, offline=settings.offline, **reading)
    settings = replace(settings, lora=(), override_kv=(), ignore_keys=())
    say("Type a message and press Enter. An empty line or Ctrl-D ends the chat.")
    turns: list[dict[str, str]] = []
    with tempfile.TemporaryDirectory(prefix="nbllm-") as folder:
        settings = replace(settings, prompt_cache=settings.prompt_cache or Path(folder, "cache"))
        while True:
            click.echo("> ", nl=False, err=True)
            if not (message := standard_input().readline().strip()):
                return
            turns.append({"role": "user", "content": message})
            result = _reply(loaded, turns, settings, as_json=False)
            turns.append({"role": "assistant", "content": result.text})
            if result.ending == "length":
                say(f"{_ENDINGS['length']}.")
            logging.getLogger("nbllm").setLevel(logging.WARNING)  # the devices have been named once
