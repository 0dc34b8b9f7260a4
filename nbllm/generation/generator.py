"""Continues a list of tokens, with a KV cache."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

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


class Decoder:
    """The graphs for generation: one for a stretch of the prompt and one for a token, over one cache."""

    def __init__(self, weights: Weights, context: int, rows: int) -> None:
        """The cache takes `context` tokens, and up to `rows` of them go through the model at once."""
        self.weights, self.rows = weights, rows
        # The padding of a short stretch is written too, beyond the tokens that count.
        self.cache = KvCache(context + rows - 1)
        self.graphs: dict[str, Graph] = {}
        self.on_host, self.at_head = list[Tensor](), list[Tensor]()
        self._passes: dict[int, tuple[Body, Tensor]] = {}
        for size in {1, rows}:
            body = Body(weights, size, context, self.cache)
            logits = body.head.logits(body.graph, body.hidden)
            logits.role = Role.RESULT
            self.graphs[f"decode {size}"] = body.graph
            self._passes[size] = body, logits

    def run(self, program: Program, tokens: Sequence[int], past: int) -> Array:
        """Adds tokens to the `past` ones in the cache, and gives the logits of the next."""
        body, logits = self._passes[1 if len(tokens) == 1 else self.rows]
        places, padding = past + np.arange(body.rows), (0, body.rows - len(tokens))
        for state in self.cache.states.values() if past == 0 else ():
            program.write(state, np.zeros(state.shape, np.float32))

        def values_of(name: str, window: int) -> ArrayLike:
            values: dict[str, ArrayLike] = {
                "tokens": np.pad(tokens, padding),
                "positions": np.pad(places[: len(tokens)], padding),
                "starts": np.maximum(0, places - window + 1) if window else 0,
                "past": past,
                "last_row": len(tokens) - 1,
                "latest_rows": len(tokens) + np.arange(body.blocks.inputs[name, window].shape[0]),
                "zeros": 0,
            }
            return values[name]

        body.write_inputs(program, values_of)
        program.run(f"decode {body.rows}")
        return np.asarray(program.read(logits)[0])


class Generator:
    def __init__(self, decoder: Decoder, program: Program) -> None:
        """The program may have other graphs too, such as those that train its weights."""
        self._decoder, self.program, self.cache = decoder, program, decoder.cache
        #: The tokens whose keys and values are in the cache.
        self.tokens: list[int] = []
        #: In the model: for the prompt, and then for each later token.
        self.seconds: list[float] = []

    def _read(self, tokens: Sequence[int]) -> Array:
        for stretch in in_groups(tokens, self._decoder.rows):
            logits = self._decoder.run(self.program, stretch, len(self.tokens))
            self.tokens += stretch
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
                self._read(new[:-1])
                before_last()
                new = new[-1:]
            logits = self._read(new)
            if not math.isfinite(logits.min() + logits.max()):
                raise NotFiniteError("The model's logits are not finite: its weights are damaged.")
            new = [sampler.choose(logits, self.tokens)]
            self.seconds.append(time.perf_counter() - started)
            yield new[0]


def load_generator(
    weights: Weights, context: int, prompt_tokens: int, settings: MachineSettings, quietly: bool = False
) -> Generator:
    """It is planned for prompts of `prompt_tokens`, and texts of `context` in all."""
    budget, limits = Budget(settings), [EFFICIENT_ROWS, EFFICIENT_ROWS // 8]
    if settings.micro_batch_size is not None:
        limits = [settings.micro_batch_size or prompt_tokens]
    sizes = (math.ceil(prompt_tokens / math.ceil(prompt_tokens / limit)) for limit in limits)
    plan = budget.choose(Decoder(weights, context, rows) for rows in sizes)
    plan = budget.checked(plan, lambda: "Lower -n or -c, or use a smaller quantization.")
    return Generator(plan.work, start(plan, quietly))
