"""`nbllm evaluate`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import exit_at_failed_gates, say, show_result, table
from .progress import show_progress


def _note_rescoring(context: click.Context, _: click.Parameter, value: str | None) -> str | None:
    context.meta["needs_no_model"] = value is not None
    return value


@click.command(
    cls=Command,
    example="nbllm evaluate -m model.gguf -f test.csv --compare adapter.gguf",
    most_used="-m -f --compare --check --report",
)
@options.model
@options.adapters
@options.text
@options.flags_of(nbllm.EvaluateSettings)
@options.heading("Checking replies")
@options.flag(
    "--rescore ANSWERS.jsonl",
    "Score the replies in this file, as --answers writes it. This needs no model and no data.",
    callback=_note_rescoring,
    is_eager=True,
)
@options.as_json
def evaluate(model: str, rescore: str | None, as_json: bool, **flags: Any) -> None:
    """Let a model answer a data set's prompts, check its replies, and compare others with it."""
    text = options.take_text(flags, is_needed=rescore is None)
    flags["lora"] = options.take_adapters(flags)
    settings = nbllm.EvaluateSettings(**flags)
    if rescore is None:
        with show_progress() as on_progress:
            result = nbllm.evaluate(model, text, settings, on_progress=on_progress)
    else:
        if model or text or settings.lora or settings.compare:
            say(f"The replies come from {rescore}, so no model or data is read.")
        result = nbllm.rescore(rescore, settings)
    from nbllm.reports.wording import describe_breakdown, describe_mistakes, describe_score, scores_table

    lines = [*describe_mistakes(result.wrong), *describe_score(result), *describe_breakdown(result)]
    if result.comparisons:
        lines += ["", *table(scores_table(result))]
    show_result(result, as_json, lines)
    exit_at_failed_gates(result.failed_gates)
