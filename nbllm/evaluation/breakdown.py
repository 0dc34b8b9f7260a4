"""What a model's answers show beyond their mean: by label, by confidence, and beside another model's."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbllm.evaluation.checks import Answer, is_structured

LONGEST_LABEL = 60
MOST_CONFUSIONS = 20
PASSED_ON_PERCENTAGES = (5, 10, 20, 30, 50)
#: With fewer answers, the least sure twentieth would be none.
FEWEST_RANKED = 20


@dataclass(frozen=True)
class LabelScore:
    #: The rows that expect the label.
    count: int
    #: None if the model never gave it.
    precision: float | None
    recall: float


@dataclass(frozen=True)
class Confusion:
    expected: str
    reply: str
    count: int


@dataclass(frozen=True)
class Labels:
    by_label: dict[str, LabelScore]
    #: The commonest first.
    confusions: list[Confusion]


@dataclass(frozen=True)
class Threshold:
    """The mean score of the answers that have at least this confidence, and the share that has less."""

    confidence: float
    passed_on: float
    score: float


@dataclass(frozen=True)
class ChangedAnswer:
    origin: str
    prompt: str
    expected: str | None
    before: str
    after: str


def are_labels(expected: Sequence[str | None]) -> bool:
    """Whether replies come from a closed set: they are short, and some are the same."""
    distinct = set(expected)
    are_short = all(x and len(x) <= LONGEST_LABEL for x in distinct)
    return are_short and len(distinct) < len(expected) and not all(is_structured(x or "") for x in distinct)


def labels_of(answers: Sequence[Answer]) -> Labels | None:
    if not are_labels([each.expected for each in answers]):
        return None
    pairs = [(str(x.expected), str(x.expected) if x.score >= 1 else x.reply) for x in answers]
    expected = Counter(label for label, _ in pairs)
    given = Counter(reply for _, reply in pairs)
    right = Counter(str(each.expected) for each in answers if each.score >= 1)
    by_label = {
        label: LabelScore(count, right[label] / given[label] if given[label] else None, right[label] / count)
        for label, count in sorted(expected.items())
    }
    confused = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(MOST_CONFUSIONS)
    return Labels(by_label, [Confusion(*pair, count) for pair, count in confused])


def thresholds_of(answers: Sequence[Answer]) -> list[Threshold]:
    """Says how the score rises when the least sure answers are passed to a person."""
    ranked = sorted((each.confidence, each.score) for each in answers if each.confidence is not None)
    if len(ranked) < max(FEWEST_RANKED, len(answers)):
        return []
    thresholds = []
    for least in sorted({ranked[len(ranked) * share // 100][0] for share in PASSED_ON_PERCENTAGES}):
        kept = [score for confidence, score in ranked if confidence >= least]
        if len(kept) < len(ranked):
            thresholds.append(Threshold(least, 1 - len(kept) / len(ranked), statistics.fmean(kept)))
    return thresholds


def changes_between(
    before: Sequence[Answer], after: Sequence[Answer]
) -> tuple[list[ChangedAnswer], list[ChangedAnswer]]:
    """Gives the rows that were fixed, and those that were broken."""
    fixed: list[ChangedAnswer] = []
    broken: list[ChangedAnswer] = []
    for old, new in zip(before, after, strict=True):
        if (old.score >= 1) != (new.score >= 1):
            change = ChangedAnswer(new.origin, new.prompt, new.expected, old.reply, new.reply)
            (fixed if new.score >= 1 else broken).append(change)
    return fixed, broken
