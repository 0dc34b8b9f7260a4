"""Progress on stderr: a bar on a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import datetime
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .output import say

if TYPE_CHECKING:
    from nbllm import Progress

SECONDS_BETWEEN_LINES = 10


def _place(progress: Progress) -> str:
    if progress.phase == "train":
        return f"epoch {progress.epoch} step {progress.done}/{progress.total}"
    if progress.phase == "prepare":
        return f"tokenizing {progress.done / progress.total:.0%}"
    if progress.phase == "round":
        return f"rounding {progress.done / progress.total:.0%}"
    return f"{progress.phase} {progress.done}/{progress.total}"


def _figures(progress: Progress) -> str:
    figures = []
    if progress.reward is not None:
        figures.append(f"reward {progress.reward:.3g}")
    elif progress.ranked is not None:
        figures += [f"loss {progress.loss:.4f}", f"ranked rightly {progress.ranked:.0%}"]
    elif progress.phase not in ("prepare", "answer", "inputs", "round", "teacher", "reference", "questions"):
        figures += [
            f"loss {progress.loss:.4f} ± {progress.stderr:.4f}",
            f"token accuracy {progress.accuracy:.1%}",
        ]
    if progress.learning_rate is not None:
        figures.append(f"lr {progress.learning_rate:.3g}")
    if progress.tokens_per_s:
        figures.append(f"{progress.tokens_per_s:,.0f} tokens/s")
    if progress.tokens_per_s or progress.phase in ("answer", "inputs", "round", "reference", "questions"):
        figures.append(f"{datetime.timedelta(seconds=round(progress.seconds_left))} left")
    return "  ".join(figures)


class _Lines:
    def __init__(self) -> None:
        self._last = -math.inf
        self._started = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        # A line follows these anyway, so only a long pass needs more.
        if progress.phase in ("held-out", "watched", "search", "general", "answer", "inputs", "questions"):
            if progress.done == 1:
                self._started = now
            quiet_seconds = now - max(self._last, self._started)
            due = quiet_seconds >= SECONDS_BETWEEN_LINES and progress.done < progress.total
        else:
            due = progress.done in (1, progress.total) or now - self._last >= SECONDS_BETWEEN_LINES
        if due:
            self._last = now
            say(f"{_place(progress)}  {_figures(progress)}")


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    # No refresh thread: it would take a core from the kernels.
    live = Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
    drawn = -math.inf

    def draw(progress: Progress) -> None:
        nonlocal drawn
        if time.monotonic() - drawn >= 0.1 or progress.done == progress.total:
            drawn = time.monotonic()
            bar = Table.grid(padding=(0, 1))
            width = max(1, min(40, live.console.width - len(place := _place(progress)) - 1))
            bar.add_row(Text(place), ProgressBar(progress.total, progress.done, width=width))
            with suppress(OSError):  # the terminal may have been closed
                live.start()
                live.update(Group(bar, Text(_figures(progress))), refresh=True)

    try:
        yield draw
    finally:
        with suppress(OSError):
            live.stop()
