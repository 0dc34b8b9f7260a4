"""A model of how a team would run a step on any number of cores, from the times of single lots of tasks.

It follows the team's rule for claims, and charges for every claim and every barrier. It knows nothing of
shared caches, memory bandwidth or clock speeds.
"""

import ctypes
import struct
import time

import numba
import numpy as np

from nbllm.backends.cpu.team import ARGUMENTS, CLAIMED_PART, LOTS_PER_THREAD, Team

#: ggml's barriers take 2 to 3 µs on many cores. A claim is a cache line's trip between two cores.
BARRIER_SECONDS = 3e-6
CLAIM_SECONDS = 1e-7
ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


@numba.njit
def stage_seconds(lots, speeds):
    """The time until the last of the lots is done, by threads of those relative speeds."""
    threads = len(speeds)
    fronts = np.arange(threads) * len(lots) // threads
    backs = np.arange(1, threads + 1) * len(lots) // threads
    clocks = np.zeros(threads)
    turns = np.zeros(threads, np.int64)
    left = len(lots)
    while left:
        thread = clocks.argmin()
        owner = (thread + turns[thread]) % threads
        count = -(-(backs[owner] - fronts[owner]) // CLAIMED_PART)
        if count == 0:
            turns[thread] += 1
        elif owner == thread:
            clocks[thread] += lots[fronts[owner] : fronts[owner] + count].sum() / speeds[thread]
            fronts[owner] += count
        else:
            clocks[thread] += lots[backs[owner] - count : backs[owner]].sum() / speeds[thread]
            backs[owner] -= count
        clocks[thread] += CLAIM_SECONDS
        left -= count
    return clocks.max() + BARRIER_SECONDS


def _timed(entry, arguments, bounds):
    seconds = []
    for first, stop in bounds:
        started = time.perf_counter()
        entry(arguments, first, stop, 0)
        ended = time.perf_counter()
        seconds.append(ended - started)
    return np.array(seconds)


class TimingTeam(Team):
    """Runs every stage on one thread, in the lots that a team of `threads` would claim, and times each."""

    def __init__(self, threads):
        super().__init__(1)
        self._threads = threads
        #: Each stage's kernel, by the address of its entry, and the seconds of its lots.
        self.stages = []
        self.seconds_inside = 0.0
        self._call_seconds = 0.0

    def run_stages(self, pieces):
        started = time.perf_counter()
        for piece in pieces:
            at = 0
            while at < len(piece):
                entry, tasks, length = struct.unpack_from("=qqq", piece, at)
                if tasks:
                    self._run_stage(entry, tasks, ctypes.cast(piece, ctypes.c_void_p).value + at + ARGUMENTS)
                at += length
        self.seconds_inside += time.perf_counter() - started

    def _run_stage(self, address, tasks, arguments):
        entry = ENTRY(address)
        count = min(tasks, LOTS_PER_THREAD * self._threads)
        if not self._call_seconds and tasks > 1:  # a call with no task costs only Python's overhead
            self._call_seconds = np.median(_timed(entry, arguments, [(1, 1)] * 1000))
        bounds = [(tasks * lot // count, tasks * (lot + 1) // count) for lot in range(count)]
        self.stages.append((address, np.maximum(0, _timed(entry, arguments, bounds) - self._call_seconds)))


def typical_stages(teams):
    """Gives each lot its median time over the same step of several teams, which drops interruptions."""
    for same in zip(*(team.stages for team in teams), strict=True):
        yield same[0][0], np.median([lots for _, lots in same], axis=0)


def modelled_seconds(lots, speeds):
    return stage_seconds(lots, np.float64(speeds)) if len(lots) > 1 else lots[0] / min(speeds)
