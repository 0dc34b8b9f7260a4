"""Ranks over mpi4py.

No call blocks inside MPI. A rank polls instead, so it handles signals, hears of another's failure, notices
a lost link, and sleeps during a long wait.
"""

import atexit
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from numpy.typing import NDArray

from nbllm.cluster.ranks import Ranks
from nbllm.errors import LostRankError, NbllmError

DEFAULT_TIMEOUT = 120
BEATS_PER_TIMEOUT = 20
#: A longer gap between two looks at the clock means that this rank was itself busy or suspended.
LONGEST_GAP = 1.0


def timeout_seconds() -> int:
    """Returns how many seconds a rank may be silent, where 0 means for ever."""
    value = os.environ.get("NBLLM_MPI_TIMEOUT") or str(DEFAULT_TIMEOUT)
    if not value.isdecimal() or len(value) > 6:
        raise NbllmError(f"NBLLM_MPI_TIMEOUT is {value!r}; it must be a number of seconds up to 999999.")
    return int(value)


class Heartbeat:
    """Tells a rank that cannot be reached from one that is only busy. MPI would wait for both for ever.

    A thread, which runs while kernels do, calls `beat`, and each other rank's silence is timed.
    """

    def __init__(self, timeout: int, beat: Callable[[], None], others: Iterable[int]) -> None:
        self.timeout = timeout
        self._beat = beat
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
        """Stops timing a rank that has ended its part and sends no more."""
        self._silence.pop(rank, None)

    def silent_rank(self) -> int | None:
        """Returns a rank that has been silent too long. A waiting rank must call this often."""
        now = time.monotonic()
        gap = min(now - self._last_look, LONGEST_GAP)
        self._last_look = now
        for rank in self._silence:
            self._silence[rank] += gap
        return next((rank for rank, seconds in self._silence.items() if seconds > self.timeout), None)


#: The tags of the one message that each rank sends to each other, when its part of a job ends.
_ENDED = 1
_FAILED = 2
#: The tag of the heartbeats that come before it.
_ALIVE = 3
#: After so many seconds, a rank sleeps between polls.
SPIN_SECONDS = 0.05
POLL_INTERVAL = 2e-4
LONGEST_MESSAGE = 4000
ABORT_SECONDS = 5
#: MPI cannot cancel a collective, so its buffers must outlive the failure.
_abandoned: list[Any] = []
#: Why the process has given up MPI, if it has.
_losses: list[str] = []


def _give_up(reason: str) -> NoReturn:
    _losses.append(reason)
    set_abort_status(1)  # at the exit, MPI_Finalize would wait for the lost rank
    if hasattr(signal, "alarm"):  # and MPICH's abort waits for the launcher, which may be out of reach too
        atexit.register(signal.alarm, ABORT_SECONDS)
    raise LostRankError(reason)


def _raise_any_loss() -> None:
    if _losses:
        raise LostRankError(_losses[0])


def _described(error: BaseException) -> str:
    if hasattr(error, "format_message"):  # the command line's
        return str(error.format_message())
    if isinstance(error, NbllmError):
        return str(error)
    return "".join(traceback.format_exception(error)) if isinstance(error, Exception) else "It was stopped."


