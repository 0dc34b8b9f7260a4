"""`nbllm generate`."""

import sys
from pathlib import Path
from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import say, show_result, show_text

_ENDINGS = {
    "end": "The model ended its text",
    "stop": "A stop string came",
    "length": "-n was reached",
    "context": "The context was full",
    "cancelled": "Stopped",
}


@click.command(cls=Command, example='nbllm generate -m tuned.gguf -p "The keeper climbed" -n 64')
@options.model
@options.adapters
@options.heading("Prompt")
@options.flag("-p --prompt TEXT", "The text to continue.")
@options.flag("-f --file FILE", "A file with that text, or - for standard input.")
@options.flags_of(nbllm.GenerateSettings, Data="Prompt")
@options.llama_cpp_only
@options.ignored("-no-cnv --no-conversation", is_flag=True)
@options.ignored("-st --single-turn", is_flag=True)
@options.ignored("--no-display-prompt", is_flag=True)
@options.as_json
def generate(model: str, prompt: str | None, file: str | None, as_json: bool, **flags: Any) -> None:
    """Let a model continue a text, or reply to it."""
    if (prompt is None) == (file is None):
        raise click.UsageError("Give a prompt, either with -p TEXT or with -f FILE.")
    source = (prompt or "") if file is None else sys.stdin.buffer if file == "-" else Path(file)
    flags["lora"] = options.take_adapters(flags)
    settings = nbllm.GenerateSettings(**flags)
    result = nbllm.generate(model, source, settings, on_text=None if as_json else show_text)
    show_result(result, as_json, [""])
    speed = f", at {result.tokens_per_s:,.1f} tokens/s" if result.tokens_per_s else ""
    count = len(result.tokens)
    say(f"{_ENDINGS[result.ending]} after {count:,} token{'s' if count > 1 else ''}{speed}.")
