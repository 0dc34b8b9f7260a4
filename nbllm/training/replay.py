"""Keeps a chat model chatting: each step also holds it to its own replies to a few general prompts.

A token of such a reply has the loss eᵈ − d − 1, where d is its log-probability minus the base's. That is the
usual estimate of the KL divergence from the base. It needs one number a token from the base, and no second
model. After the first token, only a fall of more than a margin counts, which spares the task.

Tool calls are lost unless they are replayed too. Their prompts are long, so those that offer the same tools
share one step, every few steps.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbllm import cluster, file_guards
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import label_count, last_exchange
from nbllm.dtypes import Array
from nbllm.errors import SettingError
from nbllm.evaluation.checks import is_prose
from nbllm.inference.general import Exchanges
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.reply_cache import cached_answer
from nbllm.inference.sampling import Recorder, greedy_sampler
from nbllm.text.batches import Batch, Segment, rows_needed
from nbllm.text.tokenizer import Tokenizer, common_prefix

log = logging.getLogger(__name__)

#: A tuning shows first in how a reply begins, so many short replies protect more than a few long ones.
REPLY_TOKENS = 6
#: A call needs room for its markup, its name and an argument.
CALL_TOKENS = 24
#: The tool requests take so many times the rows of the other prompts. Most of those only list the tools.
CALL_ROWS = 3
#: The log-probability of each token but the first may fall by so much for free.
FREE_FALL = 0.5


@dataclass(frozen=True)
class Replayed(Segment):
    #: The base's cross-entropy of each token of the reply, and the token's share of the step's loss.
    base_losses: Array
    weight: float


class Written(NamedTuple):
    """The base's replies. A checkpoint keeps them, as another processor might write others."""

    pairs: list[tuple[list[int], list[int]]]
    #: The base's cross-entropy of each token of the replies.
    losses: list[list[float]]


def _turns(done: int, per_step: float) -> range:
    """Numbers the things that fall to the step after `done` others, if there are so many in a step."""
    return range(math.ceil(done * per_step), math.ceil((done + 1) * per_step))


def _rows_of_group(prompts: Sequence[list[int]]) -> int:
    shared = len(common_prefix(prompts))
    return shared + sum(len(prompt) - shared + CALL_TOKENS for prompt in prompts)


class Replay:
    """A replay is planned from the prompts alone. The replies are written when the run starts."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        tool_requests: Sequence[Sequence[list[int]]],
        share: float,
        rows_per_step: float,
        targets_per_step: float,
        written: Written,
    ) -> None:
        """`rows_per_step` are those that the objective computes, where a shared prefix counts once."""
        replayed_rows = rows_per_step * share / (1 - share)
        own_rows = np.mean(list(map(len, prompts))) - len(common_prefix(prompts)) + REPLY_TOKENS
        self._own_rows = float(own_rows)
        self._per_step = replayed_rows / self._own_rows
        #: A replayed token counts as much as one of the data's. More costs right answers, and less forgets.
        self._token_weight = 1 / targets_per_step

        # The tool requests come first, since a short run answers only the first prompts.
        bounds = itertools.accumulate(map(len, tool_requests), initial=0)
        self._groups = [range(*each) for each in itertools.pairwise(bounds)]
        self._requests = sum(map(len, tool_requests))
        self._prompts = [*itertools.chain(*tool_requests), *prompts]
        self._limits = [CALL_TOKENS] * self._requests + [REPLY_TOKENS] * len(prompts)
        self._group_rows = max(map(_rows_of_group, tool_requests), default=0)
        self._groups_per_step = min(1, CALL_ROWS * replayed_rows / self._group_rows) if tool_requests else 0
        #: The rows that are computed for the replay, over those for the objective.
        self.overhead = (replayed_rows + self._groups_per_step * self._group_rows) / rows_per_step
        self.longest = max(len(x) + limit for x, limit in zip(self._prompts, self._limits, strict=True))
        self.needed_rows = max(self.longest, self._group_rows)
        self.pairs, self.base_losses = written

    def _unanswered(self, steps: int) -> slice:
        return slice(len(self.pairs), self._requests + math.ceil(steps * self._per_step))

    def rows_to_write(self, steps: int) -> float:
        for_calls = 0 if self.pairs else len(self._groups) * self._group_rows
        return for_calls + len(self._prompts[self._unanswered(steps)]) * self._own_rows

    def write(self, base: LoadedModel, steps: int) -> None:
        prompts = self._prompts[self._unanswered(steps)]
        limits = self._limits[self._unanswered(steps)]
        if not prompts:
            return

        def written() -> tuple[list[list[int]], list[list[float]]]:
            _announce(len(prompts))
            recorders = [Recorder(greedy_sampler(base.tokenizer)) for _ in prompts]
            replies = base.write_replies(prompts, limits, recorders)
            return replies, [each.losses for each in recorders]

        question = "replay", prompts, limits
        kind: Any = tuple[list[list[int]], list[list[float]]]
        replies, losses = cluster.current().on_first(lambda: cached_answer(base, question, kind, written))
        self.pairs = [*self.pairs, *zip(prompts, replies, strict=True)]
        self.base_losses = [*self.base_losses, *losses]

    def _own_segments(self, done: int) -> list[Replayed]:
        """Gives this rank's share of the step that follows `done` others."""
        general = range(self._requests, len(self.pairs))
        groups = (self._groups[turn % len(self._groups)] for turn in _turns(done, self._groups_per_step))
        numbers = [*itertools.chain(*groups)]
        numbers += [general[turn % len(general)] for turn in _turns(done, self._per_step)]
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
        margins = np.concatenate([FREE_FALL * (np.arange(len(x.base_losses)) > 0) for x in self._replayed])
        distances = base_losses - losses[self.own.count : self.count]
        return np.asarray(-np.expm1(np.minimum(distances + margins, 0)) * shares)


