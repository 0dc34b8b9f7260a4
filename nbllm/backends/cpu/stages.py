"""Binds kernels to their arguments, as records that a team of threads runs without Python."""

import functools
import inspect
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from nbllm.backends.cpu.compiler import address_of, call_symbol, declare, subroutine, variant
from nbllm.backends.cpu.simd.primitives import INT64
from nbllm.backends.cpu.team import current_team, team_of
from nbllm.backends.signatures import signature_of
from nbllm.dtypes import Array
from nbllm.runtime.backend import InTurn, Launch

#: Ctrl-C waits for at most so many stages.
STAGES_IN_A_PIECE = 32


@dataclass(slots=True)
class Stage:
    record: bytes
    #: The record has only their addresses.
    arrays: Sequence[Array]
    #: Those that the kernel may write.
    written: Sequence[Array]
    #: The memory on which its effect depends, if it need not run again while that stays as it is.
    watched: Sequence[Array] = ()


class Stages:
    """A launch of some kernels, each after the one before. It runs on the team that calls it."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages

    def reusable_until_written(self, *arrays: Array) -> "Stages":
        return Stages([replace(stage, watched=arrays) for stage in self.stages])

    def __call__(self) -> None:
        Sealed(self.stages)()


class Sealed:
    """Stages that are ready to run many times. They can no longer be joined, and take far less memory."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        records = [stage.record for stage in _without_repeats(stages)]
        starts = range(0, len(records), STAGES_IN_A_PIECE)
        self._pieces = [b"".join(records[start : start + STAGES_IN_A_PIECE]) for start in starts]
        owners = (x if x.base is None else x.base for stage in stages for x in stage.arrays)
        self._owners = {id(owner): owner for owner in owners}

    def __call__(self) -> None:
        (current_team.get(None) or team_of(1)).run_stages(self._pieces)


def _is_overwritten(arrays: Sequence[Array], stages: Iterable[Stage]) -> bool:
    return any(np.may_share_memory(x, y) for stage in stages for x in stage.written for y in arrays)


def _without_repeats(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Leaves out a stage whose result is still there. So Q, K and V pack their input only once."""
    last_runs: dict[bytes, int] = {}
    for at, stage in enumerate(stages):
        since = last_runs.get(stage.record)
        if stage.watched:
            last_runs[stage.record] = at
        # Going backwards finds a writer soonest.
        if since is None or _is_overwritten(stage.watched, (stages[x] for x in range(at - 1, since, -1))):
            yield stage


def _flattened(launches: Iterable[Launch]) -> Iterator[Launch]:
    for launch in launches:
        yield from launch.launches if isinstance(launch, InTurn) else [launch]


def in_turn(launches: Iterable[Launch]) -> Launch:
    """Joins launches into one. Python then runs only for those that are not kernels."""
    joined: list[Launch] = []
    for are_stages, group in itertools.groupby(_flattened(launches), lambda x: isinstance(x, Stages)):
        members: list[Any] = list(group)
        if are_stages:
            members = [Stages([stage for each in members for stage in each.stages])]
        joined += members
    return joined[0] if len(joined) == 1 else InTurn(joined)


def sealed(launches: Iterable[Launch]) -> Launch:
    joined = _flattened([in_turn(launches)])
    return InTurn([Sealed(each.stages) if isinstance(each, Stages) else each for each in joined])


def _loaded(context: Any, build: ir.IRBuilder, kind: Any, words: Iterator[ir.Value]) -> ir.Value:
    """Makes an argument of the words that `kernel.bind` has written for it."""
    if isinstance(kind, types.Float):
        return build.fptrunc(build.bitcast(next(words), ir.DoubleType()), ir.FloatType())
    if not isinstance(kind, types.Array):
        return context.cast(build, next(words), types.int64, kind)
    array = context.make_array(kind)(context, build)
    data = build.inttoptr(next(words), array.data.type)
    shape = [next(words) for _ in range(kind.ndim)]
    strides = [next(words) for _ in range(kind.ndim)]
    populate_array(array, data, shape, strides, INT64(kind.dtype.bitwidth // 8), None)
    return array._getvalue()


def _format(kind: Any) -> str:
    if isinstance(kind, types.Array):
        return "q" * (1 + 2 * int(kind.ndim))
    if isinstance(kind, types.Float):
        return "d"
    return "?7x" if isinstance(kind, types.Boolean) else "q"


# Each variant of `_enter` has its own value of this.
call_kernel: Any = None


def _enter(arguments: int, first: int, stop: int, worker: int) -> None:
    call_kernel(arguments, first, stop, worker)


class kernel:
    """A function that does some of a stage's tasks, on one thread.

    Its first parameter is `tasks: range`. A second that is named `worker` gets the thread's number, by which
    it finds its own scratch space. `bind` gives the others.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = subroutine(function)
        self._takes_worker = "worker" in inspect.signature(function).parameters
        self._kinds = signature_of(function)[1 + self._takes_worker :]
        self._elements = [np.dtype(x.dtype.name) if isinstance(x, types.Array) else None for x in self._kinds]
        self._record = struct.Struct("=qqq" + "".join(map(_format, self._kinds)))

    def _emit_call(self, context: Any, build: ir.IRBuilder, _: Any, values: Any) -> ir.Value:
        address, first, stop, worker = values
        start = build.inttoptr(address, INT64.as_pointer())
        words = (build.load(build.gep(start, [INT64(at)])) for at in itertools.count())
        tasks = cgutils.make_anonymous_struct(build, [first, stop, INT64(1)])
        given = [_loaded(context, build, kind, words) for kind in self._kinds]
        return call_symbol(self._function, context, build, [tasks, *[worker] * self._takes_worker, *given])

    @functools.cached_property
    def _entry(self) -> int:
        """Compiles the kernel, or loads it from the cache."""

        def key() -> None:
            """Numba knows a function by its identity."""

        address_of(self._function)
        declare(key, types.void(*signature_of(_enter)), self._emit_call)
        name = f"{self._function.__module__.rpartition('.')[2]}_{self._function.__name__}"
        return address_of(variant(_enter, name, call_kernel=key))

    def bind(self, *arguments: Any, tasks: int | None = None) -> Stages:
        """Fixes the arguments. By default there is a task for each row of the first."""
        words = []
        arrays = []
        written = []
        for value, kind, element in zip(arguments, self._kinds, self._elements, strict=True):
            if element is None:
                words.append(value)
                continue
            flags = value.flags
            fits = value.dtype == element and value.ndim == kind.ndim
            if not (fits and flags.writeable >= kind.mutable and flags.c_contiguous >= kind.is_c_contig):
                raise TypeError(f"{self._function.__name__} needs {kind}, not {value.dtype} {value.shape}")
            words += value.ctypes.data, *value.shape, *value.strides
            arrays.append(value)
            if kind.mutable:
                written.append(value)
        count = len(arguments[0]) if tasks is None else tasks
        record = self._record.pack(self._entry, count, self._record.size, *words)
        return Stages([Stage(record, arrays, written)])
