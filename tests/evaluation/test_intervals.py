import numpy as np
import pytest

from nbllm.evaluation.intervals import Change, mean_with_interval, wilson_interval
from nbllm.inference.scoring import UnitLosses
from tests.peers.tools import import_peer


@pytest.mark.parametrize("units", [4, 5, 12, 300])
def test_units_of_one_size_give_scipys_paired_t_interval(units):
    stats, (before, after) = import_peer("scipy.stats"), np.random.default_rng(0).normal(30, 2, (2, units))
    change = Change.between(*(UnitLosses(list(sums), [10] * units) for sums in (before, after)))
    expected = stats.ttest_rel(after / 10, before / 10).confidence_interval()
    assert np.log(change.interval) == pytest.approx(list(expected), rel=2e-3)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 7), (170, 400), (9, 9)])
def test_wilsons_interval_is_scipys(hits, count):
    expected = import_peer("scipy.stats").binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(hits, count) == pytest.approx(list(expected), abs=1e-12)


def test_the_interval_covers_the_truth_though_a_samples_tokens_move_together():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        counts = random.integers(5, 200, 20)
        sums = counts * random.normal(0.1, 0.3, 20) + random.normal(0, np.sqrt(counts))
        low, high = mean_with_interval(sums, counts)[1]
        covered.append(low < 0.1 < high)
    assert 0.93 < np.mean(covered) < 0.97


@pytest.mark.parametrize("counts", [[9], [9, 9, 9], [500, 2, 2, 2, 2, 2]], ids=str)
def test_too_few_units_give_no_interval_and_no_verdict(counts):
    change = Change.between(UnitLosses([3.0 * x for x in counts], counts), UnitLosses(counts, counts))
    assert (change.interval, change.verdict) == (None, "unclear")
    assert change.perplexity_ratio == pytest.approx(np.exp(-2))
