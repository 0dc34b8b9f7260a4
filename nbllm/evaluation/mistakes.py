"""Wrong answers, in groups that show where a model fails."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nbllm.evaluation.breakdown import are_labels
from nbllm.evaluation.checks import Answer, field_scores, is_structured

#: So many are in a result and in the terminal, and so many of each group in a report.
FEW = 3
MOST_IN_A_GROUP = 20


@dataclass(frozen=True)
class Group:
    title: str
    answers: list[Answer]


def spread_out(items: Sequence[int], count: int) -> list[int]:
    """Data is often sorted by label, so its first rows would all be alike."""
    return [items[at * len(items) // count] for at in range(count)] if len(items) > count else list(items)


def _by_field(wrong: Sequence[Answer]) -> list[Group]:
    by_fault = defaultdict(list)
    for answer in wrong:
        missed = [
            key for key, is_right in field_scores(answer.expected, answer.reply).items() if not is_right
        ]
        if not is_structured(answer.reply):
            faults = ["The reply is no JSON object"]
        else:
            faults = [f"The field {key} is wrong" for key in missed] or ["Something else is wrong"]
        for fault in faults:
            by_fault[fault].append(answer)
    largest_first = sorted(by_fault.items(), key=lambda each: -len(each[1]))
    return [
        Group(f"{fault}: {len(x):,} of {len(wrong):,}", x[:MOST_IN_A_GROUP]) for fault, x in largest_first
    ]


def grouped(expected: Sequence[str | None], rights: Sequence[bool], wrong: Sequence[Answer]) -> list[Group]:
    """`expected` and `rights` are of all the rows, and `wrong` may be only some of the wrong ones."""
    if any(field_scores(each.expected, "") for each in wrong):
        return _by_field(wrong)
    if not are_labels(expected):
        return [Group("Wrong answers", list(wrong[: 5 * MOST_IN_A_GROUP]))] if wrong else []
    totals = Counter(expected)
    misses = Counter(label for label, is_right in zip(expected, rights, strict=True) if not is_right)
    by_label: dict[str | None, list[Answer]] = {label: [] for label in misses}
    for answer in wrong:
        by_label[answer.expected].append(answer)
    return [
        Group(f"{label}: {count:,} of {totals[label]:,} wrong", by_label[label][:MOST_IN_A_GROUP])
        for label, count in misses.most_common()
    ]


def one_line(text: str) -> str:
    """A long text keeps its end too, where an answer usually is."""
    line = " ".join(text.split())
    return line if len(line) <= 160 else f"{line[:110]} … {line[-47:]}"
