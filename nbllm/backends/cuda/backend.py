"""Runs bound kernels on one card, and the copies to and from it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nbllm.backends.cuda.compiler import KERNELS
from nbllm.backends.cuda.driver.card import Card, SketchCard
from nbllm.backends.cuda.driver.commands import Copy, commands_of
from nbllm.backends.cuda.driver.memory import CardBuffer, Workspace, address_of, takes_workspace
from nbllm.backends.cuda.ops import (  # noqa: F401  (importing a kernel file registers its ops)
    activation,
    adafactor,
    attention,
    decode_attention,
    experts,
    linear,
    lora,
    loss,
    norm,
    optimizer,
    recurrent,
    rope,
    rows,
)
from nbllm.backends.cuda.ops.sweep import joined
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import BufferType, DeviceArray, Launch
from nbllm.runtime.precision import EXACT, Precision


class Sketch(NamedTuple):
    """A node's commands, bound to no memory, and the bytes of a workspace that they take."""

    launch: Launch
    workspace_bytes: int


def _takes_workspace(node: Node) -> bool:
    return KERNELS.implementations[type(node.op)].scratch is takes_workspace


class CudaBackend:
    overlap = 8

    def __init__(self, card: Card, precision: Precision = EXACT) -> None:
        """Wraps a card. One without tensor cores stays in float32, whatever `precision` allows."""
        self.card = card
        self.name = card.name
        self.precision = precision if card.has_tensor_cores else EXACT
        self.buffer_type: BufferType = CardBuffer(card)
        #: A model repeats its blocks, so few of its nodes differ in anything that these depend on.
        self._sketches: dict[tuple[Any, ...], Sketch] = {}

    def __str__(self) -> str:
        return f"{self.name} ({self.card.model}, {self.precision})"

    def reaches(self, buffer_type: BufferType) -> bool:
        return buffer_type is self.buffer_type

    def refusal(self, node: Node) -> str | None:
        return None if isinstance(node.op, ops.Transfer) else KERNELS.refusal(node)

    def bf16_positions(self, node: Node) -> Collection[int] | None:
        implementation = KERNELS.implementations.get(type(node.op))
        if implementation is None or self.precision.products_of(node) != "bf16":
            return None
        return implementation.narrow(node)

    def scratch(self, node: Node) -> Sequence[Tensor]:
        if isinstance(node.op, ops.Transfer):
            return []
        if not _takes_workspace(node):
            return KERNELS.scratch(node, self.card.multiprocessors)
        return [Tensor("scratch", (max(1, self.sketch(node).workspace_bytes // 4),))]

    def sketch(self, node: Node) -> Sketch:
        layouts = ((x.shape, x.dtype, x.root.shape, repr(x.index)) for x in node.tensors)
        key = node.op, node.accumulate, self.precision.products_of(node), self.card.uses_wgmma, *layouts
        if key not in self._sketches:
            self._sketches[key] = self._new_sketch(node)
        return self._sketches[key]

    def _new_sketch(self, node: Node) -> Sketch:
        memory = CardBuffer(SketchCard.like(self.card))
        arena = memory.allocate(0)
        arrays = []
        for tensor in node.tensors:
            # Tensors lie far apart, and are aligned as the planner has them.
            place = [each.root for each in node.tensors].index(tensor.root) << 40
            whole = memory.view(arena, place, tensor.root)
            arrays.append(whole[tensor.index or slice(None)][: tensor.shape[0]])
        if not _takes_workspace(node):
            scratch = [memory.view(arena, 0, each) for each in self.scratch(node)]
            return Sketch(KERNELS.bind(node, arrays + scratch), 0)
        work = Workspace(arena, self.precision.products_of(node))
        return Sketch(KERNELS.implementations[type(node.op)].bind(node, *arrays, work=work), work.peak)

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        if isinstance(node.op, ops.Transfer):
            target, source = arrays
            return Copy(self.card, address_of(target), address_of(source), target.nbytes)
        if not _takes_workspace(node):
            return KERNELS.bind(node, arrays)
        *own, scratch = arrays
        work = Workspace(scratch, self.precision.products_of(node))
        launch = KERNELS.implementations[type(node.op)].bind(node, *own, work=work)
        assert work.peak <= scratch.nbytes, f"{node.op.name} takes more scratch space than was planned"
        return launch

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        return self.card.capture(list(joined(commands_of(launches))))

    def run(self, launches: Sequence[Launch]) -> None:
        self.card.run(launches)
