"""The ops of a mixture of experts, in which each of T tokens takes K routes, to K of the E experts.

The T·K routes are sorted by expert. An expert's rows then lie together, and shapes do not depend on the
choices, which kernels read as they run.
"""

from dataclasses import dataclass
from typing import NamedTuple

from nbllm.dtypes import DType
from nbllm.graph.extent import derived
from nbllm.graph.graph import Node, Op, Tape
from nbllm.graph.tensor import Tensor


class Routes(NamedTuple):
    """The outputs of the Route op."""

    shares: Tensor
    experts: Tensor
    places: Tensor
    tokens: Tensor
    owners: Tensor
    bounds: Tensor


@dataclass(frozen=True)
class Route(Op):
    """Chooses each token's K experts: those with the largest logits (T, E), or by any second input.

    The outputs are shares (T, K), the softmax of the chosen logits, and five lists of indices.
    For each route, `experts` names its expert and `places` its sorted row. For each sorted row, `tokens`
    names its token and `owners` its expert. Expert e has the rows bounds[e] … bounds[e + 1] − 1, in the order
    of their tokens.
    """

    without_gradient = (1,)
    used: int

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        logits = inputs[0]
        inputs[-1].expect(logits.shape)
        logits.expect((logits.shape[0], max(self.used, logits.shape[1])))
        routes = derived(logits.shape[0], lambda tokens: tokens * self.used)
        sizes = dict.fromkeys(Routes._fields[1:], routes) | {"bounds": logits.shape[1] + 1}
        indices = [Tensor(f"{name}.{kind}", (size,), DType.I32) for kind, size in sizes.items()]
        return Tensor(name, (logits.shape[0], self.used)), *indices

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(RouteBackward(), dy, *node.outputs[:2], to=node.inputs[:1])


class RouteBackward(Op):
    """Computes dlogits from dshares, shares and experts. An expert that was not chosen gets zero."""


@dataclass(frozen=True)
class ExpertLinear(Op):
    """y (R, N) = each expert's rows of x (R, C) · its N rows of weight (E·N, C)ᵀ, plus any addend (R, N).

    The third input is Route's bounds. No expert has more than `longest` rows.
    """

    longest: int

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, bounds, *addends = inputs
        y = Tensor(name, (x.shape[0], weight.shape[0] // (bounds.shape[0] - 1)))
        x.expect((x.shape[0], weight.shape[1]))
        bounds.expect((weight.shape[0] // y.shape[1] + 1,), DType.I32)
        for addend in addends:
            addend.expect(y.shape)
        return (y,)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight, bounds, *addends = node.inputs
        tape.send(ExpertLinearBackwardInput(self.longest), dy, weight, bounds, to=[x])
        tape.send(ExpertLinearBackwardWeight(), dy, x, bounds, to=[weight])
        for addend in addends:
            tape.hand_over(dy, to=addend)


@dataclass(frozen=True)
class ExpertLinearBackwardInput(Op):
    """dx = dy · weight, for each expert."""

    can_accumulate = True
    longest: int


class ExpertLinearBackwardWeight(Op):
    """dweight = dyᵀ · x, for each expert."""

    bears_bf16 = (1,)
    can_accumulate = True


class MixExperts(Op):
    """y (T, C) = the sum over each token's routes of its share (T, K) · rows (T·K, C) at its place (T·K)."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows, shares, places = inputs
        rows.expect((shares.shape[0] * shares.shape[1], rows.shape[1]))
        places.expect(rows.shape[:1], DType.I32)
        return (Tensor(name, (shares.shape[0], rows.shape[1])),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(MixExpertsBackward(), dy, *node.inputs, to=node.inputs[:2])


class MixExpertsBackward(Op):
    """Computes drows and dshares from dy, rows, shares and places."""

    bears_bf16 = (1,)
