"""Processes that take one step each in turn. A shared machine's speed changes within seconds."""

import itertools
import os
import statistics
import subprocess
import sys
import time

from tests.support import ROOT

IN_TURNS = "NBLLM_BENCHMARK_IN_TURNS"


def end_step():
    """In such a process: waits for its next turn."""
    if IN_TURNS in os.environ:
        print(IN_TURNS, flush=True)
        if not sys.stdin.readline():
            os._exit(0)


def median_step(clock):
    """In seconds, from the times at which the steps ended. That leaves out the first, a warm-up."""
    return statistics.median(b - a for a, b in itertools.pairwise(clock))


def in_turns(processes, module, arguments, tokens, **environment):
    """Starts a process and waits out its first step. Each call of the result gives one more step's speed."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    options = {"cwd": ROOT, "env": os.environ | environment | {IN_TURNS: "1"}, "text": True}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
    processes.enter_context(process)

    def wait():
        assert any(line.strip() == IN_TURNS for line in process.stdout), f"{command} has ended"

    def step():
        start = time.perf_counter()
        print(file=process.stdin, flush=True)
        wait()
        return tokens / (time.perf_counter() - start)

    wait()
    return step


def alternate(benchmark, contestants, rounds):
    """Each contestant's speed in every round. Every other round goes backwards, which cancels a drift."""
    speeds, order = {name: [] for name in contestants}, list(contestants)

    def one_round():
        for name in order:
            speeds[name].append(contestants[name]())
        order.reverse()

    benchmark.pedantic(one_round, rounds=rounds)
    benchmark.extra_info.update(speeds)
    return speeds


def spread(values, digits):
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def speedup(ours, theirs):
    """The quotient of the median speeds, and the quartiles of the single rounds' ratios."""
    low, _, high = statistics.quantiles(ratios(ours, theirs), method="inclusive")
    return f"{statistics.median(ours) / statistics.median(theirs):.2f} ({low:.2f}-{high:.2f})"
