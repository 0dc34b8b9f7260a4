"""`nbllm info`."""

from typing import Any

import click

import nbllm

from . import options
from .command import Command
from .output import show_result

SHOWN_FILES = 5


def _files(sources: list[dict[str, Any]]) -> str:
    names = [x["name"] + ("" if x["rows"] is None else f" ({x['rows']:,} rows)") for x in sources]
    return ", ".join(names[:SHOWN_FILES]) + (" and others" if names[SHOWN_FILES:] else "")


def _round_lines(number: int, entry: dict[str, Any]) -> list[str]:
    objective = entry["settings"].get("objective", "sft")
    work = f"{entry['steps']:,} steps of {objective} on {_files(entry['data'])}"
    lines = [f"Round {number}: {work}, from {entry['base']}."]
    if rights := entry["held_out"].get("exact"):
        lines.append("  Right held-out answers: {:.1%} before, {:.1%} after.".format(*rights))
    if losses := entry["held_out"].get("loss"):
        lines.append("  Held-out loss: {:.4g} before, {:.4g} after.".format(*losses))
    return lines


@click.command(cls=Command, example="nbllm info tuned.gguf")
@click.argument("file")
@options.unused_threads
@options.as_json
def info(file: str, as_json: bool) -> None:
    """Describe a model or an adapter, and how it was tuned."""
    found = nbllm.info(file)
    from nbllm.quantizing.writing import describe_size

    kind = f"An adapter of rank {found.rank}" if found.is_adapter else "A model"
    lines = [
        f"{kind} of the {found.architecture} architecture, with {found.parameters:,} parameters.",
        f"It takes {describe_size(found.size_bytes, found.tensor_types)}.",
    ]
    if not found.is_adapter:
        context = f" Its context is {found.context:,} tokens." if found.context else ""
        lines.append(f"It has {'a' if found.template else 'no'} chat template.{context}")
    if found.system_prompt is not None:
        lines.append(f"Its system prompt: {found.system_prompt}")
    for number, entry in enumerate(found.history, 1):
        lines += _round_lines(number, entry)
    show_result(found, as_json, lines)
