"""`nbllm quantize`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import describe_written, show_result
from .progress import show_progress


@click.command(
    cls=Command,
    example="nbllm quantize -m model.gguf -f text.txt --type q4_k_m -o small.gguf",
    most_used="-m -f --type -o --chunks",
)
@options.model
@options.text
@options.output_file
@options.flags_of(nbllm.QuantizeSettings)
@options.as_json
def quantize(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Quantize a model so that its predictions on your data change least, and measure how much they do."""
    text = options.take_text(flags, is_needed=flags["imatrix"] is None)
    flags["val_file"] = options.sources(flags["val_file"]) or None
    settings = nbllm.QuantizeSettings(**flags)
    with show_progress() as show:
        result = nbllm.quantize(model, text or None, output, settings, on_progress=show)
    show_result(result, as_json, [*result.findings, describe_written(result)])
