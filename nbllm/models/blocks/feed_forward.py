"""The feed-forward half of a transformer block: plain, gated, or a mixture of gated experts."""

from nbllm.graph import experts, ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks


def feed_forward(
    blocks: Blocks, layer: str, x: Tensor, residual: Tensor, curve: Curve = Curve.GELU
) -> Tensor:
    up = blocks.linear(f"{layer}.ffn_up", x, blocks.size.feed_forward)
    hidden = blocks.apply(ops.Activation(curve), up)
    return blocks.linear(f"{layer}.ffn_down", hidden, blocks.size.width, residual)


def gated_feed_forward(
    blocks: Blocks,
    layer: str,
    x: Tensor,
    residual: Tensor | None,
    curve: Curve = Curve.SILU,
    fused: bool = False,
    width: int | None = None,
) -> Tensor:
    """If `fused`, the gate's matrix is the first half of ffn_up."""
    width = width or blocks.size.feed_forward
    if fused:
        gate, up = blocks.split(blocks.linear(f"{layer}.ffn_up", x, 2 * width), width, width)
    else:
        gate, up = (blocks.linear(f"{layer}.ffn_{part}", x, width) for part in ("gate", "up"))
    hidden = blocks.apply(ops.Activation(curve), gate, up, name=f"{layer}.ffn")
    return blocks.linear(f"{layer}.ffn_down", hidden, blocks.size.width, residual)


def route(blocks: Blocks, layer: str, x: Tensor) -> tuple[Tensor, ...]:
    """Each token goes to the experts that the router ranks highest, and their shares sum to one."""
    count, used = blocks.size.count("expert_count"), blocks.size.count("expert_used_count")
    if used > count:
        raise blocks.size.refuse("expert_used_count", f"and there are only {count} experts")
    logits = blocks.linear(f"{layer}.ffn_gate_inp", x, count)
    return blocks.graph.apply_all(experts.Route(used), logits, name=f"{layer}.route")


def mixture_of_experts(blocks: Blocks, layer: str, x: Tensor, residual: Tensor, width: int) -> Tensor:
    shares, _, places, tokens, bounds = route(blocks, layer, x)
    rows = blocks.apply(ops.GetRows(), x, tokens)
    gate = blocks.expert_linear(f"{layer}.ffn_gate_exps", rows, width, bounds)
    up = blocks.expert_linear(f"{layer}.ffn_up_exps", rows, width, bounds)
    hidden = blocks.apply(ops.Activation(Curve.SILU), gate, up, name=f"{layer}.ffn")
    rows = blocks.expert_linear(f"{layer}.ffn_down_exps", hidden, blocks.size.width, bounds)
    return blocks.add(blocks.apply(experts.MixExperts(), rows, shares, places), residual)
