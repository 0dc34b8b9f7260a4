"""Continues lists of tokens, one or many at once, with a KV cache."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm.backends.cpu.gemm.panels import KeptWeights
from nbllm.dtypes import Array
from nbllm.inference.decoder import PASS_SIZES, Decoder, Row, is_recurrent
from nbllm.inference.sampling import Chooser
from nbllm.models.weights import Weights
from nbllm.planning.budget import EFFICIENT_ROWS, Budget, start
from nbllm.runtime.program import Program
from nbllm.text.batches import in_groups
from nbllm.text.tokenizer import common_prefix, shared_start

#: More sequences at once gain little, and their keys and values take much memory.
MOST_SLOTS = 64
MOST_CACHED_TOKENS = 2**15
#: Among many prompts, one that has this many tokens left is read by itself, as its attention is then faster.
LONG_STRETCH = 128
#: A shorter beginning is read as quickly as it is copied.
LEAST_SHARED_TOKENS = 4
#: So many of the next prompts are asked whether they could copy the beginning of one.
LOOKED_AHEAD = 16


@dataclass
class _Sequence:
    number: int
    #: The prompt's, and then those that are written.
    tokens: list[int]
    #: How many of them are in the cache.
    cached: int = 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached


class Generator:
    def __init__(self, decoder: Decoder, program: Program, packed: KeptWeights | None = None) -> None:
        """The program may have other graphs too, such as those that train its weights."""
        self.packed = packed
        self._decoder = decoder
        self.program = program
        self.cache = decoder.cache
        self.context = decoder.context
        #: The tokens whose keys and values are in the cache.
        self.tokens: list[int] = []
        #: The time in the model: for the prompt, and then for each later token.
        self.seconds: list[float] = []

    def _read(self, tokens: Sequence[int], past: int, slot: int = 0) -> Array:
        for stretch in in_groups(tokens, self._decoder.rows):
            logits = self._decoder.read(self.program, stretch, past, slot)
            past += len(stretch)
        return logits

    def _append(self, tokens: Sequence[int]) -> Array:
        logits = self._read(tokens, len(self.tokens))
        self.tokens += tokens
        return logits

    def usable_for(self, prompt: Sequence[int]) -> int:
        """Counts the prompt's tokens that the cache has already. A recurrent state cannot be wound back."""
        return 0 if self.cache.states else shared_start(self.tokens, prompt[:-1])

    def continuation(
        self,
        prompt: Sequence[int],
        sampler: Chooser,
        cached: int = 0,
        before_last: Callable[[], object] | None = None,
    ) -> Iterator[int]:
        """The first `cached` tokens are in the cache already. The caller stops within the context.

        `before_last` is called when all of the prompt but its last token has just been added to the cache.
        """
        self.tokens = list(prompt[:cached])
        self.seconds = []
        new = prompt[cached:]
        while True:
            started = time.perf_counter()
            if before_last and len(new) > 1:
                self._append(new[:-1])
                before_last()
                new = new[-1:]
            logits = self._append(new)
            new = [sampler.choose(logits, self.tokens)]
            self.seconds.append(time.perf_counter() - started)
            yield new[0]

    def continuations(
        self,
        prompts: Sequence[Sequence[int]],
        samplers: Sequence[Chooser],
        limit: int | Sequence[int],
        end_ids: Collection[int] = (),
        on_ended: Callable[[int, list[int]], object] | None = None,
    ) -> list[list[int]]:
        """Writes a reply to each prompt, up to one of `end_ids`, its `limit` or the end of its slot.

        A waiting prompt takes the slot of any that ends, and keeps the beginning that they have in common.
        What neighbouring prompts begin with is read once. `on_ended` gets each prompt's number and reply.
        """
        decoder = self._decoder
        limits = np.broadcast_to(limit, len(prompts)).tolist()
        written = [list[int]() for _ in prompts]
        waiting = deque(_Sequence(number, list(prompt)) for number, prompt in enumerate(prompts))
        prefix = self._share_prefix(prompts)
        #: The tokens that each free slot holds.
        free = dict.fromkeys(reversed(range(min(decoder.slots, len(prompts)))), prefix)
        active: dict[int, _Sequence] = {}
        latest = 0, _Sequence(0, [])
        while waiting or active:
            while waiting and free:
                slot, held = free.popitem()
                sequence = waiting.popleft()
                sequence.cached = 0 if self.cache.states else shared_start(held, sequence.tokens[:-1])
                if decoder.shares_prompts:
                    self._share_start(sequence, slot, *latest, waiting)
                active[slot] = sequence
                latest = slot, sequence
            for slot, logits in self._advance(active):
                sequence = active[slot]
                token = samplers[sequence.number].choose(logits, sequence.tokens)
                written[sequence.number].append(token)
                is_at_limit = len(written[sequence.number]) == limits[sequence.number]
                if token in end_ids or is_at_limit or len(sequence.tokens) == decoder.context:
                    free[slot] = active.pop(slot).tokens
                    if on_ended:
                        on_ended(sequence.number, written[sequence.number])
                else:
                    sequence.tokens.append(token)
        return written

    def _share_prefix(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Reads once what all the prompts begin with, such as a system prompt, and gives it to every slot."""
        decoder = self._decoder
        slots = min(decoder.slots, len(prompts))
        if slots < 2:
            return []
        prefix = common_prefix([list(prompt[:-1]) for prompt in prompts])
        if len(prefix) < LEAST_SHARED_TOKENS:
            return []
        sequence = _Sequence(0, prefix)
        while sequence.unread:
            self._advance({0: sequence})
        for slot in range(1, slots):
            decoder.copy(self.program, 0, slot, range(len(prefix)))
        return prefix

    def _share_start(
        self, sequence: _Sequence, slot: int, latest_slot: int, latest: _Sequence, waiting: deque[_Sequence]
    ) -> None:
        """Copies what a prompt shares with the one before it, and reads at once what the next can copy."""
        prompt = sequence.tokens[:-1]
        copied = range(sequence.cached, min(latest.cached, shared_start(latest.tokens, prompt)))
        if len(copied) >= LEAST_SHARED_TOKENS:
            self._decoder.copy(self.program, latest_slot, slot, copied)
            sequence.cached = copied.stop
        shared = [shared_start(each.tokens, prompt) for each in itertools.islice(waiting, LOOKED_AHEAD)]
        # Reading ahead takes a whole pass, however few its tokens are.
        if sum(max(0, each - sequence.cached) for each in shared) >= self._decoder.rows:
            self._read(prompt[sequence.cached : max(shared)], sequence.cached, slot)
            sequence.cached = max(shared)

    def _advance(self, active: dict[int, _Sequence]) -> list[tuple[int, Array]]:
        """Reads as many new tokens as one pass takes. Gives the next logits of each slot that has no more."""
        decoder = self._decoder
        rows = list[Row]()
        wanted = dict[int, int]()
        if decoder.slots == 1:
            (sequence,) = active.values()
            logits = self._read(sequence.tokens[sequence.cached :], sequence.cached)
            sequence.cached = len(sequence.tokens)
            return [(0, logits)]
        for slot, sequence in active.items():
            while 1 < decoder.rows < sequence.unread:
                self._read(sequence.tokens[sequence.cached :][: decoder.rows], sequence.cached, slot)
                sequence.cached += decoder.rows
        room = self._pass_size(sum(each.unread for each in active.values()), len(active))
        for slot, sequence in sorted(active.items(), key=lambda each: each[1].unread):
            positions = range(sequence.cached, len(sequence.tokens))[: room - len(rows)]
            rows += [Row(sequence.tokens[at], at, slot) for at in positions]
            sequence.cached += len(positions)
            if not sequence.unread:
                wanted[slot] = len(rows) - 1
        return list(zip(wanted, decoder.decode(self.program, rows, list(wanted.values())), strict=True))

    def _pass_size(self, unread: int, sequences: int) -> int:
        """Padding costs as much as tokens do. So a pass is full, unless that would leave a sequence out."""
        sizes = self._decoder.sizes
        full = max(size for size in sizes if size <= unread)
        return full if full >= sequences else unread if unread <= sizes[-1] else sizes[-1]


def slots_for(weights: Weights, context: int, sequences: int) -> int:
    if is_recurrent(weights):  # a recurrent state belongs to one sequence
        return 1
    room = max(size for size in PASS_SIZES if size <= max(1, MOST_CACHED_TOKENS // context))
    return min(sequences, MOST_SLOTS, room)


def load_generator(
    weights: Weights,
    context: int,
    prompt_tokens: int,
    budget: Budget,
    slots: int = 1,
    quietly: bool = False,
    roomy_context: int | None = None,
) -> Generator:
    """Plans for prompts of `prompt_tokens`, and for up to `slots` texts of `context` tokens each.

    A `roomy_context` is taken if it fits in memory, with graphs for prompts of any length.
    """
    asked_rows = budget.machine.settings.micro_batch_size

    def decoders() -> Iterator[Decoder]:
        if roomy_context:
            *shorter, rows = [size for size in PASS_SIZES[2:] if size <= (asked_rows or size)] or [1]
            yield Decoder(weights, roomy_context, rows, shorter=shorter)
        if slots > 1:
            most = slots_for(weights, context, slots)
            stretch = LONG_STRETCH if prompt_tokens > LONG_STRETCH else 1
            for count in (most, most // 4, most // 16):
                if count > 1:
                    yield Decoder(weights, context, stretch, count)
        limits = (
            [EFFICIENT_ROWS, EFFICIENT_ROWS // 8] if asked_rows is None else [asked_rows or prompt_tokens]
        )
        for limit in limits:
            yield Decoder(weights, context, math.ceil(prompt_tokens / math.ceil(prompt_tokens / limit)))

    plan = budget.checked(budget.choose(decoders()), lambda: "Lower -n or -c, or use a smaller quantization.")
    if plan.work.slots > 1:
        plan = budget.with_packed_weights(plan)
    return Generator(plan.work, start(plan, quietly), plan.packed)
