"""A back end's table from ops to the functions that bind its kernels."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbllm.dtypes import DECODED_TYPES, TRAINED_TYPES, DType, Shape
from nbllm.graph.graph import Node, Op
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import DeviceArray, Launch

#: The float32 working arrays that a node needs, given the number of workers.
ScratchRule = Callable[[Any, int], Sequence[Shape]]
#: The position of a weight that is the first output, which the kernel reads and writes in its stored type.
UPDATED = -1
#: Gives the positions among a node's tensors of the activations that its kernels also take in bf16.
NarrowRule = Callable[[Any], Collection[int]]


def every_tensor(node: Node) -> range:
    return range(len(node.tensors))


@dataclass(frozen=True)
class Implementation:
    bind: Callable[..., Launch]
    scratch: ScratchRule | None
    weight: int | tuple[int, ...]
    writes_weight: bool
    narrow: NarrowRule


def _taken_by(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Picks the back end's options for which a binder or a scratch rule has a keyword."""
    return {name: options[name] for name in function.__kwdefaults__ or () if name in options}


class Registry:
    def __init__(self) -> None:
        self.implementations: dict[type[Op], Implementation] = {}

    def implements[Binder: Callable[..., Launch]](
        self,
        op: type[Op],
        scratch: ScratchRule | None = None,
        weight: int | tuple[int, ...] = (),
        writes_weight: bool = False,
        narrow: NarrowRule = lambda _: (),
    ) -> Callable[[Binder], Binder]:
        """Registers `bind(node, *outputs, *inputs, *scratch)`.

        `weight` is the position of each input that the kernel decodes from its stored type. With
        `writes_weight`, its output has such a type too.
        """

        def register(bind: Binder) -> Binder:
            self.implementations[op] = Implementation(bind, scratch, weight, writes_weight, narrow)
            return bind

        return register

    def refusal(self, node: Node) -> str | None:
        implementation = self.implementations.get(type(node.op))
        if implementation is None:
            return "it has no kernel for that op"
        weight_types: dict[int, Sequence[DType]] = {0: DECODED_TYPES} if implementation.writes_weight else {}
        if (weight := implementation.weight) == UPDATED:
            weight_types[0] = TRAINED_TYPES
        else:
            for position in weight if isinstance(weight, tuple) else [weight]:
                weight_types[len(node.outputs) + position] = DECODED_TYPES
        for position, tensor in enumerate(node.tensors):
            if tensor.dtype is DType.BF16 and position in implementation.narrow(node):
                continue
            if tensor.dtype not in weight_types.get(position, (DType.F32, DType.I32, DType.I8)):
                return f"its kernel cannot use {tensor.name} as {tensor.dtype.name}"
        return None

    def scratch(self, node: Node, workers: int, **options: Any) -> list[Tensor]:
        rule = self.implementations[type(node.op)].scratch
        shapes = rule(node, workers, **_taken_by(rule, options)) if rule else []
        return [Tensor("scratch", shape) for shape in shapes]

    def bind(self, node: Node, arrays: Sequence[DeviceArray], **options: Any) -> Launch:
        bind = self.implementations[type(node.op)].bind
        return bind(node, *arrays, **_taken_by(bind, options))
