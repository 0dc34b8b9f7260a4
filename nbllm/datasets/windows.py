"""Cuts a corpus's sequences into segments, and packs those into windows."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from nbllm.datasets.corpus import Corpus
from nbllm.dtypes import Array
from nbllm.text.batches import Segment


def _cut(sequences: Array, context: int, stride: int) -> Array:
    """Rows of start, inputs and targets. Piece i predicts tokens i·stride + 1 … i·stride + context."""
    inputs = sequences["tokens"] - 1
    counts = np.minimum(inputs - 1, np.maximum(0, inputs - 1 - context + stride)) // stride + 1
    owners = np.repeat(np.arange(len(sequences)), counts)
    offsets = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * stride
    lengths = np.minimum(context, inputs[owners] - offsets)
    # Only a sequence that fits one window has inputs with no target.
    targets = lengths - (inputs - sequences["targets"])[owners]
    return np.stack([sequences["start"][owners] + offsets, lengths, targets], axis=1)


def _best_fit(lengths: Array, capacity: int) -> Array:
    """Each length's window: the fullest that has room for it."""
    rooms: list[int] = []
    with_room: dict[int, list[int]] = defaultdict(list)
    windows, count = np.empty(len(lengths), np.int64), 0
    for at, length in enumerate(lengths.tolist()):
        found = bisect.bisect_left(rooms, length)
        if found == len(rooms):
            window, room, count = count, capacity, count + 1
        else:
            room = rooms[found]
            window = with_room[room].pop()
            if not with_room[room]:
                del rooms[found]
        windows[at] = window
        if left := room - length:
            if not with_room[left]:
                bisect.insort(rooms, left)
            with_room[left].append(window)
    return windows


class Windows:
    """Only a table is held. A window's tokens are read when it is used."""

    def __init__(
        self, corpus: Corpus, bos: int | None, segments: Array, windows: Array, skipped: int = 0
    ) -> None:
        """`windows` has each segment's window. A segment's first `skipped` inputs are context only."""
        self._corpus, self._bos, self._skipped = corpus, bos, skipped
        order = np.argsort(windows, kind="stable")
        self._segments = segments[order]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(windows))])
        #: Each window's inputs and targets.
        self.lengths, self.targets = (np.bincount(windows, each).astype(np.int64) for each in segments.T[1:])

    @classmethod
    def packed(
        cls,
        corpus: Corpus,
        sequences: Array,
        bos: int | None,
        context: int,
        stride: int,
        seed: int | None = None,
    ) -> "Windows":
        """With a seed the longest go first, which packs tightest. Without, they go in the files' order."""
        segments = _cut(sequences, context, stride)
        if seed is not None and len(sequences) > 1:
            segments = np.random.default_rng(seed).permutation(segments)
            segments = segments[np.argsort(-segments[:, 1], kind="stable")]
        return cls(corpus, bos, segments, _best_fit(segments[:, 1], context))

    @classmethod
    def chunks(cls, corpus: Corpus, bos: int | None, context: int) -> "Windows":
        """llama-perplexity's: whole ones only, each scored on its second half."""
        numbers = np.arange(corpus.sequences["tokens"][0] // context)
        segments = numbers[:, None] * [context, 0, 0] + [0, context - 1, context - 1 - context // 2]
        return cls(corpus, bos, segments, numbers, skipped=context // 2)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def mean_context(self) -> float:
        """The number of inputs that the average input attends to."""
        lengths = self._segments[:, 1]
        return float((lengths * lengths).sum() / lengths.sum() / 2)

    def segments(self, windows: Iterable[int]) -> list[Segment]:
        rows = (row for at in windows for row in self._segments[self._bounds[at] : self._bounds[at + 1]])
        return [self._segment(int(start), int(length)) for start, length, _ in rows]

    def _segment(self, start: int, length: int) -> Segment:
        marked = self._corpus.read(start, length + 1)
        tokens, scored = np.maximum(marked, ~marked), marked[1:] >= 0
        scored[: self._skipped] = False
        if self._bos is not None:  # the model expects every sequence to begin with it
            tokens[0] = self._bos
        return Segment(tokens, scored)
