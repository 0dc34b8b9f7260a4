"""The threads that run kernels, and the stages that they run."""

import os
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from nbllm.backends.cpu import stages
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.tile import zero
from nbllm.backends.cpu.ops.rows import copy
from nbllm.backends.cpu.stages import in_turn, sealed
from nbllm.backends.cpu.team import Team, team_of
from nbllm.dtypes import DType, from_float32
from tests.backends.rounded import normal, poisoned_scratch
from tests.support import ROOT, run


def counting(rows, rounds):
    """Each stage adds one to what the one before has left, so no task may be lost, repeated or early."""
    counts = np.zeros((2, rows, 16), np.float32)
    ones = np.ones((rows, 16), np.float32)
    there = copy.bind(counts[1], counts[0, ::-1], ones, 1.0, True)
    back = copy.bind(counts[0], ones, counts[1], 1.0, True)
    once_more = copy.bind(counts[0], ones, counts[0], 1.0, True)
    return counts[0], sealed([there, back, once_more] * rounds)


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("rows", [0, 1, 2, 7, 1000])
def test_every_task_runs_once_and_after_the_stage_before(threads, rows):
    counts, launch = counting(rows, 1000)
    team_of(threads).run([launch])
    assert (counts == 3000).all()


def test_the_caller_alone_does_the_work_of_helpers_that_never_come():
    team = Team(4)
    team.dismiss()
    counts, launch = counting(100, 10)
    team.run([launch])
    assert (counts == 30).all()


def test_jobs_in_several_threads_share_a_team():
    jobs = [counting(50, 20) for _ in range(3)]
    threads = [threading.Thread(target=lambda x=x: [team_of(2).run([x]) for _ in range(50)]) for _, x in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((counts == 3000).all() for counts, _ in jobs)


def test_helpers_fall_asleep_after_a_run():
    team = Team(3)
    team.run([counting(100, 10)[1]])
    helpers = [each.ident for each in team._helpers]

    def are_asleep():
        return all(sys._current_frames()[helper].f_code.co_name == "wait" for helper in helpers)

    assert any(are_asleep() or time.sleep(0.05) for _ in range(6000))
    team.dismiss()


@pytest.mark.skipif(os.name != "posix", reason="it needs a timer's signal")
def test_a_signal_stops_a_run_between_stages_and_the_team_goes_on():
    counts, launch = counting(20_000, 3000)

    def interrupt(*_):
        if counts[0, 0]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            team_of(2).run([launch])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert 0 < counts.min() == counts.max() < 9000
    team_of(2).run([zero.bind(counts)])
    assert not counts.any()


FORKING = """
import os, sys, threading
from nbllm.backends.cpu.team import team_of
from tests.backends.test_team import counting

def keep_busy():
    while is_busy:
        team_of(2).run([launch])

is_busy = True
launch = counting(100, 100)[1]
team_of(2).run([launch])
busy = threading.Thread(target=keep_busy)
busy.start()
if os.fork() == 0:
    counts, launch = counting(100, 10)
    team_of(2).run([launch])
    sys.exit(int(counts.min()) + threading.active_count())
print(os.waitstatus_to_exitcode(os.wait()[1]))
is_busy = False
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only there is fork safe in a process with threads")
def test_a_child_that_is_forked_during_a_run_gets_a_team_of_its_own():
    assert run(sys.executable, "-c", FORKING, cwd=ROOT).strip() == "32"


def test_an_array_of_the_wrong_kind_is_refused():
    frozen = np.zeros((2, 2), np.float32)
    frozen.flags.writeable = False
    for wrong in np.zeros((2, 2)), np.zeros(2, np.float32), frozen:
        with pytest.raises(TypeError, match="zero needs"):
            zero.bind(wrong)


@pytest.mark.parametrize("changes_x", [False, True])
def test_products_of_one_input_pack_it_once_unless_it_changes(changes_x):
    x = normal(40, 4096)
    weight = from_float32(normal(2048, 4096), DType.Q8_0)
    y = np.zeros((2, 40, 2048), np.float32)
    scratch = poisoned_scratch(1)
    first, second = (bind_matmul(each, x, weight, scratch, DType.Q8_0, True, None, "int8") for each in y)
    joined = in_turn([first, copy.bind(x if changes_x else x.copy(), x, x, 2.0, False), second])
    joined()
    np.testing.assert_array_equal(y[1], y[0] * (2 if changes_x else 1))
    packings = sum(bool(stage.watched) for stage in second.stages)
    left_out = len(joined.stages) - len(list(stages._without_repeats(joined.stages)))
    assert left_out == (0 if changes_x else packings) < len(second.stages)
