"""`nbllm finetune`."""

from typing import Any

import click

import nbllm
from nbllm import cluster
from nbllm.settings.training import DEFAULT_ADAPTER, DEFAULT_OUTPUT
from nbllm.units import parse_size

from . import options
from .command import Command
from .output import GATE_FAILED, describe_profile, say, show_result
from .plan import describe
from .progress import show_progress
from .stopping import GentleStop


@click.command(
    cls=Command,
    example="nbllm finetune -m model-Q4_K_M.gguf -f examples.csv --merged tuned.gguf",
    most_used="-m -f -o --merged --modelfile --val-file --objective -epochs -lr --report --resume --dry-run",
    has_short_help=True,
)
@options.model
@options.text
@options.heading("Output")
@options.flag(
    "-o --output --output-file FILE", f"The GGUF to write.  [default: {DEFAULT_OUTPUT}, or {DEFAULT_ADAPTER}]"
)
@options.flags_of(nbllm.FinetuneSettings)
@options.llama_cpp_only
@options.heading("Memory and devices")
@options.flag(
    "--dry-run", "Print the run's steps, estimated time, memory and devices, without training.", is_flag=True
)
@options.flag(
    "--assume-gpu SIZE",
    "With --dry-run: plan for a card of this size, such as 24G.",
    callback=options.parsed_by(parse_size),
)
@options.as_json
def finetune(
    model: str, output: str | None, dry_run: bool, assume_gpu: int | None, as_json: bool, **flags: Any
) -> None:
    """Train a model on a text or a data set, and write it or a LoRA adapter as a GGUF."""
    context = click.get_current_context()
    text = options.take_text(flags)
    flags |= {name: options.sources(flags[name]) or None for name in ("val_file", "watch_file")}
    settings = nbllm.FinetuneSettings(**flags)
    if dry_run:
        with show_progress() as show:
            plan = nbllm.plan_finetune(model, text, output, settings, assume_gpu=assume_gpu, on_progress=show)
        show_result(plan, as_json, describe(plan))
        return
    if assume_gpu:
        raise click.UsageError("--assume-gpu only plans, so it needs --dry-run.", context)
    with show_progress() as show, GentleStop(show) as stop:
        result = nbllm.finetune(model, text, output, settings, on_progress=stop.on_progress)
    stop.exit_code = max(cluster.current().gather(stop.exit_code))  # the signal may have reached one rank
    if result.status == "cancelled":
        say(_how_to_resume(result))
        show_result(result, as_json, [])
    else:
        show_result(result, as_json, describe_profile(result.profile) + _summary(result))
    context.exit(stop.exit_code or (GATE_FAILED if result.failed else 0))


def _how_to_resume(result: "nbllm.FinetuneResult") -> str:
    if not result.steps:
        return "Stopped before the first step; nothing was written."
    return (
        f"Stopped after step {result.steps:,}, with a checkpoint in {result.checkpoint}; no result was "
        "written. To go on, run the same command with --resume. "
        f"To write the result as it is now, add --resume --steps {result.steps}."
    )


def _summary(result: "nbllm.FinetuneResult") -> list[str]:
    from nbllm.reports.wording import describe_mistakes, details_of

    written = f"Wrote {result.output}"
    if result.merged:
        written += f", an adapter, and {result.merged}, which has it folded in."
    elif result.is_adapter:
        written += ", an adapter."
    details = [
        *details_of(result),
        *(describe_mistakes(result.answers.wrong) if result.answers else []),
        written,
    ]
    if result.modelfile:
        details.append(f"Wrote {result.modelfile}")
    return ["", *result.summary.lines(), "", *details] if result.summary else details
