"""Results go to stdout and notices to stderr. Text from files and models never acts on the terminal."""

from __future__ import annotations

import errno
import io
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from nbllm.errors import NbllmError
from nbllm.printing import inert, printable, shell_words

if TYPE_CHECKING:
    from nbllm.planning.timing import OpProfile

GATE_FAILED = 3


def replace_closed_streams() -> None:
    """Otherwise the next file to be opened would take the number of one, and get what is meant for it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115


def use_utf8_on_windows() -> None:
    """There, Python gives pipes and files a code page that lacks most of the world's letters."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise NbllmError("Standard input is closed, so there is nothing to read from it. Give a file.")
    return sys.stdin


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _echo(text: str) -> None:
    try:
        click.echo(text, nl=False)
    except BrokenPipeError:  # the reader wants no more, and Click ends quietly
        raise
    except OSError as error:
        _silence(sys.stdout)
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # as Windows reports a broken pipe
            raise BrokenPipeError(errno.EPIPE, error.strerror) from None
        for line in text.splitlines():
            say(line)
        raise NbllmError(
            f"Cannot write to standard output: {error.strerror}. The result is printed above instead."
        ) from None


def say(text: str) -> None:
    try:
        # sys.stderr is looked up each time: a progress bar replaces it, to print above itself.
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:  # hours of training must outlive a reader that has gone
        _silence(sys.stderr)


def table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def show_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    _echo(inert(text).encode(encoding, "backslashreplace").decode(encoding))


def show_result(result: Any, as_json: bool, lines: list[str]) -> None:
    if as_json:
        _echo(json.dumps(result, default=vars, allow_nan=False) + "\n")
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
    logger = logging.getLogger("nbllm")
    handler = _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def describe_written(model: Any) -> str:
    from nbllm.quantizing.writing import describe_size

    size = describe_size(model.size_bytes, model.tensor_types)
    return f"Wrote {model.output}: {model.parameters:,} parameters in {size}."


def describe_modelfile(path: str | None) -> list[str]:
    return [f"Wrote {path}. Next: ollama create NAME -f {shell_words([path])}"] if path else []


def describe_profile(profile: list[OpProfile] | None) -> list[str]:
    if not profile:
        return []
    rows = [["Op", "Device", "Calls", "Seconds", "Share", "Speed"]]
    total = sum(x.seconds for x in profile)
    for each in profile:
        work, unit = (each.operations, "GFLOP/s") if each.operations else (each.bytes, "GB/s")
        times = f"{each.calls:,}", f"{each.seconds:.3f}", f"{each.seconds / total:.1%}"
        rows.append([each.op, each.device, *times, f"{work / each.seconds / 1e9:,.1f} {unit}"])
    return [*table(rows), ""]
