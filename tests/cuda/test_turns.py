import threading

import pytest

from nbllm.backends.cuda.driver.simulator import Meeting, Turns


def run_three(work):
    turns, meeting = Turns(), Meeting(3)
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
