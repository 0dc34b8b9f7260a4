"""`nbllm evaluate`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import exit_at_failed_gates, show_result, table
from .progress import show_progress


@click.command(
    cls=Command,
    example="nbllm evaluate -m model.gguf -f test.csv --compare adapter.gguf",
    most_used="-m -f --compare --check --report",
)
@options.model
@options.adapters
@options.text
@options.flags_of(nbllm.EvaluateSettings)
@options.as_json
def evaluate(model: str, as_json: bool, **flags: Any) -> None:
    """Let a model answer a data set's prompts, check its replies, and compare others with it."""
    text = options.take_text(flags)
    flags["lora"] = options.take_adapters(flags)
    with show_progress() as on_progress:
        result = nbllm.evaluate(model, text, nbllm.EvaluateSettings(**flags), on_progress=on_progress)
    from nbllm.reports.wording import describe_mistakes, describe_score, scores_table

    lines = [*describe_mistakes(result.wrong), *describe_score(result)]
    if result.comparisons:
        lines += ["", *table(scores_table(result))]
    show_result(result, as_json, lines)
    exit_at_failed_gates(result.failed_gates)
