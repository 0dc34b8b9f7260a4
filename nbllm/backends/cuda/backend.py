"""Runs bound kernels on one card, and the copies to and from it."""

from collections.abc import Sequence

from nbllm.backends.cuda import (  # noqa: F401  (importing a kernel file registers its ops)
    activation,
    adafactor,
    attention,
    block_scales,
    convolution,
    decode_attention,
    delta_rule,
    experts,
    linear,
    loss,
    norm,
    optimizer,
    rope,
    rows,
)
from nbllm.backends.cuda.card import Card
from nbllm.backends.cuda.commands import Copy, commands_of
from nbllm.backends.cuda.compiler import KERNELS
from nbllm.backends.cuda.memory import CardBuffer, address_of
from nbllm.backends.cuda.sweep import joined
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import BufferType, DeviceArray, Launch
from nbllm.runtime.precision import EXACT, Precision


class CudaBackend:
    overlap = 8

    def __init__(self, card: Card, precision: Precision = EXACT) -> None:
        """A card without tensor cores stays exact, whatever `precision` allows."""
        self.card, self.name = card, card.name
        self.precision = precision if card.has_tensor_cores else EXACT
        self.buffer_type: BufferType = CardBuffer(card)

    def __str__(self) -> str:
        return f"{self.name} ({self.card.model}, {self.precision})"

    def _rounds(self, node: Node) -> bool:
        return self.precision.products_of(node) == "bf16"

    def reaches(self, buffer_type: BufferType) -> bool:
        return buffer_type is self.buffer_type

    def refusal(self, node: Node) -> str | None:
        return None if isinstance(node.op, ops.Transfer) else KERNELS.refusal(node)

    def scratch(self, node: Node) -> Sequence[Tensor]:
        if isinstance(node.op, ops.Transfer):
            return []
        return KERNELS.scratch(node, self.card.multiprocessors, bf16=self._rounds(node))

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        if isinstance(node.op, ops.Transfer):
            target, source = arrays
            return Copy(self.card, address_of(target), address_of(source), target.nbytes)
        return KERNELS.bind(node, arrays, bf16=self._rounds(node))

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        return self.card.capture(list(joined(commands_of(launches))))

    def run(self, launches: Sequence[Launch]) -> None:
        self.card.run(launches)
