"""The graphs for generation, over one KV cache with a slot for each sequence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbllm.dtypes import Array, DType
from nbllm.errors import NotFiniteError
from nbllm.graph import ops
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.blocks import KvCache
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.runtime.program import Program

#: A pass takes the smallest of these numbers of rows that holds its tokens.
PASS_SIZES = (1, 4, 16, 32, 64, 128, 256)
#: The graph that copies keys and values from one slot to another, and the tokens that it takes at a time.
COPY = "copy"
COPIED_ROWS = 64


class Row(NamedTuple):
    """A token at its position in a slot's sequence."""

    token: int
    position: int
    slot: int


def is_recurrent(weights: Weights) -> bool:
    cache = KvCache(1)
    Body(weights, cache=cache)
    return bool(cache.states)


class Decoder:
    """One graph reads a long stretch of one prompt. The others take tokens of any sequences, in any mix."""

    def __init__(
        self, weights: Weights, context: int, rows: int, slots: int = 1, shorter: Sequence[int] = ()
    ) -> None:
        """A slot takes `context` tokens, and a stretch has `rows`. A recurrent model has one slot.

        Each of the `shorter` sizes, in rising order, gets a graph too, so a short prompt needs less padding.
        """
        self.weights = weights
        self.rows = rows
        self.context = context
        self.slots = slots
        self.graphs: dict[str, Graph] = {}
        self.on_host = list[Tensor]()
        self.at_head = list[Tensor]()
        self._passes: dict[str, tuple[Body, Tensor]] = {}
        # Attention reads as far as a short stretch's padding reaches. Padding is written to the last row.
        self.cache = KvCache(slots * context + rows)
        self._prompt_graphs = {size: f"prompt {size}" for size in shorter}
        if rows > 1:
            self._prompt_graphs[rows] = "prompt"
        for size, name in self._prompt_graphs.items():
            self._add(name, Body(weights, size, context, self.cache))
        most = 1 if slots == 1 else min(16 * slots, slots * context)
        self.sizes = [size for size in PASS_SIZES if size <= most]
        for size in self.sizes:
            self._add(f"decode {size}", Body(weights, size, context, replace(self.cache, is_decoding=True)))
        self._sources, self._places = (
            Tensor(name, (COPIED_ROWS,), DType.I32, Role.INPUT) for name in ("copied_from", "copied_to")
        )
        #: Whether it is quick at reading a whole prompt for one slot, to copy it to others.
        self.shares_prompts = slots > 1 and rows > 1
        if slots > 1:
            self.graphs[COPY] = graph = Graph()
            for name, table in self.cache.tensors.items():
                copied = graph.apply(ops.GetRows(), table, self._sources, name=f"copy of {name}")
                self.cache.extended(graph, name, copied, self._places)

    def _add(self, name: str, body: Body) -> None:
        hidden = body.hidden
        if hidden.shape[0] > 1:  # the head is large, and each slot needs it for one row at most
            wanted = body.blocks.input("wanted_rows", size=min(body.rows, self.slots))
            hidden = body.graph.apply(ops.GetRows(), hidden, wanted, name="wanted")
        logits = body.head.logits(body.graph, hidden)
        logits.role = Role.RESULT
        self.graphs[name] = body.graph
        self._passes[name] = body, logits

    def read(self, program: Program, tokens: Sequence[int], past: int, slot: int = 0) -> Array:
        """Adds a stretch of tokens to the `past` ones in a slot, and gives the logits of the next."""
        for state in self.cache.states.values() if past == 0 else ():
            program.write(state, np.zeros(state.shape, np.float32))
        if len(tokens) == 1:
            return np.asarray(self.decode(program, [Row(tokens[0], past, slot)], [0])[0])
        rows = next(size for size in self._prompt_graphs if size >= len(tokens))
        positions = past + np.arange(rows)
        firsts = np.full(rows, slot * self.context)
        return np.asarray(self._run(program, self._prompt_graphs[rows], tokens, positions, firsts, [0])[0])

    def copy(self, program: Program, source: int, slot: int, positions: range) -> None:
        """Gives `slot` the keys and values that the slot `source` has at those positions."""
        for start in positions[::COPIED_ROWS]:
            copied = start + np.arange(COPIED_ROWS, dtype=np.int32)
            is_token = copied < positions.stop
            for tensor, first in (
                (self._sources, source * self.context),
                (self._places, slot * self.context),
            ):
                program.write(tensor, np.where(is_token, first + copied, self.cache.rows - 1))
            program.run(COPY)

    def graph_for(self, rows: int) -> str:
        return f"decode {next(size for size in self.sizes if size >= rows)}"

    def decode(self, program: Program, rows: Sequence[Row], wanted: Sequence[int]) -> Array:
        """Adds each row's token to its slot, and gives the logits that follow the `wanted` rows.

        All keys and values are written before any is read, so a row may follow another of the same pass.
        """
        graph = self.graph_for(len(rows))
        tokens, positions, slots = zip(*rows, strict=True)
        padding = 0, self._passes[graph][0].rows - len(rows)
        firsts = np.pad(np.multiply(slots, self.context), padding, constant_values=self.cache.rows - 1)
        return self._run(program, graph, tokens, np.pad(positions, padding), firsts, wanted)

    def _run(
        self,
        program: Program,
        graph: str,
        tokens: Sequence[int],
        positions: Array,
        firsts: Array,
        wanted: Sequence[int],
    ) -> Array:
        """`firsts` has, for each of the graph's rows, the row of the cache at which its sequence begins."""
        body, logits = self._passes[graph]
        places = firsts + positions
        is_token = np.arange(body.rows) < len(tokens)
        values: dict[str, ArrayLike] = {
            "tokens": np.pad(tokens, (0, body.rows - len(tokens))),
            "positions": np.where(is_token, positions, 0),
            "places": np.where(is_token, places, self.cache.rows - 1),
            "past": places[0],
            "last_row": len(tokens) - 1,
            "wanted_rows": np.pad(np.array(wanted, int), (0, logits.shape[0] - len(wanted))),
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
        return found[: len(wanted)]
