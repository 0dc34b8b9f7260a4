"""A model's graphs for generation: one for a stretch of the prompt and one for a token, over one KV cache."""

from collections.abc import Sequence

import numpy as np

from nbllm.dtypes import Array
from nbllm.formats.model_file import ModelFile
from nbllm.graph import ops
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.architectures import architecture_of
from nbllm.models.blocks import Blocks, KvCache
from nbllm.models.weights import Tuning, Weights
from nbllm.runtime.program import Program


class Decoder:
    def __init__(self, model: ModelFile, tuning: Tuning, context: int, rows: int) -> None:
        """The cache takes `context` tokens, and up to `rows` of them go through the model at once."""
        architecture, self.rows = architecture_of(model), rows
        # The padding of a short stretch is written too, beyond the tokens that count.
        self.cache, self.weights = KvCache(context + rows - 1), Weights(model, tuning)
        self.graphs: dict[str, Graph] = {}
        self.on_host, self.at_head = list[Tensor](), list[Tensor]()
        self._passes: dict[int, tuple[Blocks, Tensor]] = {}
        for size in {1, rows}:
            blocks = Blocks(model, size, context, self.weights, architecture.BIASED, self.cache)
            last = blocks.apply(ops.GetRows(), architecture.forward(blocks), blocks.input("last_row"))
            logits = blocks.head.logits(blocks.graph, last)
            logits.role = Role.RESULT
            self.graphs[str(size)], self._passes[size] = blocks.graph, (blocks, logits)

    def run(self, program: Program, tokens: Sequence[int], past: int) -> Array:
        """Adds tokens to the `past` ones in the cache, and gives the logits of the next."""
        size = 1 if len(tokens) == 1 else self.rows
        (blocks, logits), places = self._passes[size], past + np.arange(size)
        padding = 0, size - len(tokens)
        for state in self.cache.states.values() if past == 0 else ():
            program.write(state, np.zeros(state.shape, np.float32))
        for (name, window), tensor in blocks.inputs.items():
            values = {
                "tokens": np.pad(tokens, padding),
                "positions": np.pad(places[: len(tokens)], padding),
                "starts": np.maximum(0, places - window + 1) if window else 0,
                "past": past,
                "last_row": len(tokens) - 1,
                "latest_rows": len(tokens) + np.arange(tensor.shape[0]),
                "zeros": 0,
            }[name]
            program.write(tensor, np.array(values, np.int32, ndmin=1))
        program.run(str(size))
        return np.asarray(program.read(logits)[0])
