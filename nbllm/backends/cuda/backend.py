"""Runs bound kernels on one card, and the copies to and from it."""

from collections.abc import Sequence

from nbllm.backends.cuda import (  # noqa: F401  (importing a kernel file registers its ops)
    activation,
    attention,
    convolution,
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
from nbllm.backends.cuda.compiler import KERNELS
from nbllm.backends.cuda.memory import CardBuffer, address_of
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import BufferType, DeviceArray, Launch


class CudaBackend:
    def __init__(self, card: Card, bf16: bool = False) -> None:
        """`bf16` puts the large products on tensor cores, if the card has them."""
        self.card, self.name, self.bf16 = card, card.name, bf16 and card.has_tensor_cores
        self.buffer_type: BufferType = CardBuffer(card)

    def __str__(self) -> str:
        return f"{self.name} ({self.card.model}{', bf16 products' * self.bf16})"

    def reaches(self, buffer_type: BufferType) -> bool:
        return buffer_type is self.buffer_type

    def refusal(self, node: Node) -> str | None:
        return None if isinstance(node.op, ops.Transfer) else KERNELS.refusal(node)

    def scratch(self, node: Node) -> Sequence[Tensor]:
        if isinstance(node.op, ops.Transfer):
            return []
        return KERNELS.scratch(node, self.card.multiprocessors, bf16=self.bf16)

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        if isinstance(node.op, ops.Transfer):
            target, source = arrays
            return lambda: self.card.copy(address_of(target), address_of(source), target.nbytes)
        return KERNELS.bind(node, arrays, bf16=self.bf16)

    def run(self, launches: Sequence[Launch]) -> None:
        self.card.run(launches)
