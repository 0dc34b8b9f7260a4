"""`nbllm convert`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import describe_written, show_result


@click.command(cls=Command, example="nbllm convert -m HuggingFaceTB/SmolLM2-135M -o smol.gguf")
@options.model
@options.heading("Output")
@options.flag(
    "-o --output PATH",
    "The GGUF file to write, or a new folder for a transformers or PEFT export.",
    required=True,
)
@options.flags_of(nbllm.ConvertSettings)
@options.unused_threads
@options.as_json
def convert(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Convert between GGUF and Hugging Face folders, or change a GGUF's type without data."""
    result = nbllm.convert(model, output, nbllm.ConvertSettings(**flags))
    show_result(result, as_json, [describe_written(result)])
