"""Tells a rank that cannot be reached from one that is only busy. MPI would wait for both for ever."""

import os
import threading
import time
from collections.abc import Callable, Iterable

from nbllm.errors import NbllmError

DEFAULT_TIMEOUT = 120
BEATS_PER_TIMEOUT = 20
#: A longer gap between two looks at the clock means that this rank was itself busy or suspended.
LONGEST_GAP = 1.0


def timeout_seconds() -> int:
    """How long a rank may be silent. 0 is for ever."""
    value = os.environ.get("NBLLM_MPI_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not value.isdecimal() or len(value) > 6:
        raise NbllmError(f"NBLLM_MPI_TIMEOUT is {value!r}; it must be a number of seconds up to 999999.")
    return int(value)


class Heartbeat:
    """Calls `beat` from a thread, which runs while kernels do, and times the other ranks' silence."""

    def __init__(self, timeout: int, beat: Callable[[], None], others: Iterable[int]) -> None:
        self.timeout, self._beat = timeout, beat
        self._silence = dict.fromkeys(others if timeout else (), 0.0)
        self._last_look = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while self.timeout and not self._stopping.wait(self.timeout / BEATS_PER_TIMEOUT):
            self._beat()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def heard(self, rank: int) -> None:
        if rank in self._silence:
            self._silence[rank] = 0.0

    def forget(self, rank: int) -> None:
        """It has ended its part, and sends no more."""
        self._silence.pop(rank, None)

    def silent_rank(self) -> int | None:
        """To be called often while this rank waits and listens."""
        now = time.monotonic()
        gap, self._last_look = min(now - self._last_look, LONGEST_GAP), now
        for rank in self._silence:
            self._silence[rank] += gap
        return next((rank for rank, seconds in self._silence.items() if seconds > self.timeout), None)
