"""How much of a tuning a quantized file keeps, by the held-out data."""

import statistics
from dataclasses import dataclass
from typing import Any

from nbllm.evaluation.intervals import Interval, mean_score, paired_difference, spell_perplexity
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.right_answers import MATCHABLE_SHARE

#: A whole file keeps this share of the gain. It may lose this share of the answers, or more by chance.
LEAST_GAIN_KEPT = 0.97
MOST_ANSWERS_LOST = 0.01


@dataclass(frozen=True, kw_only=True)
class KeptAnswers:
    #: The shares of the held-out replies that the base, the tuned model and the file have exactly right.
    exact_before: float
    exact_unrounded: float
    exact: float
    interval: Interval | None
    count: int


def _describe_answers(output: str, answers: KeptAnswers) -> str:
    bounds = " (95% interval {:.1%} to {:.1%})".format(*answers.interval) if answers.interval else ""
    return (
        f"Right answers of {output}: {answers.exact:.1%}{bounds}, on {answers.count:,} held-out replies. "
        f"It had {answers.exact_unrounded:.1%} before rounding, and the base has {answers.exact_before:.1%}."
    )


@dataclass(frozen=True)
class Kept:
    """What held-out data says of a merged file."""

    findings: tuple[str, ...]
    gain_kept: float | None = None
    answers: KeptAnswers | None = None
    loses_tuning: bool = False
    loses_answers: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether the file keeps so much that a slower merge has next to nothing to gain."""
        return not self.loses_answers and (self.gain_kept is None or self.gain_kept >= LEAST_GAIN_KEPT)

    @property
    def reported(self) -> dict[str, Any]:
        """The fields that `MergedModel` has too."""
        return {name: value for name, value in vars(self).items() if name != "loses_answers"}


def _kept_answers(base: Measure, unrounded: Measure, written: Measure) -> KeptAnswers | None:
    if not written.rights:
        return None
    share, interval = mean_score(written.rights)
    return KeptAnswers(
        exact_before=statistics.fmean(base.rights),
        exact_unrounded=statistics.fmean(unrounded.rights),
        exact=share,
        interval=interval,
        count=len(written.rights),
    )


def kept_of_loss(output: str, base: Measure, unrounded: Measure, written: Measure) -> Kept:
    """Judges a file by the held-out loss and the right answers."""
    tuning = base.change_to(unrounded)
    merged = base.change_to(written)
    gain = tuning.loss_before - tuning.loss
    kept = (merged.loss_before - merged.loss) / gain if gain > 0 else None
    figures = (
        f"The perplexity is {spell_perplexity(merged.perplexity)}, "
        f"against {spell_perplexity(tuning.perplexity)} before rounding "
        f"and {spell_perplexity(tuning.perplexity_before)} for the base."
    )
    if kept is None:
        findings = [f"The tuning does not lower the held-out loss, so there is no gain to keep. {figures}"]
    else:
        share = f"{kept:.1%}" if kept > 0 else "none"
        findings = [f"{output} keeps {share} of the tuning's fall in held-out loss. {figures}"]
    loses_most = tuning.verdict == "better" and kept is not None and kept < 0.5
    answers = _kept_answers(base, unrounded, written)
    if answers and answers.exact_unrounded >= MATCHABLE_SHARE:
        findings.insert(0, _describe_answers(output, answers))
        halfway = (answers.exact_before + answers.exact_unrounded) / 2
        loses_most |= answers.interval is not None and answers.interval[1] < halfway
    loses_answers = False
    if answers:
        difference, _, verdict = paired_difference(*([*map(float, x.rights)] for x in (unrounded, written)))
        loses_answers = verdict == "worse" and difference < -MOST_ANSWERS_LOST
    return Kept(tuple(findings), kept, answers, loses_most, loses_answers)
