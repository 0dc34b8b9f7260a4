"""`nbllm merge`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import describe_modelfile, describe_written, show_result


@click.command(cls=Command, example="nbllm merge -m base.gguf --lora adapter.gguf -o tuned.gguf")
@options.model
@options.adapters
@options.output_file
@options.flags_of(nbllm.MergeSettings)
@options.as_json
def merge(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Fold a LoRA adapter into its model."""
    adapters = options.take_adapters(flags)
    if not adapters:
        raise click.UsageError("Give an adapter with --lora FILE.")
    result = nbllm.merge(model, adapters, output, nbllm.MergeSettings(**flags))
    show_result(result, as_json, [describe_written(result), *describe_modelfile(flags["modelfile"])])
