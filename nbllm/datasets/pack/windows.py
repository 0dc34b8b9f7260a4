"""Cuts a corpus's sequences into segments, and packs those into windows."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nbllm.datasets.chat.replies import unmarked
from nbllm.datasets.pack.tokens import JoinedTokens, Tokens
from nbllm.dtypes import Array
from nbllm.text.batches import Batch, Segment, layout, rows_needed

#: A segment's first `skipped` inputs are context only. A `unit` is one window of a text, or one sample.
SEGMENT = np.dtype([(name, np.int64) for name in ("start", "inputs", "targets", "skipped", "unit")])
SAMPLED_WINDOWS = 16


def _cut(sequences: Array, context: int, stride: int, once: bool) -> Array:
    """Cuts sequences into segments, of which number i predicts tokens i·stride + 1 … i·stride + context.

    `once` scores only the tokens that no earlier segment has scored.
    """
    inputs = sequences["tokens"] - 1
    counts = np.minimum(inputs - 1, np.maximum(0, inputs - 1 - context + stride)) // stride + 1
    owners = np.repeat(np.arange(len(sequences)), counts)
    offsets = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * stride
    segments = np.zeros(len(owners), SEGMENT)
    segments["start"] = sequences["start"][owners] + offsets
    segments["inputs"] = np.minimum(context, inputs[owners] - offsets)
    if once:
        segments["skipped"] = np.where(offsets > 0, context - stride, 0)
    # Only a sequence that fits one window has inputs with no target.
    segments["targets"] = segments["inputs"] - segments["skipped"] - (inputs - sequences["targets"])[owners]
    first_of_sample = np.searchsorted(sequences["sample"], sequences["sample"])
    segments["unit"] = sequences["start"][first_of_sample][owners] + offsets
    return segments


def _best_fit(lengths: Array, capacity: int) -> Array:
    """Assigns each length to the fullest window that has room for it."""
    rooms: list[int] = []
    with_room: dict[int, list[int]] = defaultdict(list)
    windows = np.empty(len(lengths), np.int64)
    count = 0
    for at, length in enumerate(lengths.tolist()):
        found = bisect.bisect_left(rooms, length)
        if found == len(rooms):
            window = count
            room = capacity
            count += 1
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
    """A table of segments packed into windows. A window's tokens are read only when it is used."""

    def __init__(self, tokens: Tokens, bos: int | None, segments: Array, windows: Array) -> None:
        """`windows` has each segment's window."""
        self.tokens = tokens
        self._bos = bos
        order = np.argsort(windows, kind="stable")
        self.table = segments[order]
        self._windows = windows[order]
        self._bounds = np.concatenate([[0], np.cumsum(np.bincount(windows))])
        #: Each window's inputs and targets.
        self.lengths = np.bincount(windows, segments["inputs"]).astype(np.int64)
        self.targets = np.bincount(windows, segments["targets"]).astype(np.int64)

    @classmethod
    def packed(
        cls,
        tokens: Tokens,
        sequences: Array,
        bos: int | None,
        context: int,
        stride: int,
        seed: int | None = None,
        once: bool = False,
        mixes_lengths: bool = False,
    ) -> "Windows":
        """Packs sequences by best fit, in the files' order if there is no seed.

        With one, the longest go first, which fills the windows best, unless it `mixes_lengths`.
        """
        segments = _cut(sequences, context, stride, once)
        if seed is not None and len(sequences) > 1:
            segments = segments[np.random.default_rng(seed).permutation(len(segments))]
            if not mixes_lengths:
                segments = segments[np.argsort(-segments["inputs"], kind="stable")]
        return cls(tokens, bos, segments, _best_fit(segments["inputs"], context))

    @classmethod
    def by_sample(cls, tokens: Tokens, sequences: Array, bos: int | None, context: int) -> "Windows":
        """Makes a window of each sample, whose sequences must each fit the context."""
        samples = np.unique(sequences["sample"], return_inverse=True)[1]
        return cls(tokens, bos, _cut(sequences, context, context, once=False), samples)

    @classmethod
    def chunks(cls, tokens: Tokens, bos: int | None, context: int) -> "Windows":
        """Cuts a text as llama-perplexity does: into whole windows, each scored on its second half."""
        numbers = np.arange(len(tokens) // context)
        each = np.array((0, context - 1, (context - 1) // 2, context // 2, 0), SEGMENT)
        segments = np.full(len(numbers), each)
        segments["start"] = numbers * context
        segments["unit"] = segments["start"]
        return cls(tokens, bos, segments, numbers)

    @classmethod
    def joined(cls, parts: Sequence["Windows"]) -> "Windows":
        tokens = JoinedTokens([part.tokens for part in parts])
        tables = [part.table.copy() for part in parts]
        for table, start in zip(tables, tokens.starts, strict=False):
            table["start"] += start
            table["unit"] += start
        firsts = itertools.accumulate(map(len, parts), initial=0)
        windows = [part._windows + first for part, first in zip(parts, firsts, strict=False)]
        return cls(tokens, parts[0]._bos, np.concatenate(tables), np.concatenate(windows))

    def first(self, count: int | None) -> "Windows":
        return self.part(0, len(self) if count is None else count)

    def part(self, start: int, stop: int) -> "Windows":
        kept = (start <= self._windows) & (self._windows < stop)
        return Windows(self.tokens, self._bos, self.table[kept], self._windows[kept] - start)

    def dealt(self, rank: int, ranks: int) -> "Windows":
        """Returns the windows that one of several ranks gets, when they are dealt in turn."""
        kept = self._windows % ranks == rank
        return Windows(self.tokens, self._bos, self.table[kept], self._windows[kept] // ranks)

    def targets_dealt(self, rank: int, ranks: int) -> Array:
        """Returns the indices, among all targets, of those in one rank's windows."""
        return np.flatnonzero(np.repeat(np.arange(len(self)) % ranks == rank, self.targets))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def mean_context(self) -> float:
        """The number of inputs that the average input attends to."""
        lengths = self.table["inputs"]
        return float((lengths * lengths).sum() / lengths.sum() / 2)

    @property
    def units(self) -> Array:
        """The unit that each target belongs to."""
        return np.repeat(self.table["unit"], self.table["targets"])

    @property
    def common_prefix(self) -> int:
        """The number of inputs that a typical segment could share with others."""
        sample = range(0, len(self), max(1, len(self) // SAMPLED_WINDOWS))
        places = layout(self.segments(sample), self.longest)
        return int(np.median([place.shared for place in places]))

    def batches(
        self, windows: Sequence[int], capacity: int, sharing_limit: int
    ) -> Iterator[tuple[Batch, int]]:
        """Yields the windows in order, in batches of as many as fit, each with that number."""
        while len(windows):
            count = self._fitting(windows, capacity, sharing_limit)
            yield Batch(self.segments(windows[:count]), capacity, sharing_limit), count
            windows = windows[count:]

    def _fitting(self, windows: Sequence[int], capacity: int, sharing_limit: int) -> int:
        """Counts the windows that fit a batch. Only a layout tells what sharing saves, so this searches."""

        def overflows(count: int) -> bool:
            if self.lengths[windows[:count]].sum() <= capacity:
                return False
            return rows_needed(self.segments(windows[:count]), sharing_limit) > capacity

        fitting = 1
        while 2 * fitting <= len(windows) and not overflows(2 * fitting):
            fitting *= 2
        untried = range(fitting + 1, min(2 * fitting, len(windows) + 1))
        return fitting + bisect.bisect_left(untried, True, key=overflows)

    def rows_of(self, windows: Iterable[int]) -> list[int]:
        """Returns the table's rows for the segments of these windows."""
        return [row for at in windows for row in range(self._bounds[at], self._bounds[at + 1])]

    def segments(self, windows: Iterable[int]) -> list[Segment]:
        return list(map(self.segment, self.table[self.rows_of(windows)]))

    def segment(self, row: Any) -> Segment:
        marked = self.tokens.read(int(row["start"]), int(row["inputs"]) + 1)
        tokens = unmarked(marked)
        scored = marked[1:] >= 0
        scored[: row["skipped"]] = False
        if self._bos is not None:  # the model expects every sequence to begin with it
            tokens[0] = self._bos
        return Segment(tokens, scored)
