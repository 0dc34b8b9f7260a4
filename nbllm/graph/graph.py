"""A graph is a list of nodes in the order they run, so no walk over it recurses and no size is too large."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

from nbllm.graph.tensor import Role, Tensor


class Tape(Protocol):
    """The backward pass as it is being written. Gradient rules append to it, and `autodiff` implements it."""

    def needs(self, tensor: Tensor) -> bool:
        """Says whether the tensor is a parameter or depends on one, and so needs a gradient."""

    def send(self, op: Op, *inputs: Tensor, to: Sequence[Tensor], also: Sequence[Tensor] = ()) -> None:
        """Appends `op`, whose outputs are `also` and then one term of the gradient of each of `to`."""

    def hand_over(self, dy: Tensor, to: Tensor) -> None:
        """Sends `dy` unchanged, without a copy where possible. The rule must not use `dy` afterwards."""


@dataclass(frozen=True)
class Op:
    """The computation of a node.

    Its fields are constants; whatever changes between runs is an input tensor.
    """

    #: The op reads its outputs and changes them, as an optimizer step does.
    in_place: ClassVar[bool] = False
    #: On request, the op adds to its last output instead of overwriting it.
    can_accumulate: ClassVar[bool] = False
    #: For a gradient op, the positions of the activations that may have been stored in bf16.
    bears_bf16: ClassVar[tuple[int, ...]] = ()
    #: The positions of the inputs on which the result depends only by steps.
    without_gradient: ClassVar[tuple[int, ...]] = ()

    @property
    def name(self) -> str:
        return type(self).__name__

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The shape rule: checks the inputs and makes the outputs."""
        raise NotImplementedError(f"{self.name} writes to tensors that its caller provides")

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        """The gradient rule: given the gradient of the first output, sends gradients to the inputs."""
        raise NotImplementedError(f"{self.name} has no gradient")


if TYPE_CHECKING:  # Python 3.12, which .ci/gpu must run under, has no defaults for type variables
    AnOp = TypeVar("AnOp", bound=Op, default=Op, covariant=True)
else:
    AnOp = TypeVar("AnOp")


@dataclass(frozen=True, eq=False)
class Node(Generic[AnOp]):  # noqa: UP046
    op: AnOp
    outputs: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...] = ()
    accumulate: bool = False
    #: The node serves a gradient and no reported score, so it tolerates a lower precision.
    trains: bool = False
    #: A gradient rule made the node.
    is_backward: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.outputs + self.inputs

    @property
    def updated(self) -> tuple[Tensor, ...]:
        """The outputs whose earlier contents matter: those read in place, and parts of larger tensors."""
        last = len(self.outputs) - 1
        return tuple(
            output
            for position, output in enumerate(self.outputs)
            if self.op.in_place or output.base is not None or (self.accumulate and position == last)
        )


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)

    def check(self) -> None:
        """Refuses a graph that reads a temporary before writing it, as its memory would hold stale values."""
        written: set[Tensor] = set()
        for node in self.nodes:
            for tensor in node.inputs + node.updated:
                if tensor.role is Role.TEMPORARY and tensor.root not in written:
                    raise ValueError(f"{node.op.name} reads {tensor} before anything writes it")
            written.update(output.root for output in node.outputs)

    def apply_all(self, op: Op, *inputs: Tensor, name: str) -> tuple[Tensor, ...]:
        outputs = op.outputs(name, *inputs)
        self.nodes.append(Node(op, outputs, inputs))
        return outputs

    def apply(self, op: Op, *inputs: Tensor, name: str) -> Tensor:
        """Appends the op and returns its first output. Any others are by-products for its gradient rule."""
        return self.apply_all(op, *inputs, name=name)[0]
