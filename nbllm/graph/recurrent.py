"""The ops of a layer that carries a state from token to token, in place of attention.

Row t belongs to the sample that begins at row starts[t], and nothing passes from one sample to the next.
"""

from dataclasses import dataclass

from nbllm.dtypes import DType
from nbllm.graph.extent import derived
from nbllm.graph.graph import Node, Op, Tape
from nbllm.graph.tensor import Tensor

#: The delta rule keeps its state for the backward pass once in this many tokens.
CHUNK = 64
LARGEST_HEAD = 256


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
