"""Every op of a dense model, each forward op beside its gradient ops.

Activations are matrices with one row per token. In the shapes, T counts tokens, C channels, V the
vocabulary, H heads and D the size of a head. Kernels check nothing, so the shape rules check everything.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbllm.dtypes import DType
from nbllm.graph.extent import derived
from nbllm.graph.graph import Node, Op, Tape
from nbllm.graph.tensor import Tensor


class Zero(Op):
    """y = 0."""


@dataclass(frozen=True)
class Copy(Op):
    """y = factor · x. When it accumulates, it is the graph's addition."""

    can_accumulate = True
    factor: float = 1.0

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (inputs[0].like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(self, dy, to=node.inputs)


class Add(Op):
    """y (T, C) = x + addend, which is a matrix or a bias (C)."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, addend = inputs
        addend.expect(x.shape[-len(addend.shape) :])
        return (Tensor(name, x.shape),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, addend = node.inputs
        tape.send(BiasBackward() if len(addend.shape) == 1 else Copy(), dy, to=[addend])
        tape.hand_over(dy, to=x)


class BiasBackward(Op):
    """dbias (D) = dy (T, H·D), summed over tokens and heads."""

    can_accumulate = True


@dataclass(frozen=True)
class Reshape(Op):
    """y = the elements of x in their order, in rows of `columns`."""

    columns: int

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        (x,) = inputs
        if x.size % self.columns:
            raise ValueError(f"{x} does not fill rows of {self.columns}")
        rows = derived(x.shape[0], lambda count: count * math.prod(x.shape[1:]) // self.columns)
        return (Tensor(name, (rows, self.columns)),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(ReshapeBackward(), dy, to=node.inputs)


class ReshapeBackward(Op):
    """dx = the elements of dy in their order."""

    can_accumulate = True


class Narrow(Op):
    """y = x, cast to the nearest bf16."""


class Widen(Op):
    """y = x, cast from bf16 to float32."""


class Transfer(Op):
    """y = x, byte for byte, between two buffers. Only the scheduler makes these."""


@dataclass(frozen=True)
class OnHost(Op):
    """Runs Python on the host. `bind` takes the node's arrays once, and gives the function to run."""

    in_place = True
    bind: Callable[..., Callable[[], None]]


class SumGradients(OnHost):
    """Starts to sum its inputs over the ranks."""


class ShareWeights(OnHost):
    """Completes its outputs with the parts that other ranks have updated."""


class WeighTokens(OnHost):
    """Finds each token's upstream gradient from the losses, between the forward and the backward pass."""


class GetRows(Op):
    """y (T, C) = table (V, C) at rows (T). This is the embedding, and it picks the rows that are scored."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        table, rows = inputs
        rows.expect(rows.shape[:1], DType.I32)
        return (Tensor(name, (rows.shape[0], table.shape[1])),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        table, rows = node.inputs
        tape.send(GetRowsBackward(), dy, rows, to=[table])


@dataclass(frozen=True)
class GetRowsBackward(Op):
    """dtable[rows] += dy, where a row may be named many times. dtable may be a band, from row `first` on."""

    in_place = True
    first: int = 0


class SetRows(Op):
    """table[places[t]] = x[t], for each row of x (T, C). This writes the KV cache."""

    in_place = True


class Linear(Op):
    """y (T, N) = x (T, C) · weight (N, C)ᵀ, plus any third input: a residual (T, N) or a bias (N)."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, *addends = inputs
        x.expect((x.shape[0], weight.shape[1]))
        y = Tensor(name, (x.shape[0], weight.shape[0]))
        for addend in addends:
            addend.expect(y.shape[-len(addend.shape) :])
        return (y,)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight, *addends = node.inputs
        tape.send(LinearBackwardInput(), dy, weight, to=[x])
        tape.send(LinearBackwardWeight(), dy, x, to=[weight])
        for addend in addends:
            if len(addend.shape) == 1:
                tape.send(BiasBackward(), dy, to=[addend])
            else:
                tape.hand_over(dy, to=addend)


class LinearBackwardInput(Op):
    """dx = dy · weight."""

    can_accumulate = True


class LinearBackwardWeight(Op):
    """dweight = dyᵀ · x."""

    bears_bf16 = (1,)
    can_accumulate = True


@dataclass(frozen=True)
class Norm(Op):
    """y (T, H·D) = (x − mean) · scale · weight (D), plus any bias (D); stats (T, 2H) = means and scales.

    Every run of D columns is normalized by itself, with scale = 1 / sqrt(mean((x − mean)²) + epsilon).
    This is LayerNorm if `centered`, and otherwise RMSNorm, whose mean is zero.
    """

    epsilon: float
    centered: bool = False

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, *vectors = inputs
        size = vectors[0].shape[0]
        x.expect((x.shape[0], x.shape[1] // size * size))
        for vector in vectors:
            vector.expect((size,))
        return x.like(name), Tensor(f"{name}.stats", (x.shape[0], 2 * x.shape[1] // size))

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight, *bias = node.inputs
        stats = node.outputs[1]
        tape.send(NormBackwardInput(self.centered), dy, x, stats, weight, to=[x])
        tape.send(NormBackwardWeight(), dy, x, stats, to=[weight])
        tape.send(BiasBackward(), dy, to=bias)


@dataclass(frozen=True)
class NormBackwardInput(Op):
    """dx = scale · (g − n · mean(g · n)), less mean(g) if centered. g = dy · weight; n is x, normalized."""

    can_accumulate = True
    centered: bool


class NormBackwardWeight(Op):
    """dweight = the sum over tokens and heads of dy · (x − mean) · scale."""

    can_accumulate = True


@dataclass(frozen=True)
class RopeTable(Op):
    """Computes the table (T, 2D) once for all layers, from positions (T) and the pairs' frequencies.

    A row holds each column's cosine, and then the sine by which its partner is multiplied: −sin a for the
    first of a pair and sin a for the second. Both are times `magnitude`, except in pairs that do not turn.
    """

    head_size: int
    distance: int = 1
    magnitude: float = 1.0

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        positions, frequencies = inputs
        positions.expect(positions.shape[:1], DType.I32)
        frequencies.expect((max(self.distance, min(frequencies.shape[0], self.head_size // 2)),))
        return (Tensor(name, (positions.shape[0], 2 * self.head_size)),)


@dataclass(frozen=True)
class Rope(Op):
    """y (T, H·D) = x with the pairs of each head rotated by the table's angles.

    Pair i is the columns i and i + distance while i < distance, and after that the neighbours 2i and 2i + 1.
    So a distance of 1 is ggml's "norm" layout, and half the number of turning columns is its "neox".
    """

    distance: int = 1
    inverse: bool = False

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, table = inputs
        head_size = table.shape[1] // 2
        x.expect((table.shape[0], x.shape[1] // head_size * head_size))
        return (x.like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, table = node.inputs
        tape.send(Rope(self.distance, not self.inverse), dy, table, to=[x])


@dataclass(frozen=True)
class AttentionOp(Op):
    """The constants and checks that the attention ops share."""

    head_size: int
    scale: float
    #: Softly bounds each score, as cap · tanh(score / cap), unless it is zero.
    cap: float = 0.0
    #: The last input is not ALiBi's slopes but sinks (H): one more score in each softmax, with no value.
    has_sinks: bool = False

    def check_by_head(self, by_head: Sequence[Tensor], heads: int) -> None:
        for tensor in by_head:
            tensor.expect((heads,))
        if self.has_sinks and not by_head:
            raise ValueError(f"{self.name} lacks its sinks")
        if self.cap and by_head and not self.has_sinks:
            raise ValueError(f"{self.name} cannot have both a cap and ALiBi")

    def slopes_and_sinks[Vector](self, by_head: Sequence[Vector], empty: Vector) -> tuple[Vector, Vector]:
        """Returns the slopes and the sinks that kernels take, with `empty` for whichever is absent."""
        given = by_head[0] if by_head else empty
        return (empty, given) if self.has_sinks else (given, empty)


class Attention(AttentionOp):
    """y (T, H·D) = softmax(scale · q·kᵀ) · v per head, and each softmax's logsumexp (H, T).

    The inputs are q, k, v, starts, prefix_starts and prefix_stops. Row t sees its own sample, the rows
    starts[t] … t, and a prefix that it shares, the rows prefix_starts[t] … prefix_stops[t] − 1. The prefix
    may be empty, and stops by starts[t]. Neither kind of start ever decreases.

    k and v (T, KV·D) may have fewer heads, each serving a group. With a last input, ALiBi's slopes (H), a
    score is lowered by its head's slope times the distance between its two tokens. That leaves out the rows
    between a prefix and the sample.
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, starts, prefix_starts, prefix_stops, *by_head = inputs
        prefix_starts.expect(starts.shape, DType.I32)
        prefix_stops.expect(starts.shape, DType.I32)
        return self._outputs(name, q.shape[0], q, k, v, starts, *by_head)

    def _outputs(self, name: str, keys: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, starts, *by_head = inputs
        tokens = q.shape[0]
        kv_heads = k.shape[1] // self.head_size
        heads = q.shape[1] // k.shape[1] * kv_heads
        q.expect((tokens, heads * self.head_size))
        k.expect((keys, kv_heads * self.head_size))
        v.expect(k.shape)
        starts.expect((tokens,), DType.I32)
        self.check_by_head(by_head, heads)
        return q.like(name), Tensor(f"{name}.logsumexp", (heads, tokens))

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        op = AttentionBackward(self.head_size, self.scale, self.cap, self.has_sinks)
        tape.send(op, dy, *node.outputs, *node.inputs, to=node.inputs[:3])
        if self.has_sinks:
            tape.send(SinksBackward(), dy, *node.outputs, node.inputs[-1], to=node.inputs[-1:])


class CachedAttention(Attention):
    """Attention over a KV cache, from past (1), q, k, v, starts and any slopes or sinks.

    k and v have past[0] rows before q's own, so row t sees their rows starts[t] … past[0] + t. They may have
    more rows after those.
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        inputs[0].expect((1,), DType.I32)
        return self._outputs(name, max(inputs[1].shape[0], inputs[2].shape[0]), *inputs[1:])

    backward = Op.backward


class AttentionBackward(AttentionOp):
    """Computes dq, dk, dv from dy, y, logsumexp and Attention's inputs.

    The probabilities are computed again.
    """

    # y and v. Scores can be large, so a q or k in bf16 would give probabilities that do not add up to 1.
    bears_bf16 = (1, 5)


class SinksBackward(Op):
    """dsinks = −Σ exp(sink − logsumexp) · (dy · y) over each head's rows, from dy, y, logsumexp and sinks."""


class DecodeAttention(AttentionOp):
    """Attention's y for one new token of each of T sequences, from places (T) and Attention's inputs.

    k and v are a cache that all the sequences lie in, and row t sees its rows starts[t] … places[t].
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        places, q, k, v, starts, *by_head = inputs
        kv_heads = k.shape[1] // self.head_size
        heads = q.shape[1] // k.shape[1] * kv_heads
        q.expect((q.shape[0], heads * self.head_size))
        for tensor in (k, v):
            tensor.expect((k.shape[0], kv_heads * self.head_size))
        for tensor in (places, starts):
            tensor.expect(q.shape[:1], DType.I32)
        self.check_by_head(by_head, heads)
        return (q.like(name),)


#: As (1 + tanh u) / 2 = sigmoid(2u), GELU's tanh form is x · sigmoid(GELU_LINEAR · x + GELU_CUBIC · x³).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
QUICK_GELU_SLOPE = 1.702


class Curve(enum.IntEnum):
    SILU = 0
    GELU = 1  # the tanh form, as in ggml
    SQUARED_RELU = 2
    CLAMP = 3  # to ±limit
    SOFT_CAP = 4  # limit · tanh(x / limit)
    SIGMOID = 5
    SOFTPLUS = 6  # log(1 + eˣ)
    CLAMPED_QUICK_GELU = 7  # u · sigmoid(QUICK_GELU_SLOPE · u), where u = min(x, limit)
    EXP = 8
    RELU = 9


@dataclass(frozen=True)
class Activation(Op):
    """y = curve(x), times any second input. That makes SwiGLU of SiLU, and GeGLU of GELU."""

    curve: Curve
    limit: float = 0.0

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        for tensor in inputs:
            tensor.expect(inputs[0].shape)
        return (inputs[0].like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(ActivationBackward(self.curve, self.limit), dy, *node.inputs, to=node.inputs)


@dataclass(frozen=True)
class ActivationBackward(Op):
    """The gradient of each of Activation's inputs, from dy and those inputs."""

    bears_bf16 = (1, 2)
    curve: Curve
    limit: float


@dataclass(frozen=True)
class Teaching:
    """A loss of weight · KL(teacher ‖ student) + (1 − weight) · cross-entropy.

    For the KL divergence, both sets of logits are divided by the temperature. `cap` is the teacher's.
    """

    temperature: float = 1.0
    weight: float = 1.0
    cap: float = 0.0


@dataclass(frozen=True)
class OutputLoss(Op):
    """Computes losses (T) and top choices (T) of the logits x (T, C) · weight (V, C)ᵀ against targets (T).

    Only the first count[0] rows are scored, and the other rows' outputs are zero. The logits exist for
    one chunk of rows at a time. A `cap` softly bounds them, as cap · tanh(logit / cap).

    With `teaching`, two more inputs give a teacher's logits: its states (T, C′) and its head (V′, C′). They
    get no gradient. The teacher's tokens past V are left out, and the student's past V′ have no probability.
    """

    cap: float = 0.0
    teaching: Teaching | None = None

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, targets, count, *teacher = inputs
        x.expect((x.shape[0], weight.shape[1]))
        targets.expect(x.shape[:1], DType.I32)
        count.expect((1,), DType.I32)
        if self.teaching or teacher:
            states, head = teacher
            states.expect((x.shape[0], head.shape[1]))
        return Tensor(name, targets.shape), Tensor(f"{name}.top", targets.shape, DType.I32)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight = node.inputs[:2]
        op, to = (OutputLossBackward, [x, weight]) if tape.needs(weight) else (OutputLossBackwardInput, [x])
        tape.send(op(self.cap, self.teaching), *node.inputs, dy, to=to, also=node.outputs)


@dataclass(frozen=True)
class OutputLossBackward(Op):
    """Computes losses, top, dx and dweight from OutputLoss's inputs and dlosses.

    It has each chunk's logits in hand, so it yields the forward results too, and pruning drops OutputLoss.
    """

    can_accumulate = True
    cap: float
    teaching: Teaching | None


@dataclass(frozen=True)
class OutputLossBackwardInput(Op):
    """Computes losses, top and dx as OutputLossBackward does, for a frozen head."""

    cap: float
    teaching: Teaching | None


class OutputLossBackwardDeferred(OutputLossBackwardInput):
    """Computes losses, top and dx, and also softmaxes (T, 2), from which dweight can be computed later.

    The softmaxes are each row's largest logit, and its dloss over the sum of exp(logit − the largest).
    """


@dataclass(frozen=True)
class OutputLossBackwardBand(Op):
    """The gradient of a band of the head, from row `first` on. It computes that band's logits again.

    The inputs are x, the band, targets, count, dlosses and softmaxes.
    """

    cap: float
    first: int
