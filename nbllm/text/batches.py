"""The one shape of batch that every job feeds to a model.

Segments that begin alike can share rows. One of them, the leader, lies in the batch whole. Those that follow
it have rows only for the rest of their tokens, and see the leader's rows in place of their own first ones.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbllm.dtypes import Array

#: Sharing only a BOS and a word or two would change the rounding and save nothing.
SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class Segment:
    """A run of tokens that sees nothing outside itself. Each but the last predicts the next."""

    tokens: Array
    #: One flag an input, which says whether its prediction counts.
    scored: Array

    @property
    def inputs(self) -> int:
        return len(self.scored)

    @classmethod
    def of_reply(cls, prompt: ArrayLike, reply: ArrayLike) -> "Segment":
        tokens = np.concatenate([prompt, reply]).astype(np.int32)
        return cls(tokens, np.arange(1, len(tokens)) >= np.size(prompt))

    @property
    def prompt(self) -> Array:
        """The tokens before the first target."""
        return self.tokens[: self.scored.argmax() + 1]


class Place(NamedTuple):
    #: The segment's index, and how many of its first inputs it leaves to the latest leader.
    segment: int
    shared: int


def in_groups[Item](items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _shareable(segment: Segment, leader: Segment, sharing_limit: int) -> int:
    """Measures the prefix that a segment can share. It ends before the first scored input."""
    length = min(int(segment.scored.argmax()), leader.inputs)
    if length < SHORTEST_PREFIX or segment.inputs > sharing_limit:
        return 0
    differences = np.flatnonzero(segment.tokens[:length] != leader.tokens[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= SHORTEST_PREFIX else 0


def layout(segments: Sequence[Segment], sharing_limit: int) -> list[Place]:
    """Orders the segments by their rows. A segment with more inputs than the limit follows no leader."""
    # Sorting makes neighbours of those that begin alike.
    order = sorted(range(len(segments)), key=lambda at: segments[at].tokens.tobytes())
    places: list[Place] = []
    leader = None
    for at, next_at in zip(order, [*order[1:], None], strict=False):
        segment = segments[at]
        shared = _shareable(segment, leader, sharing_limit) if leader else 0
        # To lead costs this segment `shared` rows, which the next one may more than win back.
        if next_at is not None and _shareable(segments[next_at], segment, sharing_limit) > 2 * shared:
            shared = 0
        if not shared:
            leader = segment
        places.append(Place(at, shared))
    return places if any(place.shared for place in places) else sorted(places)


def rows_needed(segments: Sequence[Segment], sharing_limit: int) -> int:
    return sum(segments[at].inputs - shared for at, shared in layout(segments, sharing_limit))


class Batch:
    """Segments end to end in `capacity` rows. Padding sees only itself and is not scored."""

    def __init__(self, segments: Sequence[Segment], capacity: int, sharing_limit: int = 0) -> None:
        self.segments = segments
        self.tokens = np.zeros(capacity, np.int32)
        self.positions = np.zeros(capacity, np.int32)
        #: A row attends to its own segment from `starts` on, and to a range of its leader's rows.
        self.starts = np.arange(capacity, dtype=np.int32)
        self.prefix_starts = self.starts.copy()
        self.prefix_stops = self.starts.copy()
        #: The rows before the padding, and those that there would be without sharing.
        self.length = 0
        self.inputs = sum(segment.inputs for segment in segments)
        origins = self._lay_out(segments, sharing_limit)

        #: The first `count` entries of these two name each scored row and its target, in the segments' order.
        self.scored_rows = np.zeros(capacity, np.int32)
        self.targets = np.zeros(capacity, np.int32)
        self.count = 0
        for at, segment in enumerate(segments):
            positions = np.flatnonzero(segment.scored)
            scored = slice(self.count, self.count + len(positions))
            self.scored_rows[scored] = origins[at] + positions
            self.targets[scored] = segment.tokens[positions + 1]
            self.count = scored.stop

    def _lay_out(self, segments: Sequence[Segment], sharing_limit: int) -> dict[int, int]:
        """Fills the rows, and returns what each segment adds to a position to get its row."""
        origins = {}
        leader_start = 0
        for at, shared in layout(segments, sharing_limit):
            segment = segments[at]
            start = self.length
            if not shared:
                leader_start = start
            rows = slice(start, start + segment.inputs - shared)
            self.tokens[rows] = segment.tokens[shared:-1]
            self.positions[rows] = np.arange(shared, segment.inputs)
            self.starts[rows] = start
            self.prefix_starts[rows] = leader_start
            self.prefix_stops[rows] = leader_start + shared
            origins[at] = start - shared
            self.length = rows.stop
        return origins

    def input(self, name: str, window: int = 0) -> Array:
        """Returns the values of one of a body's inputs. A `window` limits the rows that each row sees."""
        is_shared = self.length < self.inputs
        # Empty prefixes move along with the window, which tells a kernel where it can stop looking.
        if window and (name == "starts" or not is_shared):
            return np.maximum(self.starts, np.arange(len(self.starts)) - window + 1)
        return np.array(getattr(self, name), ndmin=1)


def batches_of(groups: Iterable[Sequence[Segment]], capacity: int, sharing_limit: int) -> Iterator[Batch]:
    """Batches the segments in order. A group has one prompt, so it lies in one batch if it can."""
    held: list[Segment] = []
    for group in groups:
        is_whole = rows_needed(group, sharing_limit) <= capacity
        for part in [group] if is_whole else [[segment] for segment in group]:
            if rows_needed([*held, *part], sharing_limit) > capacity:
                yield Batch(held, capacity, sharing_limit)
                held = []
            held += part
    if held:
        yield Batch(held, capacity, sharing_limit)
