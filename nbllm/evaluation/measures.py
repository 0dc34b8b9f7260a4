"""What one pass over held-out data says of a model. The verdict, the advice and the report all read this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.intervals import Change, spell_perplexity
from nbllm.inference.scoring import Scored, UnitLosses, perplexity_of


@dataclass(frozen=True)
class Measure:
    #: By figure, its sums over each window or sample. A text has the figure "loss".
    units: dict[str, UnitLosses]
    #: How many windows there was time for.
    windows: int
    #: What the log says of the pass.
    figures: dict[str, float]
    #: Whether each held-out reply was right.
    rights: list[bool] = field(default_factory=list)
    #: False if it comes from a checkpoint that kept too little of it for a verdict.
    is_whole: bool = True
    #: The units that have no score. Each stands in with the mean of the others.
    skipped: list[int] = field(default_factory=list)

    @classmethod
    def of_text(cls, scored: Scored, rights: Sequence[bool] = ()) -> "Measure":
        score = scored.score
        figures = {"loss": score.loss, "stderr": score.stderr, "accuracy": score.accuracy}
        if rights:
            figures["exact"] = sum(rights) / len(rights)
        return cls({"loss": scored.by_unit}, len(scored.windows), figures, list(rights))

    def is_of_same_data(self, other: "Measure") -> bool:
        if self.is_whole and other.is_whole:
            sizes = [(each.windows, len(each.rights), each.units.keys()) for each in (self, other)]
            if sizes[0] != sizes[1]:
                return False
        shared = self.units.keys() & other.units.keys()
        return all(self.units[figure].counts == other.units[figure].counts for figure in shared)

    def change_to(self, later: "Measure", figure: str = "loss") -> Change:
        return Change.between(self.units[figure], later.units[figure])


def describe_text_measure(measure: Measure) -> str:
    figures = measure.figures
    right = f", right answers {figures['exact']:.1%}" if any(measure.rights) else ""
    return (
        f"loss {figures['loss']:.4f} ± {figures['stderr']:.4f}, "
        f"perplexity {spell_perplexity(perplexity_of(figures['loss']))}, "
        f"token accuracy {figures['accuracy']:.1%}{right}"
    )


def by_last_start(questions: Mapping[int, Question], sequences: Array) -> dict[int, Question]:
    """Takes questions by sample, and gives them by the start of each sample's last sequence."""
    last_starts = dict(zip(sequences["sample"].tolist(), sequences["start"].tolist(), strict=True))
    return {last_starts[sample]: question for sample, question in questions.items()}


class HeldOutReplies:
    """The last reply of each held-out record. It is right when each of its tokens is the top choice."""

    def __init__(self, questions: Mapping[int, Question], sequences: Array) -> None:
        self._by_start = by_last_start(questions, sequences)
        self.questions = list(self._by_start.values())

    def among(self, windows: Windows) -> list[Question]:
        """Gives the questions in these windows, as --max-time may leave some unscored."""
        starts = set(windows.table["start"].tolist())
        return [question for start, question in self._by_start.items() if start in starts]

    def rights(self, scored: Scored) -> list[bool]:
        """Says whether each reply is right, in the order of `among`."""
        table = scored.windows.table
        ends = dict(zip(table["start"].tolist(), np.cumsum(table["targets"]).tolist(), strict=True))
        return [
            bool(scored.hits[ends[start] - question.reply_tokens : ends[start]].all())
            for start, question in self._by_start.items()
            if start in ends
        ]
