"""`nbllm perplexity`."""

import functools
from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import show_result
from .progress import show_progress

setting = functools.partial(options.setting, nbllm.PerplexitySettings)


@click.command(cls=Command, epilog="Example: nbllm perplexity -m model.gguf -f test.txt --chunks 8")
@options.model
@options.adapters
@options.text
@options.run
@setting(
    "micro_batch_size",
    "-b --batch-size -ub --ubatch-size",
    "Tokens in memory at once.  [default: 512, or one window]",
)
@setting("chunks", "--chunks", "Score only the first so many windows.")
@options.ignored("-s --seed", type=int)
@options.as_json
def perplexity(model: str, as_json: bool, **flags: Any) -> None:
    """Score a model on a text as llama-perplexity does, or on a data set's replies."""
    text, adapters = options.take_text(flags), options.take_adapters(flags)
    settings = nbllm.PerplexitySettings(lora=adapters, **flags)
    with show_progress() as on_progress:
        result = nbllm.perplexity(model, text, settings, on_progress=on_progress)
    lines = [
        "".join(f"[{chunk}]{value:.4f}," for chunk, value in enumerate(result.running_perplexity, 1)),
        f"Scored {result.tokens_scored:,} of the text's {result.tokens_in_text:,} tokens, "
        f"with a context and stride of {result.context:,}.",
        f"Final estimate: PPL = {result.perplexity:.4f} +/- {result.stderr:.5f}",
    ]
    show_result(result, as_json, lines)
