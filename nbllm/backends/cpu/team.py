"""The threads that run kernels. They stay awake through a step, and sleep between steps.

A stage is one kernel with its arguments and a number of tasks. It ends when its tasks are done, whoever did
them, and the thread that ends it posts the next. So no thread waits for another that is asleep, slow to wake
or without a core, and the caller alone could do everything.

Each thread takes its even share of the tasks from the front, and then what is left of the others' from the
back. No result may depend on who does a task.
"""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from contextvars import ContextVar

import numpy as np
from llvmlite import ir
from numba import types

from nbllm.backends.cpu.compiler import address_of, by_address, inline, subroutine
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.simd.primitives import INT32, INT64, call_llvm, primitive
from nbllm.backends.cpu.target import IS_X86
from nbllm.runtime.backend import CPU, Launch

#: A stage's record begins with these words, by their byte offsets. The kernel's arguments follow.
ENTRY, TASKS, LENGTH, ARGUMENTS = range(0, 32, 8)
#: Tasks are claimed in lots, and a thread's share has at most so many.
LOTS_PER_THREAD = 32
#: A claim takes this part of what is left in a share, so the early claims are few and the late ones small.
CLAIMED_PART = 3

# The words that a team shares, by their byte offsets. Those that different threads write lie apart.
APART = 128
POSTED, RECORD, END, THREADS, YIELD, DISMISSED = range(0, 48, 8)
DONE = APART
CLAIMS = 2 * APART
#: POSTED and each claim hold a stage's serial number above so many bits, so claims need no clearing.
#: Below it, POSTED has the stage's lots, and a claim has a byte each for those taken from the back and front.
SERIAL_SHIFT = 16
LOW_BITS = (1 << SERIAL_SHIFT) - 1

#: A waiting thread spins for some tens of microseconds. Then it offers its core to others between looks, and
#: after some milliseconds a helper goes to sleep.
SPINS = 1000
LOOKS = 10_000


