"""Continues lists of tokens, one or many at once, with a KV cache."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nbllm.dtypes import Array
from nbllm.errors import NotFiniteError
from nbllm.generation.sampling import Sampler
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.blocks import KvCache
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.planning.budget import EFFICIENT_ROWS, Budget, start
from nbllm.runtime.program import Program
from nbllm.settings import MachineSettings
from nbllm.text.batches import in_groups


def _is_recurrent(weights: Weights) -> bool:
    cache = KvCache(1)
    Body(weights, cache=cache)
    return bool(cache.states)


class Decoder:
    """The graphs for generation, over one cache with a slot for each sequence.

    One graph reads a stretch of a prompt. The others add a token to one sequence, or to each of many.
    """

    def __init__(self, weights: Weights, context: int, rows: int, slots: int = 1) -> None:
        """A slot takes `context` tokens, and up to `rows` of a prompt go through the model at once."""
        self.weights, self.rows, self.context = weights, rows, context
        self.graphs: dict[str, Graph] = {}
        self.on_host, self.at_head = list[Tensor](), list[Tensor]()
        self._passes: dict[str, tuple[Body, Tensor]] = {}
        #: A recurrent state belongs to one sequence.
        self.slots = 1 if slots == 1 or _is_recurrent(weights) else slots
        # Attention reads as far as a short stretch's padding reaches. Padding is written to the last row.
        self.cache = KvCache(self.slots * context + rows)
        decoding = replace(self.cache, is_decoding=True)
        if rows > 1:
            self._add("prompt", Body(weights, rows, context, self.cache))
        for size in {1, self.slots}:
            self._add(f"decode {size}", Body(weights, size, context, decoding))

    def _add(self, name: str, body: Body) -> None:
        logits = body.head.logits(body.graph, body.hidden)
        logits.role = Role.RESULT
        self.graphs[name], self._passes[name] = body.graph, (body, logits)

    def read(self, program: Program, tokens: Sequence[int], past: int, slot: int = 0) -> Array:
        """Adds tokens to the `past` ones in a slot, and gives the logits of the next."""
        for state in self.cache.states.values() if past == 0 else ():
            program.write(state, np.zeros(state.shape, np.float32))
        if len(tokens) == 1:
            return np.asarray(self.decode(program, tokens, [past], [slot])[0])
        positions = past + np.arange(self.rows)
        logits = self._run(program, "prompt", tokens, positions, np.full(self.rows, slot * self.context))
        return np.asarray(logits[0])

    def decode(
        self, program: Program, tokens: Sequence[int], pasts: Sequence[int], slots: Sequence[int]
    ) -> Array:
        """Adds a token to each of some slots, and gives a row of logits for each."""
        size = 1 if len(tokens) == 1 else self.slots
        padding = 0, size - len(tokens)
        firsts = np.pad(np.multiply(slots, self.context), padding, constant_values=self.cache.rows - 1)
        return self._run(program, f"decode {size}", tokens, np.pad(pasts, padding), firsts)[: len(tokens)]

    def _run(
        self, program: Program, graph: str, tokens: Sequence[int], positions: Array, firsts: Array
    ) -> Array:
        """For each of the graph's rows, `firsts` has the row of the cache at which its sequence begins."""
        body, logits = self._passes[graph]
        places, is_token = firsts + positions, np.arange(body.rows) < len(tokens)
        values: dict[str, ArrayLike] = {
            "tokens": np.pad(tokens, (0, body.rows - len(tokens))),
            "positions": np.where(is_token, positions, 0),
            "places": np.where(is_token, places, self.cache.rows - 1),
            "past": places[0],
            "last_row": len(tokens) - 1,
            "zeros": 0,
        }

        def values_of(name: str, window: int) -> ArrayLike:
            if name == "starts":
                return np.maximum(firsts, places - window + 1) if window else firsts
            if name == "latest_rows":
                return len(tokens) + np.arange(body.blocks.inputs[name, window].shape[0])
            return values[name]

        body.write_inputs(program, values_of)
        program.run(graph)
        found = program.read(logits)
        if not math.isfinite(found.min() + found.max()):
            raise NotFiniteError("The model's logits are not finite: its weights are damaged.")
        return found


class Generator:
    def __init__(self, decoder: Decoder, program: Program) -> None:
        """The program may have other graphs too, such as those that train its weights."""
        self._decoder, self.program, self.cache = decoder, program, decoder.cache
        #: The tokens whose keys and values are in the cache.
        self.tokens: list[int] = []
        #: In the model: for the prompt, and then for each later token.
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

    def continuation(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        cached: int = 0,
        before_last: Callable[[], object] | None = None,
    ) -> Iterator[int]:
        """The first `cached` tokens are in the cache already. The caller stops within the context.

        `before_last` is called when all of the prompt but its last token has just been added to the cache.
        """
        self.tokens, self.seconds, new = list(prompt[:cached]), [], prompt[cached:]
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
        samplers: Sequence[Sampler],
        limit: int,
        end_ids: Collection[int] = (),
    ) -> list[list[int]]:
        """Each ends with one of `end_ids`, at `limit` tokens, or when its slot is full.

        Many are decoded at once, and a waiting prompt takes the slot of any that ends.
        """
        decoder, written = self._decoder, [list[int]() for _ in prompts]
        waiting, free = deque(range(len(prompts))), list(range(decoder.slots))
        #: The number of the prompt in each slot that is taken.
        active: dict[int, int] = {}

        def extend(slot: int, logits: Array) -> None:
            number = active[slot]
            earlier = [*prompts[number], *written[number]]
            written[number].append(token := samplers[number].choose(logits, earlier))
            if token in end_ids or len(written[number]) == limit or len(earlier) == decoder.context:
                del active[slot]
                free.append(slot)

        while waiting or active:
            while waiting and free:
                slot = free.pop()
                active[slot] = waiting.popleft()
                extend(slot, self._read(prompts[active[slot]], 0, slot))
            if slots := list(active):
                tokens = [written[number][-1] for number in active.values()]
                pasts = [len(prompts[number]) + len(written[number]) - 1 for number in active.values()]
                for slot, logits in zip(
                    slots, decoder.decode(self.program, tokens, pasts, slots), strict=True
                ):
                    extend(slot, logits)
        return written


def load_generator(
    weights: Weights,
    context: int,
    prompt_tokens: int,
    settings: MachineSettings,
    slots: int = 1,
    quietly: bool = False,
) -> Generator:
    """It is planned for prompts of `prompt_tokens`, and for `slots` texts of `context` in all."""
    budget, limits = Budget(settings), [EFFICIENT_ROWS, EFFICIENT_ROWS // 8]
    if settings.micro_batch_size is not None:
        limits = [settings.micro_batch_size or prompt_tokens]
    sizes = (math.ceil(prompt_tokens / math.ceil(prompt_tokens / limit)) for limit in limits)
    plan = budget.choose(Decoder(weights, context, rows, slots) for rows in sizes)
    plan = budget.checked(plan, lambda: "Lower -n or -c, or use a smaller quantization.")
    return Generator(plan.work, start(plan, quietly))
