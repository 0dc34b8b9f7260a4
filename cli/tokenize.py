"""`nbllm tokenize`."""

from collections.abc import Iterator
from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import show_result


@click.command(cls=Command, example="nbllm tokenize -m model.gguf -p 'Hello, world'")
@options.model
@options.text
@options.flags_of(nbllm.TextSettings)
@options.unused_threads
@options.as_json
def tokenize(model: str, as_json: bool, **flags: Any) -> None:
    """Show a text's tokens, or a data set's with those that train."""
    text = options.take_text(flags)
    result = nbllm.tokenize(model, text, nbllm.TextSettings(**flags))
    show_result(result, as_json, [] if as_json else list(_token_lines(result)))


def _token_lines(result: Any) -> Iterator[str]:
    if result.samples is None:
        yield from (
            f"{token:>6} -> '{piece}'" for token, piece in zip(result.tokens, result.pieces, strict=True)
        )
    for sample in result.samples or ():
        yield f"{sample.origin}: {len(sample.tokens):,} tokens; the {sum(sample.trained):,} with * train"
        for token, piece, trained in zip(sample.tokens, sample.pieces, sample.trained, strict=True):
            yield f"{'*' if trained else ' '} {token:>6} -> '{piece}'"
