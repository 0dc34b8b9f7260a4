"""Results go to stdout and notices to stderr. Text from files and models never acts on the terminal."""

from __future__ import annotations

import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from nbllm.printing import inert, printable

if TYPE_CHECKING:
    from nbllm.planning.timing import OpProfile

GATE_FAILED = 3


def say(text: str) -> None:
    try:
        # sys.stderr is looked up each time: a progress bar replaces it, to print above itself.
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:  # hours of training must outlive a reader that has gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def show_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(inert(text).encode(encoding, "backslashreplace").decode(encoding), nl=False)


def show_result(result: Any, as_json: bool, lines: list[str]) -> None:
    if as_json:
        click.echo(json.dumps(result, default=vars, allow_nan=False))
    elif lines:
        show_text("\n".join(map(printable, lines)) + "\n")


def exit_at_failed_gates(failures: list[str]) -> None:
    for failure in failures:
        say(failure)
    if failures:
        click.get_current_context().exit(GATE_FAILED)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


@contextmanager
def notices_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("nbllm"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def describe_written(model: Any) -> str:
    from nbllm.summary.written_model import describe_size  # NumPy would slow --help

    size = describe_size(model.size_bytes, model.tensor_types)
    return f"Wrote {model.output}: {model.parameters:,} parameters in {size}."


def describe_modelfile(path: str | None) -> list[str]:
    return [f"Wrote {path}. Next: ollama create NAME -f {shlex.quote(path)}"] if path else []


def describe_profile(profile: list[OpProfile] | None) -> list[str]:
    if not profile:
        return []
    rows, total = [["Op", "Device", "Calls", "Seconds", "Share", "Speed"]], sum(x.seconds for x in profile)
    for each in profile:
        work, unit = (each.operations, "GFLOP/s") if each.operations else (each.bytes, "GB/s")
        times = f"{each.calls:,}", f"{each.seconds:.3f}", f"{each.seconds / total:.1%}"
        rows.append([each.op, each.device, *times, f"{work / each.seconds / 1e9:,.1f} {unit}"])
    return [*table(rows), ""]
