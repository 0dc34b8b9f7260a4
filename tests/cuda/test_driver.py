"""The order that a captured split must keep, and the turns that the simulator's threads take."""

import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbllm.backends.cuda.driver.commands import Copy, dependencies
from nbllm.backends.cuda.driver.simulator import Meeting, Turns

spans = st.lists(
    st.builds(lambda at, size: range(at, at + size), st.integers(0, 30), st.integers(0, 6)), max_size=3
)


def conflict(a, b):
    pairs = [
        (x, y) for one, other in ((a, b), (b, a)) for x in one.writes for y in other.reads + other.writes
    ]
    return any(set(x) & set(y) for x, y in pairs)


@given(st.lists(st.builds(SimpleNamespace, reads=spans, writes=spans), max_size=15))
def test_a_command_waits_for_all_that_it_conflicts_with_and_for_nothing_else(commands):
    ancestors = []
    for number, direct in enumerate(dependencies(commands)):
        implied = set().union(*(ancestors[at] for at in direct))
        conflicts = {at for at in range(number) if conflict(commands[at], commands[number])}
        assert sorted(direct) == sorted(conflicts - implied)
        ancestors.append(implied | conflicts)


def test_a_copy_to_the_host_does_not_hold_up_the_work_that_follows_it():
    first, second = (
        SimpleNamespace(reads=[range(at, at + 8)], writes=[range(at + 8, at + 16)]) for at in (0, 8)
    )
    assert dependencies([first, Copy(None, 100, 8, 8), second]) == [[], [0], [0]]


def run_three(work):
    turns = Turns()
    meeting = Meeting(3)
    targets = [turns.taking(lambda at=at: work(at, lambda: turns.wait_at(meeting))) for at in range(3)]
    turns.run([threading.Thread(target=target) for target in targets])


def test_all_arrive_before_any_goes_on_and_the_order_changes():
    order = []

    def work(at, wait):
        for _ in range(3):
            order.append(at)
            wait()

    run_three(work)
    assert order == [0, 1, 2, 2, 1, 0, 0, 1, 2]


@pytest.mark.parametrize("odd_one", range(3))
def test_an_error_in_one_thread_ends_all(odd_one):
    with pytest.raises(ZeroDivisionError):
        run_three(lambda at, wait: (wait(), 1 / (at - odd_one), wait()))


@pytest.mark.parametrize("odd_one", range(3))
def test_a_barrier_that_one_thread_skips_is_an_error(odd_one):
    with pytest.raises(RuntimeError, match="never reach"):
        run_three(lambda at, wait: at == odd_one or wait())
