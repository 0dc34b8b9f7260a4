"""The collective operations of a job's ranks, here for a single process, so jobs need no second path."""

import contextvars
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nbllm import host
from nbllm.errors import Cancel, NbllmError


class Ranks:
    """The processes that share a job. Every rank must call the same methods in the same order."""

    rank = 0
    size = 1
    #: This rank's place among the ranks of its machine, and their number.
    local_rank = 0
    local_size = 1
    #: The number of ranks that may use this rank's cores, itself included.
    core_sharers = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def default_threads(self) -> int:
        return max(1, host.default_threads() // self.core_sharers)

    def gather[Value](self, value: Value) -> list[Value]:
        """Returns every rank's value, in the order of the ranks."""
        return [value]

    def agreed[Value](self, value: Value) -> Value:
        """Returns the first rank's value, so that all agree on what depends on a clock."""
        return self.gather(value)[0]

    def on_first[Value](self, work: Callable[[], Value]) -> Value:
        """Runs the work on the first rank alone, and gives every rank its result or its error."""
        outcome: Any = None
        if self.is_first:
            try:
                with alone():
                    outcome = work()
            except NbllmError as error:
                outcome = error
        shared = self.agreed(outcome)
        if isinstance(shared, NbllmError):
            raise shared
        return shared  # type: ignore[no-any-return]

    def on_each[Value](self, work: Callable[[], Value]) -> list[Value]:
        """Runs the work on every rank, and gives each all the results, or the first error."""
        outcome: Any
        try:
            outcome = work()
        except NbllmError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for each in outcomes:
            if isinstance(each, NbllmError):
                raise each
        return outcomes

    def cancellable[Value](self, callback: Callable[[Value], object] | None) -> Callable[[Value], None]:
        """Wraps a callback so that `Cancel` on any rank is raised on all."""

        def call(value: Value) -> None:
            try:
                if callback:
                    callback(value)
            except Cancel:
                self.gather(True)
                raise
            if any(self.gather(False)):
                raise Cancel

        return call

    def require_same(self, facts: Callable[[], Mapping[str, object]]) -> None:
        """Refuses ranks whose facts differ, naming the keys. A single process does not compute them."""
        first, *others = self.gather(dict(facts()) if self.size > 1 else {})
        for rank, theirs in enumerate(others, 1):
            if differing := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                raise NbllmError(
                    f"Rank {rank} differs from rank 0 in {', '.join(differing[:3])}. "
                    "The ranks share one job, so give them the same command and files. "
                    "With NBLLM_MPI=0, each runs a job of its own."
                )


_CURRENT = contextvars.ContextVar("ranks", default=Ranks())  # noqa: B039  (it has no state)
current = _CURRENT.get


@contextmanager
def as_current(ranks: Ranks) -> Iterator[Ranks]:
    token = _CURRENT.set(ranks)
    try:
        yield ranks
    finally:
        _CURRENT.reset(token)


def alone() -> AbstractContextManager[Ranks]:
    """Makes a context in which one rank works as if there were no others."""
    return as_current(Ranks())
