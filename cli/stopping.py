"""What Ctrl-C and the other requests to stop do."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from nbllm.errors import Cancel

if TYPE_CHECKING:
    from nbllm import Progress


class Signalled(BaseException):
    """Unwinds the job, so that a half-written file is removed. The argument is the signal."""


def stop_now(number: int, _: object = None) -> NoReturn:
    raise Signalled(number)


@contextmanager
def signals_handled_by(handler: Callable[[int, Any], object]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if sys.platform == "win32":
                numbers.append(signal.SIGBREAK)
            elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
                numbers.append(signal.SIGHUP)
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class GentleStop(ExitStack):
    """Once there is work to lose, a signal cancels the run at its next report, and a second stops it."""

    def __init__(self, show: Callable[[Progress], None]) -> None:
        super().__init__()
        self._show = show
        self._has_begun = False
        self.exit_code = 0
        self.enter_context(signals_handled_by(self._handle))

    def _handle(self, number: int, _: object) -> None:
        if self.exit_code or not self._has_begun:
            stop_now(number)
        self.exit_code = 128 + number
        notice = b"\nStopping as soon as the work so far is saved. Another Ctrl-C stops at once.\n"
        with suppress(OSError):  # not print, which the signal may have interrupted
            os.write(sys.stderr.fileno(), notice)

    def on_progress(self, progress: Progress) -> None:
        self._has_begun = progress.phase not in ("prepare", "questions")  # written replies are kept anyway
        self._show(progress)
        if self.exit_code:
            raise Cancel
