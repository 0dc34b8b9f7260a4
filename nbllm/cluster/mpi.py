"""Ranks over mpi4py.

No call blocks inside MPI. A rank polls instead, so it handles signals, hears of another's failure, and
sleeps during a long wait.
"""

import os
import pickle
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from nbllm.cluster.ranks import Ranks, Value
from nbllm.errors import NbllmError

#: The tags of the one message that each rank sends to each other, when its part of a job ends.
_ENDED, _FAILED = 1, 2
#: After so many seconds, a rank sleeps between polls.
PATIENCE, NAP = 0.05, 2e-4
LONGEST_MESSAGE = 4000
#: MPI cannot cancel a collective, so its buffers must outlive the failure.
_abandoned: list[Any] = []


def _described(error: BaseException) -> str:
    if hasattr(error, "format_message"):  # the command line's
        return str(error.format_message())
    if isinstance(error, NbllmError):
        return str(error)
    return "".join(traceback.format_exception(error)) if isinstance(error, Exception) else "It was stopped."


class MpiRanks(Ranks):
    def __init__(self) -> None:
        # A job's own, so that what a failed one left unfinished cannot meet the next.
        self._world = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self._endings: dict[int, str | None] = {}
        self._machine = MPI.Get_processor_name()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        everyone = self.gather((self._machine, cores))
        local = {rank: theirs for rank, (machine, theirs) in enumerate(everyone) if machine == self._machine}
        self.local_rank, self.local_size = list(local).index(self.rank), len(local)
        self.core_sharers = sum(bool(cores & theirs) for theirs in local.values())

    def _listen(self, tag: int) -> None:
        status = MPI.Status()
        while message := self._world.improbe(tag=tag, status=status):
            self._endings[status.source] = message.recv()

    def _raise_any_failure(self) -> None:
        if failures := [self._endings[rank] for rank in sorted(self._endings) if self._endings[rank]]:
            raise NbllmError(failures[0])

    def wait(self, request: MPI.Request) -> None:
        started = time.monotonic()
        try:
            while not request.Test():
                if time.monotonic() - started > PATIENCE:
                    self._listen(_FAILED)
                    self._raise_any_failure()
                    time.sleep(NAP)
                elif hasattr(os, "sched_yield"):  # the awaited rank may need this core
                    os.sched_yield()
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
        others = [rank for rank in range(self.size) if rank != self.rank]
        sent = [self._world.isend(failure, rank, _FAILED if failure else _ENDED) for rank in others]
        try:
            while len(self._endings) < len(others) or not MPI.Request.Testall(sent):
                self._listen(MPI.ANY_TAG)
                time.sleep(NAP)
        except BaseException:  # a second signal
            self._world.Abort(1)

    def gather(self, value: Value) -> list[Value]:
        self._raise_any_failure()  # after which the ranks' collectives no longer match
        own, sizes = pickle.dumps(value), np.empty(self.size, np.int64)
        self.wait(self._world.Iallgather(np.array([len(own)], np.int64), sizes))
        received = np.empty(sizes.sum(), np.uint8)
        self.wait(self._world.Iallgatherv(own, [received, sizes]))
        return [pickle.loads(part.data) for part in np.split(received, np.cumsum(sizes)[:-1])]

    def broadcast(self, values: NDArray[Any]) -> None:
        """Overwrites them with the first rank's."""
        self.wait(self._world.Ibcast(values))

    def collect(self, own: NDArray[Any], sizes: Sequence[int]) -> list[NDArray[Any]]:
        """Gives the first rank every rank's vector, and the others empty ones."""
        received = np.empty(sum(sizes) * self.is_first, own.dtype)
        self.wait(self._world.Igatherv(own, [received, sizes] if self.is_first else None))
        return np.split(received, np.cumsum(sizes)[:-1])

    def start_summing(self, own_sum: NDArray[np.float32], rows: NDArray[np.float32]) -> MPI.Request:
        """Each rank offers a row for every rank, and gets the sum of those that are meant for it."""
        return self._world.Ireduce_scatter_block(rows, own_sum)

    def start_sharing(self, rows: NDArray[Any]) -> MPI.Request:
        """Each rank has filled its own row, and gets the others."""
        return self._world.Iallgather(MPI.IN_PLACE, rows)