class MpiRanks(Ranks):
    def __init__(self) -> None:
        _raise_any_loss()
        # Without threads there are no heartbeats, and so no silence can be judged.
        timeout = timeout_seconds() if MPI.Query_thread() == MPI.THREAD_MULTIPLE else 0
        # Each job has its own communicator, so that what a failed one left unfinished cannot meet the next.
        self._world = MPI.COMM_WORLD.Dup()
        self.rank = self._world.rank
        self.size = self._world.size
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._endings: dict[int, str | None] = {}
        self._beats: list[MPI.Request] = []
        self._heartbeat: Heartbeat | None = None
        self._machine = MPI.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        gathered = self.gather((self._machine, cores, timeout))
        self._machines, all_cores, timeouts = zip(*gathered, strict=True)
        local = [rank for rank, machine in enumerate(self._machines) if machine == self._machine]
        self.local_rank = local.index(self.rank)
        self.local_size = len(local)
        self.core_sharers = sum(bool(cores & all_cores[rank]) for rank in local)
        self._heartbeat = Heartbeat(min(timeouts), self._beat, self._others)

    def _beat(self) -> None:
        with suppress(MPI.Exception):  # the main thread meets the same fault, and reports it
            self._beats = [beat for beat in self._beats if not beat.Test()]
            self._beats += [self._world.isend(None, rank, _ALIVE) for rank in self._others]

    def _listen(self) -> None:
        if self._heartbeat is None:  # the ranks are still meeting
            return
        status = MPI.Status()
        while message := self._world.improbe(status=status):
            content = message.recv()
            if status.tag == _ALIVE:
                self._heartbeat.heard(status.source)
            else:
                self._endings[status.source] = content
                self._heartbeat.forget(status.source)
        lost = self._heartbeat.silent_rank()
        if lost is not None:
            _give_up(
                f"Rank {self.rank}, on {self._machine}, has heard nothing from rank {lost}, on "
                f"{self._machines[lost]}, for {self._heartbeat.timeout} seconds. That machine or the link "
                "to it is probably down. NBLLM_MPI_TIMEOUT sets how many seconds to wait."
            )

    def _raise_any_failure(self) -> None:
        _raise_any_loss()
        if failures := [self._endings[rank] for rank in sorted(self._endings) if self._endings[rank]]:
            raise NbllmError(failures[0])

    def wait(self, request: MPI.Request) -> None:
        started = time.monotonic()
        try:
            while not request.Test():
                if time.monotonic() - started > SPIN_SECONDS:
                    self._listen()
                    self._raise_any_failure()
                    time.sleep(POLL_INTERVAL)
                elif hasattr(os, "sched_yield"):  # the awaited rank may need this core
                    os.sched_yield()
        except MPI.Exception as error:
            cause = str(error).splitlines()[0]
            _give_up(f"Rank {self.rank}, on {self._machine}, cannot reach the other ranks ({cause}).")
        finally:
            if request:
                _abandoned.append(request)

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            failure = f"Rank {self.rank}, on {self._machine}: {_described(error)[-LONGEST_MESSAGE:]}"
            is_own = not any(self._endings.values())
            self._end(failure if is_own else "")
            raise
        self._end("")
        self._raise_any_failure()
        self._world.Free()

    def _end(self, failure: str) -> None:
        assert self._heartbeat
        self._heartbeat.stop()  # messages keep their order, so none is left unread after the last
        if _losses:
            return
        sent = [self._world.isend(failure, rank, _FAILED if failure else _ENDED) for rank in self._others]
        try:
            while len(self._endings) < len(self._others) or not MPI.Request.Testall(sent + self._beats):
                self._listen()
                time.sleep(POLL_INTERVAL)
        except LostRankError:  # the job's own error, if it has one, is the one to report
            pass
        except BaseException:  # a second signal
            self._world.Abort(1)

    def gather[Value](self, value: Value) -> list[Value]:
        self._raise_any_failure()  # after a failure the ranks' collectives no longer match
        own = pickle.dumps(value)
        sizes = np.empty(self.size, np.int64)
        self.wait(self._world.Iallgather(np.array([len(own)], np.int64), sizes))
        received = np.empty(sizes.sum(), np.uint8)
        self.wait(self._world.Iallgatherv(own, [received, sizes]))
        self._listen()  # a rank that never has to wait would otherwise collect heartbeats without end
        return [pickle.loads(part.data) for part in np.split(received, np.cumsum(sizes)[:-1])]

    def broadcast(self, values: NDArray[Any]) -> None:
        """Overwrites an array with the first rank's."""
        self.wait(self._world.Ibcast(values))

    def collect(self, own: NDArray[Any], sizes: Sequence[int]) -> list[NDArray[Any]]:
        """Gives the first rank every rank's vector, and the others empty ones."""
        received = np.empty(sum(sizes) if self.is_first else 0, own.dtype)
        self.wait(self._world.Igatherv(own, [received, sizes] if self.is_first else None))
        return np.split(received, np.cumsum(sizes)[:-1])

    def start_summing(self, own_sum: NDArray[np.float32], rows: NDArray[np.float32]) -> MPI.Request:
        """Starts a reduce-scatter: each rank offers a row for every rank, and gets the sum of its own."""
        return self._world.Ireduce_scatter_block(rows, own_sum)

    def start_sharing(self, rows: NDArray[Any]) -> MPI.Request:
        """Starts an all-gather: each rank has filled its own row, and gets the others."""
        return self._world.Iallgather(MPI.IN_PLACE, rows)
