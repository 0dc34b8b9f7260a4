"""Every op of a model, each forward op beside its gradient ops.

Activations are matrices with one row per token. In the shapes, T counts tokens, C channels, V the
vocabulary, H heads and D the size of a head. Kernels check nothing, so the shape rules check everything.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbllm.dtypes import DType, Shape
from nbllm.graph.graph import Node, Op
from nbllm.graph.tensor import Tensor

if TYPE_CHECKING:
    from nbllm.graph.autodiff import Tape


def _expect(tensor: Tensor, shape: Shape, dtype: DType = DType.F32) -> None:
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise ValueError(f"{tensor} of {tensor.dtype.name} should be {list(shape)} of {dtype.name}")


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


class Transfer(Op):
    """y = x, byte for byte, between two buffers. Only the scheduler makes these."""


class GetRows(Op):
    """y (T, C) = table (V, C) at rows (T). This is the embedding, and it picks the rows that are scored."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        table, rows = inputs
        _expect(rows, rows.shape[:1], DType.I32)
        return (Tensor(name, (rows.shape[0], table.shape[1])),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        table, rows = node.inputs
        tape.send(GetRowsBackward(), dy, rows, to=[table])


class GetRowsBackward(Op):
    """dtable[rows] += dy, where a row may be named many times."""

    in_place = True


class Linear(Op):
    """y (T, N) = x (T, C) · weight (N, C)ᵀ, plus residual (T, N) if there is a third input."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, *residual = inputs
        _expect(x, (x.shape[0], weight.shape[1]))
        y = Tensor(name, (x.shape[0], weight.shape[0]))
        for tensor in residual:
            _expect(tensor, y.shape)
        return (y,)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight, *residual = node.inputs
        tape.send(LinearBackwardInput(), dy, weight, to=[x])
        tape.send(LinearBackwardWeight(), dy, x, to=[weight])
        for tensor in residual:
            tape.hand_over(dy, to=tensor)


class LinearBackwardInput(Op):
    """dx = dy · weight."""

    can_accumulate = True


class LinearBackwardWeight(Op):
    """dweight = dyᵀ · x."""

    can_accumulate = True


@dataclass(frozen=True)
class RmsNorm(Op):
    """y (T, C) = x · scale · weight (C), and scale (T) = 1 / sqrt(mean(x²) + epsilon)."""

    epsilon: float

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight = inputs
        _expect(x, (x.shape[0], *weight.shape))
        _expect(weight, x.shape[1:])
        return x.like(name), Tensor(f"{name}.scale", x.shape[:1])

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        (x, weight), scale = node.inputs, node.outputs[1]
        tape.send(RmsNormBackwardInput(), dy, x, scale, weight, to=[x])
        tape.send(RmsNormBackwardWeight(), dy, x, scale, to=[weight])


class RmsNormBackwardInput(Op):
    """dx = scale · (g − x · scale² · mean(g · x)), where g = dy · weight."""

    can_accumulate = True


class RmsNormBackwardWeight(Op):
    """dweight = the sum over tokens of dy · x · scale."""

    can_accumulate = True


class RopeTable(Op):
    """table (T, 2D) from positions (T) and frequencies (D/2), once for all layers.

    For each pair's angle a, a row holds (cos a, cos a) in its first half and (−sin a, sin a) in its second.
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        positions, frequencies = inputs
        _expect(positions, positions.shape[:1], DType.I32)
        _expect(frequencies, frequencies.shape[:1])
        return (Tensor(name, (positions.shape[0], 4 * frequencies.shape[0])),)


@dataclass(frozen=True)
class Rope(Op):
    """y (T, H·D) = x with the neighbouring pairs of each head rotated by the table's angles."""

    inverse: bool = False

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, table = inputs
        head_size = table.shape[1] // 2
        _expect(x, (table.shape[0], x.shape[1] // head_size * head_size))
        return (x.like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, table = node.inputs
        tape.send(Rope(not self.inverse), dy, table, to=[x])


@dataclass(frozen=True)
class Attention(Op):
    """y (T, H·D) = softmax(scale · q·kᵀ) · v per head, and each softmax's logsumexp (H, T).

    Row t sees the rows starts[t] … t, and starts never decreases. k and v (T, KV·D) may have fewer
    heads, each serving a group.
    """

    head_size: int
    scale: float

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        q, k, v, starts = inputs
        tokens, kv_heads = q.shape[0], k.shape[1] // self.head_size
        heads = q.shape[1] // k.shape[1] * kv_heads
        _expect(q, (tokens, heads * self.head_size))
        _expect(k, (tokens, kv_heads * self.head_size))
        _expect(v, k.shape)
        _expect(starts, (tokens,), DType.I32)
        return q.like(name), Tensor(f"{name}.logsumexp", (heads, tokens))

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        op = AttentionBackward(self.head_size, self.scale)
        tape.send(op, dy, *node.outputs, *node.inputs, to=node.inputs[:3])


@dataclass(frozen=True)
class AttentionBackward(Op):
    """dq, dk, dv from dy, y, logsumexp, q, k, v and starts. The probabilities are computed again."""

    head_size: int
    scale: float


class SwiGlu(Op):
    """y = silu(gate) · up."""

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        gate, up = inputs
        _expect(gate, up.shape)
        _expect(up, gate.shape)
        return (gate.like(name),)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        tape.send(SwiGluBackward(), dy, *node.inputs, to=node.inputs)


class SwiGluBackward(Op):
    """dgate, dup from dy, gate and up."""


class OutputLoss(Op):
    """losses (T) and top choices (T) of the logits x (T, C) · weight (V, C)ᵀ against targets (T).

    Only the first count[0] rows are scored, and the other rows' outputs are zero. The logits exist for
    one chunk of rows at a time.
    """

    def outputs(self, name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, weight, targets, count = inputs
        _expect(x, (x.shape[0], weight.shape[1]))
        _expect(targets, x.shape[:1], DType.I32)
        _expect(count, (1,), DType.I32)
        return Tensor(name, targets.shape), Tensor(f"{name}.top", targets.shape, DType.I32)

    def backward(self, tape: Tape, node: Node, dy: Tensor) -> None:
        x, weight = node.inputs[:2]
        op, to = (
            (OutputLossBackward(), [x, weight]) if tape.needs(weight) else (OutputLossBackwardInput(), [x])
        )
        tape.send(op, *node.inputs, dy, to=to, also=node.outputs)


class OutputLossBackward(Op):
    """losses, top, dx and dweight from OutputLoss's inputs and dlosses.

    It has each chunk's logits in hand, so it yields the forward results too, and pruning drops OutputLoss.
    """

    can_accumulate = True


class OutputLossBackwardInput(Op):
    """The same without dweight, for a frozen head."""
