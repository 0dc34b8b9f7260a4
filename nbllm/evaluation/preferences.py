"""How a model ranks replies: by their likelihood, or by how much a training has raised it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nbllm.dtypes import Array
from nbllm.evaluation.scoring import Scored
from nbllm.text.batches import Segment


@dataclass(frozen=True)
class Likelihoods:
    """The log-likelihood of each of some replies, and its number of tokens."""

    sums: Array
    tokens: Array

    @classmethod
    def of(cls, losses: Array, tokens: ArrayLike) -> "Likelihoods":
        """`losses` has the replies' tokens end to end."""
        counts = np.asarray(tokens, np.int64)
        return cls(-np.bincount(np.repeat(np.arange(len(counts)), counts), losses, len(counts)), counts)

    @classmethod
    def of_segments(cls, losses: Array, segments: Sequence[Segment]) -> "Likelihoods":
        return cls.of(losses, [segment.scored.sum() for segment in segments])

    @classmethod
    def of_scored(cls, scored: Scored) -> "Likelihoods":
        return cls.of(scored.losses, scored.windows.table["targets"])

    @property
    def means(self) -> Array:
        return np.asarray(self.sums / self.tokens)

    def __getitem__(self, chosen: Array | slice) -> "Likelihoods":
        return Likelihoods(self.sums[chosen], self.tokens[chosen])


def implicit_rewards(now: Likelihoods, reference: Array | None, beta: float) -> Array:
    """What the replies are ranked by. ORPO has no reference, and takes the mean over a reply's tokens."""
    return now.means if reference is None else beta * (now.sums - reference)


def pairs_among(replies: Sequence[Segment], is_rejected: Array) -> Array:
    """The places of a good and a bad reply in each row. Replies to one prompt are paired first."""
    by_prompt = defaultdict[bytes, tuple[list[int], list[int]]](lambda: ([], []))
    for at, reply in enumerate(replies):
        by_prompt[reply.prompt.tobytes()][int(is_rejected[at])].append(at)
    pairs = list[tuple[int, int]]()
    good_left = list[int]()
    bad_left = list[int]()
    for good, bad in by_prompt.values():
        pairs += zip(good, bad, strict=False)
        good_left += good[len(bad) :]
        bad_left += bad[len(good) :]
    pairs += zip(good_left, bad_left, strict=False)
    return np.array(pairs, np.int64).reshape(-1, 2)


def margins_of(rewards: Array, pairs: Array) -> Array:
    return np.asarray(rewards[pairs[:, 0]] - rewards[pairs[:, 1]])


def ranked_share(margins: Array) -> float:
    """A tie counts as half right, as a guess would."""
    return float((np.sign(margins).mean() + 1) / 2)
