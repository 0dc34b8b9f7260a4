"""`nbllm merge`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import GATE_FAILED, describe_modelfile, describe_written, show_result
from .progress import show_progress


@click.command(
    cls=Command,
    example="nbllm merge -m base.gguf --lora adapter.gguf -f train.csv -o tuned.gguf",
    most_used="-m --lora -f --type -o",
)
@options.model
@options.adapters
@options.text
@options.output_file
@options.flags_of(nbllm.MergeSettings)
@options.as_json
def merge(model: str, output: str, as_json: bool, **flags: Any) -> None:
    """Fold a LoRA adapter into its model. With data, the file keeps both the tuning and its size."""
    adapters = options.take_adapters(flags)
    if not adapters:
        raise click.UsageError("Give an adapter with --lora FILE.")
    text = options.take_text(flags, is_needed=False)
    flags["val_file"] = options.sources(flags["val_file"]) or None
    settings = nbllm.MergeSettings(**flags)
    with show_progress() as show:
        result = nbllm.merge(model, adapters, output, settings, text=text or None, on_progress=show)
    modelfile = None if result.loses_tuning else flags["modelfile"]
    show_result(result, as_json, [*result.findings, describe_written(result), *describe_modelfile(modelfile)])
    if result.loses_tuning:
        click.get_current_context().exit(GATE_FAILED)
