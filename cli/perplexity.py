"""`nbllm perplexity`."""

import dataclasses
from typing import Any

import click
from click.core import ParameterSource

import nbllm
from nbllm.settings import TextSource
from nbllm.settings.evaluation import DEFAULT_HELLASWAG_TASKS, TASK_KINDS

from . import options
from .command import Command
from .output import describe_profile, exit_at_failed_gates, show_result, table
from .progress import show_progress


def _task_flags(kind: str, help: str) -> options.Decorator:
    default = DEFAULT_HELLASWAG_TASKS if kind == "hellaswag" else "all"
    how_many = f"Score this many of the tasks; 0 scores all.  [default: {default}]"
    count = options.flag(f"--{kind}-tasks N", how_many, type=click.IntRange(0))
    return options.together(options.flag(f"--{kind}", help, is_flag=True), count)


@click.command(
    cls=Command,
    example="nbllm perplexity -m model.gguf -f test.txt --compare tuned.gguf",
    most_used="-m -f --compare -c --chunks",
)
@options.model
@options.adapters
@options.text
@options.flags_of(nbllm.PerplexitySettings)
@options.llama_cpp_only
@options.heading("Choice tasks")
@_task_flags("hellaswag", "The file has HellaSwag tasks, six lines each.")
@_task_flags("winogrande", "The file has Winogrande tasks, as CSV.")
@_task_flags(
    "multiple-choice", "The file has questions with choices, as JSON Lines or in llama.cpp's format."
)
@options.ignored("-s --seed", type=int)
@options.ignored("-np --parallel", type=int)
@options.as_json
def perplexity(model: str, as_json: bool, **flags: Any) -> None:
    """Score a model on a text, a data set's replies or choice tasks, and compare others with it."""
    text = options.take_text(flags, is_needed=not flags["kl_divergence"])
    flags["lora"] = options.take_adapters(flags)
    if tasks := _take_tasks(flags):
        _score_tasks(model, text, tasks, flags, as_json)
    else:
        _score_text(model, text, nbllm.PerplexitySettings(**flags), as_json)


def _take_tasks(flags: dict[str, Any]) -> tuple[str, int | None] | None:
    """Removes the flags for tasks, and gives the kind and the number that they ask for."""
    context = click.get_current_context()
    asked = []
    for kind in TASK_KINDS:
        is_asked, count = (flags.pop(kind.replace("-", "_") + end) for end in ("", "_tasks"))
        if count is not None and not is_asked:
            raise click.UsageError(f"--{kind}-tasks needs --{kind}.", context)
        if is_asked:
            asked.append((kind, count))
    if len(asked) > 1:
        raise click.UsageError(f"Give either --{asked[0][0]} or --{asked[1][0]}.", context)
    return asked[0] if asked else None


def _score_text(
    model: str, text: list[TextSource], settings: nbllm.PerplexitySettings, as_json: bool
) -> None:
    with show_progress() as on_progress:
        result = nbllm.perplexity(model, text, settings, on_progress=on_progress)
    from nbllm.reports import wording  # not at the top, where NumPy would slow --help

    lines = [
        *describe_profile(result.profile),
        "".join(f"[{chunk}]{value:.4f}," for chunk, value in enumerate(result.running_perplexity, 1)),
        *wording.describe_scoring(result),
        *(table(wording.files_table(result)) if len(result.files) > 1 else []),
        f"Final estimate: PPL = {result.perplexity:.4f} +/- {result.stderr:.5f}",
    ]
    if result.comparisons or result.against_base:
        lines += ["", *table(wording.comparison_table(result)), *wording.comparison_notes(result)]
    show_result(result, as_json, lines)
    exit_at_failed_gates(result.failed_gates)


def _score_tasks(
    model: str, text: list[TextSource], tasks: tuple[str, int | None], flags: dict[str, Any], as_json: bool
) -> None:
    context = click.get_current_context()
    kind, count = tasks
    used = {field.name for field in dataclasses.fields(nbllm.ChoiceSettings)} & flags.keys()
    for option in (option for option in context.command.params if option.name in flags.keys() - used):
        if context.get_parameter_source(str(option.name)) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{max(option.opts, key=len)} does not apply to --{kind}.", context)
    settings = nbllm.ChoiceSettings(kind=kind, tasks=count, **{name: flags[name] for name in used})
    with show_progress() as on_progress:
        result = nbllm.choice_accuracy(model, text, settings, on_progress=on_progress)
    from nbllm.reports import wording

    lines = [wording.describe_accuracy(result)]
    if result.comparisons:
        lines += ["", *table(wording.accuracy_table(result))]
    show_result(result, as_json, lines)
