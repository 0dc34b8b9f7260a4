"""Windows over a run of tokens, and the one shape of batch that every job feeds to a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import Array


@dataclass(frozen=True)
class Window:
    """Each token but the last is an input that predicts the next."""

    tokens: Array
    #: Replaces the first input, since the model expects every sequence to begin with it.
    bos: int | None
    #: Inputs before this one are context only.
    first_scored: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def scored(self) -> int:
        return self.length - self.first_scored


def training_windows(tokens: Array, context: int, stride: int, bos: int | None) -> list[Window]:
    """Window i predicts tokens i·stride + 1 … i·stride + context, until one reaches the end."""
    last_start = min(len(tokens) - 2, max(0, len(tokens) - 2 - context + stride))
    return [Window(tokens[start : start + context + 1], bos) for start in range(0, last_start + 1, stride)]


def perplexity_windows(tokens: Array, context: int, bos: int | None) -> list[Window]:
    """llama-perplexity's chunks: whole ones only, each scored on its second half."""
    starts = range(0, len(tokens) - context + 1, context)
    return [Window(tokens[start : start + context], bos, context // 2) for start in starts]


def in_groups(windows: Sequence[Window], size: int) -> Iterator[Sequence[Window]]:
    return (windows[start : start + size] for start in range(0, len(windows), size))


class Batch:
    """Windows laid end to end in one row of `capacity` tokens. Padding sees only itself and is not scored."""

    def __init__(self, windows: Sequence[Window], capacity: int) -> None:
        self.tokens, self.positions = np.zeros((2, capacity), np.int32)
        #: The first row that each row attends to.
        self.starts = np.arange(capacity, dtype=np.int32)
        #: The first `count` entries of these two name each scored row and its target.
        self.scored_rows, self.targets = np.zeros((2, capacity), np.int32)
        self.count = 0
        start = 0
        for window in windows:
            rows, scored = slice(start, start + window.length), slice(self.count, self.count + window.scored)
            self.tokens[rows] = window.tokens[:-1]
            if window.bos is not None:
                self.tokens[start] = window.bos
            self.positions[rows] = np.arange(window.length)
            self.starts[rows] = start
            self.scored_rows[scored] = np.arange(start + window.first_scored, rows.stop)
            self.targets[scored] = window.tokens[window.first_scored + 1 :]
            start, self.count = rows.stop, scored.stop
