"""Runs a simulated block's threads one at a time, each until it must wait for others.

Two that declared a shared array together could each get their own. Waking just the next thread is also far
cheaper than a `threading.Barrier`, which wakes them all to compete for the GIL.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field


@dataclass
class Meeting:
    """A place where `size` threads wait for each other. The last to arrive runs `action`."""

    size: int
    action: Callable[[], None] = lambda: None
    arrived: list[threading.Thread] = field(default_factory=list)


class Turns:
    def __init__(self) -> None:
        self._ready: deque[threading.Thread] = deque()
        #: A thread sleeps on its own lock until the one before it releases that.
        self._alarms: dict[threading.Thread, threading.Lock] = {}
        self._errors: list[Exception] = []

    def taking(self, work: Callable[[], None]) -> Callable[[], None]:
        """The target for a thread that does `work` in its turns."""

        def target() -> None:
            try:
                self._sleep()
                work()
            except Exception as error:
                self._errors.append(error)
            del self._alarms[threading.current_thread()]
            self._wake_next()

        return target

    def wait_at(self, meeting: Meeting) -> None:
        meeting.arrived.append(threading.current_thread())
        if len(meeting.arrived) == meeting.size:
            meeting.action()
            # In the opposite order, so that a kernel cannot come to depend on one.
            self._ready.extend(reversed(meeting.arrived))
            meeting.arrived.clear()
        self._wake_next()
        self._sleep()

    def run(self, threads: Sequence[threading.Thread]) -> None:
        for thread in threads:
            self._alarms[thread] = threading.Lock()
            self._alarms[thread].acquire()
            thread.start()
        self._ready.extend(threads)
        self._wake_next()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _sleep(self) -> None:
        self._alarms[threading.current_thread()].acquire()
        if self._errors:
            raise threading.BrokenBarrierError

    def _wake_next(self) -> None:
        if self._alarms and not self._ready:
            self._errors.append(RuntimeError("Threads wait at a barrier that the others never reach"))
            self._ready.extend(self._alarms)
        if self._ready:
            self._alarms[self._ready.popleft()].release()
