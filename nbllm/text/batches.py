"""The one shape of batch that every job feeds to a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import Array


@dataclass(frozen=True)
class Segment:
    """Each token but the last is an input that predicts the next, and sees nothing outside its segment."""

    tokens: Array
    #: For each input, whether its prediction counts.
    scored: Array


def in_groups(windows: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (windows[start : start + size] for start in range(0, len(windows), size))


class Batch:
    """Segments end to end in one row of `capacity` tokens. Padding sees only itself and is not scored."""

    def __init__(self, segments: Sequence[Segment], capacity: int) -> None:
        self.tokens, self.positions = np.zeros((2, capacity), np.int32)
        #: The first row that each row attends to.
        self.starts = np.arange(capacity, dtype=np.int32)
        #: The first `count` entries of these two name each scored row and its target.
        self.scored_rows, self.targets = np.zeros((2, capacity), np.int32)
        self.count = 0
        start = 0
        for segment in segments:
            length, chosen = len(segment.scored), np.flatnonzero(segment.scored)
            rows, scored = slice(start, start + length), slice(self.count, self.count + len(chosen))
            self.tokens[rows] = segment.tokens[:-1]
            self.positions[rows] = np.arange(length)
            self.starts[rows] = start
            self.scored_rows[scored] = start + chosen
            self.targets[scored] = segment.tokens[chosen + 1]
            start, self.count = rows.stop, scored.stop
        #: The rows before the padding.
        self.length = start

    def input(self, name: str, window: int = 0) -> Array:
        """The values for a body's input. With a `window`, each row sees no more than so many rows."""
        if name in ("prefix_starts", "prefix_stops"):  # every prefix is empty
            name = "starts"
        if window:
            return np.maximum(self.starts, np.arange(len(self.starts)) - window + 1)
        return np.array(getattr(self, name), ndmin=1)