def own_part(batch: Batch) -> Batch:
    return batch.own if isinstance(batch, Joined) else batch


def _announce(count: int) -> None:
    log.info("Writing the model's own replies to %d general prompts, so that it keeps chatting.", count)


#: Plain cross-entropy needs more tokens of each reply.
MIXED_REPLY_TOKENS = 32


def mixed_replies(base: LoadedModel, prompts: Sequence[list[int]], wanted_tokens: float) -> Exchanges:
    """Writes replies that train like the rest of the data, for steps that cannot take a term of their own."""
    prompts = prompts[: math.ceil(wanted_tokens / len(prompts[0]))]
    if not file_guards.owns_outputs():  # a dry run loads no weights, and needs only the lengths
        return Exchanges([(prompt, [0] * MIXED_REPLY_TOKENS) for prompt in prompts])

    def written() -> list[list[int]]:
        _announce(len(prompts))
        return base.write_replies(prompts, MIXED_REPLY_TOKENS)

    question = "mixed", prompts, MIXED_REPLY_TOKENS
    replies = cluster.current().on_first(lambda: cached_answer(base, question, list[list[int]], written))
    return Exchanges(list(zip(prompts, replies, strict=True)))


def prompts_that_fit(prompts: Sequence[list[int]], context: int, is_mixed: bool) -> list[list[int]]:
    if not prompts:
        raise SettingError("replay", "needs a chat model, and this one has no chat template")
    room = context - (MIXED_REPLY_TOKENS if is_mixed else REPLY_TOKENS)
    if fitting := [prompt for prompt in prompts if len(prompt) <= room]:
        return fitting
    raise SettingError("replay", f"needs {min(map(len, prompts)) - room} more tokens of -c")


#: So many records are read to tell what kind of data it is.
SAMPLED_RECORDS = 64
#: A longer prompt holds a text to work on, and so is unlike a general one.
LONGEST_QUESTION_TOKENS = 64


def is_ordinary_chat(prompts: list[list[int]], replies: list[str]) -> bool:
    """Whether the prompts are short and their replies, if there are any, are in sentences."""
    own_tokens = np.median(list(map(len, prompts))) - len(common_prefix(prompts))
    return bool(own_tokens <= LONGEST_QUESTION_TOKENS) and 2 * sum(map(is_prose, replies)) >= len(replies)


def teaches_a_style(corpus: Corpus, sequences: Array, tokenizer: Tokenizer) -> bool:
    """Whether these sequences are themselves ordinary chat, with varied replies.

    Such data shows how every prompt is to be answered. The base's replies would contradict it.
    """
    if not corpus.tally.has_replies or label_count(corpus):
        return False
    sampled = sequences[:: max(1, len(sequences) // SAMPLED_RECORDS)]
    exchanges = [last_exchange(corpus, each) for each in sampled]
    replies = [tokenizer.decode(reply.tolist()) for _, reply in exchanges]
    return bool(exchanges) and is_ordinary_chat([prompt.tolist() for prompt, _ in exchanges], replies)
