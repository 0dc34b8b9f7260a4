"""Changes with their 95% confidence intervals.

Neighbouring tokens are not independent, so windows and samples are the units.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nbllm.dtypes import Array
from nbllm.inference.scoring import UnitLosses, perplexity_of

type Verdict = Literal["better", "worse", "unclear"]
type Interval = tuple[float, float]

#: With fewer, the spread among the units is itself little more than a guess.
LEAST_UNITS = 4
_Z = statistics.NormalDist().inv_cdf(0.975)


def student_quantile(freedom: float) -> float:
    """Gives the 97.5% quantile, by the Cornish–Fisher series: within 0.2% from 2.5 degrees of freedom up."""
    terms = [
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    ]
    return sum(term / freedom**power for power, term in enumerate(terms))


def mean_with_interval(sums: Array, counts: Array) -> tuple[float, Interval | None]:
    """Σ sums / Σ counts, from each unit's sum and count. There is no interval if the units are too few."""
    mean = float(sums.sum() / counts.sum())
    shares = counts / counts.sum()
    units = 1 / float(shares @ shares)  # a unit that is much shorter than the others hardly counts
    if round(units) < LEAST_UNITS:
        return mean, None
    variance = float(((sums - mean * counts) ** 2).sum()) / float(counts.sum()) ** 2 * units / (units - 1)
    margin = student_quantile(units - 1) * math.sqrt(variance)
    return mean, (mean - margin, mean + margin)


def wilson_interval(hits: float, count: int) -> Interval:
    middle = hits + _Z**2 / 2
    share = hits * (count - hits) / count
    margin = _Z * math.sqrt(share + _Z**2 / 4)
    return max(0.0, (middle - margin) / (count + _Z**2)), min(1.0, (middle + margin) / (count + _Z**2))


def mean_score(scores: Sequence[float]) -> tuple[float, Interval | None]:
    """Gives the mean, with Wilson's interval if each score is right or wrong, and otherwise Student's."""
    if set(scores) <= {0, 1}:
        return statistics.fmean(scores), wilson_interval(int(sum(scores)), len(scores))
    return mean_with_interval(np.array(scores), np.ones(len(scores)))


def _difference_of_counts(gained: int, lost: int, count: int) -> Interval:
    """Bonett and Price's interval. One more row of each kind keeps it open when all rows change alike."""
    up = (gained + 1) / (count + 2)
    down = (lost + 1) / (count + 2)
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)


def paired_difference(
    before: Sequence[float], after: Sequence[float]
) -> tuple[float, Interval | None, Verdict]:
    """Compares two lists of scores, of which higher ones are better."""
    difference, interval = mean_with_interval(np.subtract(after, before), np.ones(len(after)))
    if interval and {*before, *after} <= {0, 1}:
        changes = np.subtract(after, before)
        interval = _difference_of_counts(int((changes > 0).sum()), int((changes < 0).sum()), len(changes))
    low, high = interval or (0, 0)
    return difference, interval, "better" if low > 0 else "worse" if high < 0 else "unclear"


@dataclass(frozen=True, kw_only=True)
class Change:
    """One model's perplexity against another's, on the same tokens."""

    loss_before: float
    loss: float
    perplexity_before: float
    perplexity: float
    #: Below 1 is better.
    perplexity_ratio: float
    #: The ratio's 95% confidence interval, or None if there are too few windows or samples to tell.
    interval: Interval | None
    #: "unclear" unless the interval lies wholly on one side of 1.
    verdict: Verdict
    #: The windows or samples, and the tokens in them.
    units: int
    tokens: int

    @classmethod
    def between(cls, before: UnitLosses, after: UnitLosses) -> "Change":
        mean, interval = mean_with_interval(np.subtract(after.sums, before.sums), np.array(after.counts))
        low, high = interval or (0, 0)
        return cls(
            loss_before=before.loss,
            loss=after.loss,
            perplexity_before=perplexity_of(before.loss),
            perplexity=perplexity_of(after.loss),
            perplexity_ratio=perplexity_of(mean),
            interval=interval and (perplexity_of(low), perplexity_of(high)),
            verdict="better" if high < 0 else "worse" if low > 0 else "unclear",
            units=len(after.counts),
            tokens=sum(after.counts),
        )


@dataclass(frozen=True, kw_only=True)
class DivergenceChange:
    """The mean KL divergence from a teacher before and after training, on the same tokens."""

    kl_divergence_before: float
    kl_divergence: float
    #: The 95% confidence interval of the difference, or None if there are too few windows or samples.
    difference_interval: Interval | None

    @classmethod
    def between(cls, before: UnitLosses, after: UnitLosses) -> "DivergenceChange":
        _, interval = mean_with_interval(np.subtract(after.sums, before.sums), np.array(after.counts))
        # Rounding can take the divergence of two equal models just below zero.
        figures = max(0.0, before.loss), max(0.0, after.loss)
        return cls(kl_divergence_before=figures[0], kl_divergence=figures[1], difference_interval=interval)


def _spell(number: float, digits: int) -> str:
    """Uses an exponent only for a number that is too long to read without one."""
    return f"{number:,.0f}" if 10**digits - 0.5 <= number < 1e12 else f"{number:.{digits}g}"


def spell_perplexity(perplexity: float) -> str:
    return _spell(perplexity, 5)


def percent_change(ratio: float) -> str:
    """Near -100%, or far above +100%, a percentage says nothing."""
    if ratio >= 10:
        return f"{_spell(ratio, 3)} times higher"
    if 0 < ratio <= 0.1:
        return f"{_spell(1 / ratio, 3)} times lower"
    return f"{ratio - 1:+.{1 if abs(ratio - 1) >= 0.01 else 2}%}"


def describe_change(change: Change) -> str:
    figures = (
        f"{spell_perplexity(change.perplexity_before)} before, {spell_perplexity(change.perplexity)} after"
    )
    bounds = (
        "; 95% interval {} to {}".format(*map(percent_change, change.interval)) if change.interval else ""
    )
    return f"{figures} ({percent_change(change.perplexity_ratio)}{bounds})"


def describe_divergence(change: DivergenceChange) -> str:
    figures = f"{change.kl_divergence_before:.4g} before, {change.kl_divergence:.4g} after"
    if change.difference_interval is None:
        return figures
    return "{} (95% interval of the change {:+.3g} to {:+.3g})".format(figures, *change.difference_interval)


def too_few_units(change: Change) -> str:
    units = f"{change.units:,} windows or samples" if change.units > 1 else "1 window"
    tokens = f"{change.tokens:,} token{'s' if change.tokens > 1 else ''}"
    return f"{tokens} in {units}, and an interval needs {LEAST_UNITS} of like size"
