"""A model's forward graph, from tokens to hidden states. Training, scoring and generation all build on it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from nbllm.graph import ops, recurrent
from nbllm.models.architectures import architecture_of
from nbllm.models.blocks import Blocks, KvCache
from nbllm.models.hyperparameters import WINDOW, Hyperparameters
from nbllm.models.weights import Weights
from nbllm.runtime.program import Program

#: llama.cpp writes these for any model with YaRN, and reads them for none of our architectures.
_UNREAD_IN_LLAMA_CPP = ("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor")


def _sharing_limit(blocks: Blocks) -> int:
    """Returns the most inputs that a segment may have and still share a prefix.

    A recurrent layer reads its rows in order, and a sliding window must reach a prefix's first token.
    """
    if any(isinstance(node.op, recurrent.DeltaRule | recurrent.Convolution) for node in blocks.graph.nodes):
        return 0
    return min((window for _, window in blocks.inputs if window), default=int(blocks.rows))


def _ignored_settings(size: Hyperparameters) -> list[str]:
    unused = size.unused_keys()
    found = []
    if WINDOW in unused and (window := size.count(WINDOW)) < size.context:
        found.append(f"a sliding window of {window} tokens")
    for key in _UNREAD_IN_LLAMA_CPP:
        if key in unused and (value := size.get(key, float)) != 1:
            found.append(f"{key} as {value:g}")
    return found


def _refuse_unused(weights: Weights, size: Hyperparameters) -> None:
    model = weights.model
    lead = f"nbllm's {model.architecture} has no use for the"
    risk = "ignoring it could give wrong results."
    if weights.unused:
        raise model.error(f"{lead} tensor {min(weights.unused)}, and {risk}")
    if keys := [f"{model.architecture}.{key}" for key in size.unused_keys()]:
        raise model.error(
            f"{lead} setting {keys[0]}, and {risk} If you know that it does not change the arithmetic, "
            f"add --ignore-key {','.join(keys)}. The perplexity should then equal llama-perplexity's."
        )


class Body:
    """A model's layers up to its head. Bodies with the same `Weights` share them within one program."""

    def __init__(
        self,
        weights: Weights,
        rows: int = 1,
        context: int = 1,
        cache: KvCache | None = None,
        share_prefix: bool = True,
    ) -> None:
        """Checks every tensor and setting of the file, and loads none. `context` is the window's length."""
        model = weights.model
        architecture = architecture_of(weights.model)
        model.require_readable_tensors()
        blocks = Blocks(weights, rows, context, architecture.BIASED, cache)
        self.blocks = blocks
        self.weights = weights
        self.rows = rows
        self.graph = blocks.graph
        x = architecture.forward(blocks)
        self.head = blocks.head
        #: What the head gets: the rows that are scored, or the last one of a prompt's stretch.
        self.hidden = blocks.scored(x)
        if cache and not cache.is_decoding:
            self.hidden = blocks.apply(ops.GetRows(), x, blocks.input("last_row"))
        #: The most inputs that a segment may have and still share a prefix.
        self.sharing_limit = _sharing_limit(blocks) if share_prefix else 0

        #: What the file records and llama.cpp does not apply to this architecture, in words.
        self.ignored = _ignored_settings(blocks.size)
        _refuse_unused(weights, blocks.size)

    def write_inputs(self, program: Program, values_of: Callable[[str, int], ArrayLike]) -> None:
        """Fills the graph's inputs. `values_of` gets each one's name, and its sliding window or 0."""
        for (name, window), tensor in self.blocks.inputs.items():
            program.write(tensor, np.array(values_of(name, window), np.int32, ndmin=1))