def _word(build: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return build.inttoptr(address, INT64.as_pointer())


@primitive(types.int64)
def _read(build: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return build.load_atomic(_word(build, address), "acquire", 8)


@primitive(types.void)
def _write(build: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    build.store_atomic(value, _word(build, address), "release", 8)


@primitive(types.int64)
def _add(build: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Adds to a word, and gives its new value."""
    return build.add(build.atomic_rmw("add", _word(build, address), amount, "acq_rel"), amount)


@primitive(types.boolean)
def _replace(build: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return build.extract_value(build.cmpxchg(_word(build, address), old, new, "acq_rel", "acquire"), 1)


@primitive(types.void)
def _pause(build: ir.IRBuilder) -> None:
    if IS_X86:
        call_llvm(build, "llvm.x86.sse2.pause", ir.VoidType())
    else:  # Arm's own hint takes no time on most cores
        call_llvm(build, "llvm.aarch64.isb", ir.VoidType(), INT32(15))


def _entry(arguments: int, first: int, stop: int, worker: int) -> None:
    """Every kernel has an entry with this signature, which does the tasks first … stop."""


def _without_arguments() -> None:
    """The system's function that offers a core to other threads has this signature."""


call_entry = by_address(_entry)
call_yield = by_address(_without_arguments)


@subroutine
def _post(team: int, record: int, worker: int) -> None:
    """Does the stages that have nothing to share, and posts the next. A stage of no lots marks the end."""
    threads = _read(team + THREADS)
    lots = 0
    while record < _read(team + END):
        tasks = _read(record + TASKS)
        if tasks > 1 and threads > 1:
            lots = min(tasks, LOTS_PER_THREAD * threads)
            break
        if tasks:
            call_entry(_read(record + ENTRY), record + ARGUMENTS, 0, tasks, worker)
        record += _read(record + LENGTH)
    _write(team + RECORD, record)
    _write(team + DONE, 0)
    _write(team + POSTED, (_read(team + POSTED) | LOW_BITS) + 1 + lots)


@inline
def _claim(team: int, posted: int, owner: int, is_own: bool) -> tuple[int, int]:
    """Takes some lots of one share, and gives their bounds. They are equal if none is left."""
    start, stop = share(posted & LOW_BITS, 1, owner, _read(team + THREADS))
    place = team + CLAIMS + owner * APART
    while True:
        seen = _read(place)
        claim = max(seen, posted & ~LOW_BITS)
        front = start + (claim & 255)
        back = stop - (claim >> 8 & 255)
        if claim >> SERIAL_SHIFT != posted >> SERIAL_SHIFT or front >= back:
            return 0, 0
        count = (back - front + CLAIMED_PART - 1) // CLAIMED_PART
        if _replace(place, seen, claim + (count if is_own else count << 8)):
            return (front, front + count) if is_own else (back - count, back)


@subroutine
def _take_part(team: int, posted: int, worker: int) -> None:
    threads = _read(team + THREADS)
    lots = posted & LOW_BITS
    for turn in range(threads):
        done = record = 0
        while True:
            first, stop = _claim(team, posted, (worker + turn) % threads, turn == 0)
            if first == stop:
                break
            record = _read(team + RECORD)  # only a claim keeps the stage, and so its record, from ending
            tasks = _read(record + TASKS)
            first_task = tasks * first // lots
            call_entry(_read(record + ENTRY), record + ARGUMENTS, first_task, tasks * stop // lots, worker)
            done += stop - first
        if done and _add(team + DONE, done) == lots:
            _post(team, record + _read(record + LENGTH), worker)
        if _read(team + POSTED) != posted:
            break


@subroutine
def _wait_for_next(team: int, posted: int) -> bool:
    """Says whether another stage came soon."""
    for look in range(LOOKS):
        if _read(team + POSTED) != posted:
            return True
        if look < SPINS:
            _pause()
        else:
            call_yield(_read(team + YIELD))
    return False


@subroutine
def _lead(team: int, records: int, length: int) -> None:
    _write(team + END, records + length)
    _post(team, records, 0)
    posted = _read(team + POSTED)
    while posted & LOW_BITS:
        _take_part(team, posted, 0)
        _wait_for_next(team, posted)
        posted = _read(team + POSTED)


@subroutine
def _help(team: int, worker: int) -> None:
    while not _read(team + DISMISSED):
        posted = _read(team + POSTED)
        if posted & LOW_BITS:
            _take_part(team, posted, worker)
        if not _wait_for_next(team, posted):
            break


def _address_of_yield() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


class Team:
    """The calling thread and its helpers. Jobs that share a team take turns."""

    def __init__(self, threads: int) -> None:
        self._words = CPU.allocate(CLAIMS + threads * APART).view(np.int64)
        self._words[THREADS // 8] = threads
        self._words[YIELD // 8] = _address_of_yield()
        self._address = self._words.ctypes.data
        # ctypes lets go of the GIL during a call.
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(
            address_of(_lead)
        )
        self._help = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(address_of(_help))
        self._turn = threading.RLock()
        self._has_work = threading.Event()
        self._helpers = [
            threading.Thread(target=self._serve, args=[worker], name=f"nbllm-{worker}", daemon=True)
            for worker in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _serve(self, worker: int) -> None:
        while not self._words[DISMISSED // 8]:
            self._has_work.wait()
            self._help(self._address, worker)

    def run(self, launches: Sequence[Launch]) -> None:
        with self._turn:
            outer = current_team.set(self)
            try:
                for launch in launches:
                    launch()
            finally:
                current_team.reset(outer)

    def run_stages(self, pieces: Sequence[bytes]) -> None:
        """Each piece is the records of some stages. Python handles signals between pieces."""
        with self._turn:
            self._has_work.set()
            try:
                for records in pieces:
                    self._lead(self._address, records, len(records))
            finally:
                self._has_work.clear()

    def dismiss(self) -> None:
        """Ends the helpers. The team still works, on the calling thread."""
        self._words[DISMISSED // 8] = 1
        for helper in self._helpers:
            while helper.is_alive():  # a job in another thread may clear the event
                self._has_work.set()
                helper.join(0.1)


current_team: ContextVar[Team] = ContextVar("current_team")
_teams: dict[int, Team] = {}


def team_of(threads: int) -> Team:
    if threads not in _teams:
        team = Team(threads)
        if _teams.setdefault(threads, team) is not team:  # another thread was quicker
            team.dismiss()
    return _teams[threads]


@atexit.register
def _dismiss_all() -> None:
    """A helper must not run the compiled code while Python frees it."""
    for team in _teams.values():
        team.dismiss()


if hasattr(os, "register_at_fork"):  # a child has none of the helpers
    os.register_at_fork(after_in_child=_teams.clear)
