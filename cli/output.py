"""Results go to stdout and notices to stderr. Text from files and models never acts on the terminal."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from nbllm.printing import inert, printable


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
    return f"Wrote {model.output}: {model.parameters:,} parameters as {model.type}."


def describe_modelfile(path: str | None) -> list[str]:
    return [f"Wrote {path}. Next: ollama create NAME -f {shlex.quote(path)}"] if path else []
