"""`nbllm init`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import describe_written, show_result


@click.command(cls=Command, example="nbllm init --preset tiny -f corpus.txt -o new.gguf")
@options.output_file
@options.flags_of(nbllm.InitSettings)
@options.unused_threads
@options.as_json
def init(output: str, as_json: bool, **flags: Any) -> None:
    """Write a random model, to train from scratch."""
    result = nbllm.init(output, nbllm.InitSettings(**flags))
    show_result(result, as_json, [describe_written(result)])
