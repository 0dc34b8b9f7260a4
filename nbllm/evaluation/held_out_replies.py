"""Counts the right answers in a held-out pass. A reply is right when each of its tokens is the top choice."""

from collections.abc import Mapping

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.scoring import Scored


class HeldOutReplies:
    """The last reply of each held-out record, as `evaluate` would ask for it."""

    def __init__(self, questions: Mapping[int, Question], sequences: Array) -> None:
        last_starts = dict(zip(sequences["sample"].tolist(), sequences["start"].tolist(), strict=True))
        self._by_start = {last_starts[sample]: question for sample, question in questions.items()}
        self.questions = list(self._by_start.values())

    def among(self, windows: Windows) -> list[Question]:
        """--max-time may leave some windows unscored."""
        starts = set(windows.table["start"].tolist())
        return [question for start, question in self._by_start.items() if start in starts]

    def rights(self, scored: Scored) -> list[bool]:
        """In the order of `among`."""
        table = scored.windows.table
        ends = dict(zip(table["start"].tolist(), np.cumsum(table["targets"]).tolist(), strict=True))
        return [
            bool(scored.hits[ends[start] - question.reply_tokens : ends[start]].all())
            for start, question in self._by_start.items()
            if start in ends
        ]
