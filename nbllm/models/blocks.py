"""The blocks that architectures are made of. Each adds nodes to a graph, and finds its weights by name."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import DType
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.graph import ops
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.weights import Tuning, Weights


@dataclass
class Inputs:
    """The graph's side of a `Batch`."""

    tokens: Tensor
    positions: Tensor
    starts: Tensor
    scored_rows: Tensor
    targets: Tensor
    count: Tensor

    @classmethod
    def for_rows(cls, rows: int) -> "Inputs":
        shapes = {name: (1 if name == "count" else rows,) for name in cls.__dataclass_fields__}
        return cls(**{name: Tensor(name, shape, DType.I32, Role.INPUT) for name, shape in shapes.items()})


class Blocks:
    def __init__(self, model: ModelFile, rows: int, tuning: Tuning) -> None:
        self.model = model
        self.size = Hyperparameters.read(model)
        self.graph = Graph()
        self.inputs = Inputs.for_rows(rows)
        self.weights = Weights(model, tuning)
        self.linear_weights: list[str] = []
        #: The nodes of each transformer block.
        self.spans: list[range] = []

    def layers(self) -> Iterator[str]:
        """Yields each transformer block's name, and notes the nodes that the caller adds for it."""
        for number in range(self.size.layers):
            start = len(self.graph.nodes)
            yield f"blk.{number}"
            self.spans.append(range(start, len(self.graph.nodes)))

    def _plus_low_rank(self, y: Tensor, narrow: Tensor, b: Tensor, scale: float) -> Tensor:
        """An adapter works on the activations, so that no matrix of the weight's size is ever formed."""
        scaled = self.graph.apply(ops.Copy(scale), narrow, name=f"{narrow.name}.scaled")
        return self.graph.apply(ops.Linear(), scaled, b, y, name=y.name)

    def embedding(self) -> Tensor:
        table, tokens = (
            self.weights.take(EMBEDDING, self.size.vocabulary, self.size.width),
            self.inputs.tokens,
        )
        y = self.graph.apply(ops.GetRows(), table, tokens, name="token_embd")
        for a, b, scale in self.weights.pairs(EMBEDDING):
            y = self._plus_low_rank(
                y, self.graph.apply(ops.GetRows(), a, tokens, name="token_embd.lora"), b, scale
            )
        return y

    def linear(self, name: str, x: Tensor, outputs: int, residual: Tensor | None = None) -> Tensor:
        weight = self.weights.take(f"{name}.weight", outputs, x.shape[1])
        self.linear_weights.append(weight.name)
        y = self.graph.apply(ops.Linear(), x, weight, *([residual] if residual else []), name=name)
        for a, b, scale in self.weights.pairs(weight.name):
            y = self._plus_low_rank(y, self.graph.apply(ops.Linear(), x, a, name=f"{name}.lora"), b, scale)
        return y

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights.take(f"{name}.weight", x.shape[1])
        return self.graph.apply(ops.Norm(self.size.norm_epsilon), x, weight, name=name)

    @functools.cached_property
    def _rope_table(self) -> Tensor:
        size, pairs = self.size, self.size.rope_size // 2
        frequencies = np.zeros(size.head_size // 2)  # the pairs past rope_size never turn
        frequencies[:pairs] = size.rope_base ** -(np.arange(pairs) / pairs) / size.rope_stretch
        if "rope_freqs.weight" in self.model.tensors:  # Llama 3 slows its long wavelengths by these factors
            factors = self.weights.stored("rope_freqs.weight", (pairs,)).floats()
            if not (factors > 0).all():
                raise self.model.error("rope_freqs.weight has a factor that is not positive.")
            frequencies[:pairs] /= factors
        constant = Tensor(
            "rope_freqs", frequencies.shape, role=Role.WEIGHT, load=StoredTensor.of(frequencies).load
        )
        return self.graph.apply(
            ops.RopeTable(size.head_size), self.inputs.positions, constant, name="rope_table"
        )

    def rope(self, x: Tensor) -> Tensor:
        return self.graph.apply(ops.Rope(), x, self._rope_table, name=f"{x.name}.rope")

    def _queries_keys_values(self, layer: str, x: Tensor) -> list[Tensor]:
        q_width, kv_width = self.size.heads * self.size.head_size, self.size.kv_heads * self.size.head_size
        widths = {"q": q_width, "k": kv_width, "v": kv_width}
        if f"{layer}.attn_qkv.weight" not in self.model.tensors:
            return [self.linear(f"{layer}.attn_{part}", x, width) for part, width in widths.items()]
        fused = self.linear(f"{layer}.attn_qkv", x, sum(widths.values()))
        return [
            fused.columns(*span) for span in itertools.pairwise([0, *itertools.accumulate(widths.values())])
        ]

    def self_attention(self, layer: str, x: Tensor, residual: Tensor) -> Tensor:
        q, k, v = self._queries_keys_values(layer, x)
        op = ops.Attention(self.size.head_size, self.size.head_size**-0.5)
        mixed = self.graph.apply(op, self.rope(q), self.rope(k), v, self.inputs.starts, name=f"{layer}.attn")
        return self.linear(f"{layer}.attn_output", mixed, self.size.width, residual)

    def gated_feed_forward(self, layer: str, x: Tensor, residual: Tensor) -> Tensor:
        gate = self.linear(f"{layer}.ffn_gate", x, self.size.feed_forward)
        up = self.linear(f"{layer}.ffn_up", x, self.size.feed_forward)
        hidden = self.graph.apply(ops.Activation(ops.Curve.SILU), gate, up, name=f"{layer}.ffn")
        return self.linear(f"{layer}.ffn_down", hidden, self.size.width, residual)

    def output_loss(self, x: Tensor) -> tuple[Tensor, ...]:
        """The loss and the top choice of each scored row. A model with no head uses its embedding."""
        name = HEAD if HEAD in self.model.tensors else EMBEDDING
        head = self.weights.take(name, self.size.vocabulary, self.size.width)
        scored = self.graph.apply(ops.GetRows(), x, self.inputs.scored_rows, name="output.scored")
        return self.graph.apply_all(
            ops.OutputLoss(), scored, head, self.inputs.targets, self.inputs.count, name="loss"
        )
