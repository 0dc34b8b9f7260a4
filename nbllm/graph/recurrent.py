"""The ops of a layer that carries a state from token to token, in place of attention.

Row t belongs to the sample that begins at row starts[t], and nothing passes from one sample to the next.
"""

from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import DType
from nbllm.graph.extent import derived
from nbllm.graph.graph import Node, Op, Tape
from nbllm.graph.tensor import Tensor

#: The delta rule keeps its state for the backward pass once in this many tokens.
CHUNK = 64
LARGEST_HEAD = 256
#: A state whose g is below this is as good as forgotten.
FORGETTING = np.float32(-20)


@dataclass(frozen=True)
class Convolution(Op):
    """y[t] = the sum of weight[:, K − 1 − d] · x[t − d] for d < K, from x (T, C), weight (C, K) and starts.

    The reverse takes x[t + d], which makes it the gradient.
    """

    reverse: bool = False

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, starts = inputs
        weight.expect((x.shape[1], weight.shape[1]))
        starts.expect(x.shape[:1], DType.I32)
        return (x.like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight, starts = node.inputs
        tape.send(Convolution(reverse=True), dy, weight, starts, to=[x])
        tape.send(ConvolutionBackwardWeight(), dy, x, starts, to=[weight])


class ConvolutionBackwardWeight(Op):
    """dweight[:, K − 1 − d] = the sum of dy[t] · x[t − d] over t."""


class DeltaRule(Op):
    """The gated delta rule, from q and k (T, G·D), v (T, H·D), g and beta (T, H), and starts.

    Head h uses the queries and keys of group h mod G. Its state S (D, D) begins as zero, and for each token

        S ← exp(g) · S;  error = v − Sᵀk;  S ← S + k · (beta · error)ᵀ;  y = Sᵀq.

    The outputs are y and the errors (T, H·D), and S before each chunk (chunks · D, H·D).
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, g, beta, starts = inputs
        tokens, heads = g.shape
        size = min(v.shape[1] // g.shape[1], LARGEST_HEAD)
        v.expect((tokens, heads * size))
        q.expect((tokens, heads // (v.shape[1] // q.shape[1]) * size))
        k.expect(q.shape)
        beta.expect(g.shape)
        starts.expect((tokens,), DType.I32)
        state_rows = derived(tokens, lambda count: -(-count // CHUNK) * size)
        states = Tensor(f"{name}.states", (state_rows, heads * size))
        return v.like(name), v.like(f"{name}.errors"), states

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        q, k, _, g, beta, starts = node.inputs
        tape.send(DeltaRuleBackward(), dy, *node.outputs[1:], q, k, g, beta, starts, to=node.inputs[:5])


class DeltaRuleBackward(Op):
    """Computes dq, dk, dv, dg and dbeta from dy, errors, states, q, k, g, beta and starts."""


class CachedDeltaRule(Op):
    """Computes y and advances the state S (D, H·D). The inputs are DeltaRule's, with last_row (1) for starts.

    The rows after last_row[0] are padding. They leave S, and their rows of y, as they are.
    """

    in_place = True


@dataclass(frozen=True)
class Scan(Op):
    """Mamba-2's recurrence, from q and k (T, G·N), v (T, H·P), g (T, H) and starts.

    The heads of a group are neighbours, and share its queries and keys. A head's state S (N, P) begins as
    zero, and for each token

        S ← exp(g) · S + k · vᵀ;  y = Sᵀq.
    """

    groups: int

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, g, starts = inputs
        tokens, heads = g.shape
        q.expect((tokens, self.groups * min(q.shape[1] // self.groups, LARGEST_HEAD)))
        k.expect(q.shape)
        v.expect((tokens, heads // self.groups * self.groups * min(v.shape[1] // heads, LARGEST_HEAD)))
        starts.expect((tokens,), DType.I32)
        return (v.like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(ScanBackward(self.groups), dy, *node.outputs, *node.inputs, to=node.inputs[:4])


@dataclass(frozen=True)
class ScanBackward(Op):
    """Computes dq, dk, dv and dg from dy, y and Scan's inputs.

    The first three are scans too, of dy, v and k for dq, and backwards in time of k, q and dy for dv, and of
    v, dy and q for dk. dg[t] is the sum of y · dy − v · dv over the sample's tokens from t on.
    """

    groups: int


@dataclass(frozen=True)
class CachedScan(Op):
    """Computes y and advances the state S (N, H·P). It is to Scan what CachedDeltaRule is to DeltaRule."""

    in_place = True
    groups: int
