"""Keeps a chat model chatting: each step also holds it to its own replies to a few general prompts.

A token of such a reply has the loss eᵈ − d − 1, where d is its log-probability minus the base's. That is the
usual estimate of the KL divergence from the base. It needs one number a token from the base, and no second
model. Only a fall of more than a margin counts, so it costs the task nothing while the reply is still likely.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbllm import cluster, custody
from nbllm.dtypes import Array
from nbllm.evaluation.candidates import Candidate
from nbllm.inference.answering import write_replies
from nbllm.inference.general import Exchanges
from nbllm.inference.sampling import greedy_sampler
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Batch, Segment, rows_needed
from nbllm.text.tokenizer import Tokenizer, shared_start

log = logging.getLogger(__name__)

#: A tuning shows first in how a reply begins, so many short replies protect more than a few long ones.
REPLY_TOKENS = 6
#: A token's log-probability may fall by so much for free. Beyond that, it pulls back so many times as hard.
FREE_FALL = 0.5
PULL = 1.5


class _Recorder:
    """Chooses the likeliest token, and notes its cross-entropy."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._sampler = greedy_sampler(tokenizer)
        self.losses: list[float] = []

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        token = self._sampler.choose(logits, earlier)
        shifted = logits - logits.max()
        self.losses.append(float(np.log(np.exp(shifted).sum()) - shifted[token]))
        return token


@dataclass(frozen=True)
class Replayed(Segment):
    #: The base's cross-entropy of each token of the reply, and the token's share of the step's loss.
    base_losses: Array
    weight: float


class Replay:
    """It is planned from the prompts alone. The replies are written when the run starts."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        share: float,
        rows_per_step: float,
        targets_per_step: float,
        resumed: Mapping[str, Any],
    ) -> None:
        """`rows_per_step` are those that the objective computes, where a shared prefix counts once."""
        own_rows = np.mean(list(map(len, prompts))) - shared_start(min(prompts), max(prompts)) + REPLY_TOKENS
        self._per_step = rows_per_step * share / (1 - share) / float(own_rows)
        #: A replayed token counts as much as one of the data's. More costs right answers, and less forgets.
        self._token_weight = 1 / targets_per_step
        self._prompts = prompts
        self.longest = max(map(len, self._prompts)) + REPLY_TOKENS
        #: A resumed run takes these from its checkpoint, as another processor might write others.
        self.pairs: list[tuple[list[int], list[int]]] = resumed.get("replay", [])
        self.base_losses: list[list[float]] = resumed.get("replay_losses", [])

    def write(self, base: Candidate, tokenizer: Tokenizer, settings: FinetuneSettings, steps: int) -> None:
        prompts = self._prompts[len(self.pairs) : math.ceil(steps * self._per_step)]
        if not prompts:
            return

        def written() -> tuple[list[list[int]], list[list[float]]]:
            _announce(len(prompts))
            recorders = [_Recorder(tokenizer) for _ in prompts]
            replies = write_replies(base, prompts, REPLY_TOKENS, tokenizer, settings, recorders)
            return replies, [each.losses for each in recorders]

        replies, losses = cluster.current().on_first(written)
        self.pairs = [*self.pairs, *zip(prompts, replies, strict=True)]
        self.base_losses = [*self.base_losses, *losses]

    def _own_segments(self, done: int) -> list[Replayed]:
        """This rank's share of the step that follows `done` others."""
        first, stop = (math.ceil(steps * self._per_step) for steps in (done, done + 1))
        numbers = [turn % len(self.pairs) for turn in range(first, stop)]
        ranks = cluster.current()
        return [
            Replayed(
                **vars(Segment.of_reply(*self.pairs[at])),
                base_losses=np.array(self.base_losses[at]),
                weight=self._token_weight,
            )
            for at in numbers[ranks.rank :: ranks.size]
        ]

    def added_to(
        self, batches: Iterable[Batch], done: int, rows: int, sharing_limit: int
    ) -> Iterator["Joined"]:
        """The replies take the rows that a step's batches leave free, which saves a pass over the weights."""
        waiting = self._own_segments(done)

        def joined(own: Batch) -> Joined:
            added: list[Replayed] = []
            while waiting and rows_needed([*own.segments, *added, waiting[-1]], sharing_limit) <= rows:
                added.append(waiting.pop())
            return Joined(own, added, sharing_limit)

        yield from map(joined, batches)
        while waiting:
            yield joined(Batch([], rows))


class Joined(Batch):
    """An objective's batch with replayed segments, whose targets follow its own."""

    def __init__(self, own: Batch, replayed: Sequence[Replayed], sharing_limit: int) -> None:
        super().__init__([*own.segments, *replayed], len(own.tokens), sharing_limit)
        self.own = own
        self._replayed = replayed

    def replay_weights(self, losses: Array) -> Array:
        """The derivative of the KL term by each replayed token's cross-entropy."""
        base_losses = np.concatenate([each.base_losses for each in self._replayed])
        shares = np.concatenate([np.full(len(each.base_losses), each.weight) for each in self._replayed])
        distances = base_losses - losses[self.own.count : self.count]
        return np.asarray(-np.expm1(np.minimum(distances + FREE_FALL, 0)) * shares * PULL)


def own_part(batch: Batch) -> Batch:
    return batch.own if isinstance(batch, Joined) else batch


def _announce(count: int) -> None:
    log.info("Writing the model's own replies to %d general prompts, so that it keeps chatting.", count)


#: Plain cross-entropy needs more tokens of each reply.
MIXED_REPLY_TOKENS = 32


def mixed_replies(
    base: Candidate,
    prompts: Sequence[list[int]],
    tokenizer: Tokenizer,
    settings: FinetuneSettings,
    wanted_tokens: float,
    resumed: Mapping[str, Any],
) -> Exchanges:
    """For a run whose steps cannot take a term of their own. These train like the rest of its data."""
    if resumed.get("replay"):
        return Exchanges(resumed["replay"])
    prompts = prompts[: math.ceil(wanted_tokens / len(prompts[0]))]
    if not custody.owns_outputs():  # a dry run loads no weights, and needs only the lengths
        return Exchanges([(prompt, [0] * MIXED_REPLY_TOKENS) for prompt in prompts])
    _announce(len(prompts))
    replies = cluster.current().on_first(
        lambda: write_replies(base, prompts, MIXED_REPLY_TOKENS, tokenizer, settings)
    )
    return Exchanges(list(zip(prompts, replies, strict=True)))
