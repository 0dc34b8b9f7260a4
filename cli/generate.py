"""`nbllm generate`."""

import functools
import sys
from pathlib import Path
from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import say, show_result, show_text

setting = functools.partial(options.setting, nbllm.GenerateSettings)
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
@click.option("-p", "--prompt", metavar="TEXT", help="The text to continue.")
@click.option("-f", "--file", metavar="FILE", help="A file with that text, or - for standard input.")
@options.heading("Length and ending")
@setting("max_tokens", "-n --predict --n-predict", "The most tokens to write; -1 is until the text ends.")
@options.heading("Prompt")
@setting("chat", "--chat -cnv --conversation", "The prompt is a user's turn, and the model replies.")
@setting("system_prompt", "-sys --system-prompt", "A system turn before it.", type=str, metavar="TEXT")
@options.reading
@setting("parse_special", "--parse-special/--no-parse-special", "Read markers as tokens.  [default: do]")
@options.heading("Length and ending")
@setting("context", "-c --ctx-size", "The most tokens in all.  [default: the model's length]")
@setting(
    "stop",
    "-r --reverse-prompt --stop",
    "End before this text. It may repeat.",
    multiple=True,
    metavar="TEXT",
)
@setting("ignore_eos", "--ignore-eos", "Never choose a token that ends the text.")
@options.heading("Prompt")
@setting(
    "prompt_cache", "--prompt-cache", "Keep the KV cache here for later prompts.", type=str, metavar="FILE"
)
@options.heading("Sampling")
@setting("seed", "-s --seed", "Seeds the sampling; -1 is a new seed each time.")
@setting("temperature", "--temp --temperature", "0 always takes the likeliest token.")
@setting("top_k", "--top-k", "Choose among so many tokens; 0 is all.")
@setting("top_p", "--top-p", "And among the fewest that have this probability together.")
@setting("min_p", "--min-p", "And among those with this share of the likeliest one's probability.")
@setting("repeat_last_n", "--repeat-last-n", "The tokens that the penalties look back on; -1 is all.")
@setting("repeat_penalty", "--repeat-penalty", "Divides those tokens' logits; 1 is none.")
@setting("presence_penalty", "--presence-penalty", "Is taken from their logits once.")
@setting("frequency_penalty", "--frequency-penalty", "Is taken from them for each time that they came.")
@options.run
@setting("micro_batch_size", "-b --batch-size -ub --ubatch-size", "The prompt's tokens in memory at once.")
@options.ignored("-no-cnv --no-conversation", is_flag=True)
@options.ignored("-st --single-turn", is_flag=True)
@options.ignored("--no-display-prompt", is_flag=True)
@options.as_json
def generate(model: str, prompt: str | None, file: str | None, as_json: bool, **flags: Any) -> None:
    """Let a model continue a text, or reply to it."""
    context = click.get_current_context()
    if (prompt is None) == (file is None):
        raise click.UsageError("Give a prompt, either with -p TEXT or with -f FILE.", context)
    source = (prompt or "") if file is None else sys.stdin.buffer if file == "-" else Path(file)
    flags["lora"] = options.take_adapters(flags)
    settings = nbllm.GenerateSettings(**flags)
    result = nbllm.generate(model, source, settings, on_text=None if as_json else show_text)
    show_result(result, as_json, [""])
    speed = f", at {result.tokens_per_s:,.1f} tokens/s" * bool(result.tokens_per_s)
    count = len(result.tokens)
    say(f"{_ENDINGS[result.ending]} after {count:,} token{'s' * (count > 1)}{speed}.")
