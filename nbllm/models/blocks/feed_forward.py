"""The feed-forward half of a transformer block: plain, gated, or a mixture of gated experts."""

from collections.abc import Callable

from nbllm.graph import experts, ops
from nbllm.graph.experts import Routes
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks

SHARED_WIDTH = "expert_shared_feed_forward_length"
#: Adds a block's second half, given the block's name, its input and any residual.
FeedForward = Callable[..., Tensor]


def feed_forward(
    blocks: Blocks,
    layer: str,
    x: Tensor,
    residual: Tensor,
    curve: Curve = Curve.GELU,
    width: int | None = None,
) -> Tensor:
    up = blocks.linear(f"{layer}.ffn_up", x, width or blocks.size.feed_forward)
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
    """Adds a gated feed-forward layer. If `fused`, the gate's matrix is the first half of ffn_up."""
    width = width or blocks.size.feed_forward
    if fused:
        gate, up = blocks.split(blocks.linear(f"{layer}.ffn_up", x, 2 * width), width, width)
    else:
        gate = blocks.linear(f"{layer}.ffn_gate", x, width)
        up = blocks.linear(f"{layer}.ffn_up", x, width)
    hidden = blocks.apply(ops.Activation(curve), gate, up, name=f"{layer}.ffn")
    return blocks.linear(f"{layer}.ffn_down", hidden, blocks.size.width, residual)


def _router(blocks: Blocks, layer: str, x: Tensor) -> Tensor:
    return blocks.linear(f"{layer}.ffn_gate_inp", x, blocks.size.count("expert_count"))


def _routes(blocks: Blocks, layer: str, logits: Tensor, *ranks: Tensor) -> Routes:
    count = logits.shape[1]
    used = blocks.size.count("expert_used_count")
    if used > count:
        raise blocks.size.refuse("expert_used_count", f"and there are only {count} experts")
    return Routes(*blocks.graph.apply_all(experts.Route(used), logits, *ranks, name=f"{layer}.route"))


def route(blocks: Blocks, layer: str, x: Tensor) -> Routes:
    """Sends each token to the experts that the router ranks highest, with shares that sum to one."""
    return _routes(blocks, layer, _router(blocks, layer, x))


def route_by_sigmoid(blocks: Blocks, layer: str, x: Tensor) -> Routes:
    """The shares are in the ratio of the logits' sigmoids. A constant bias moves only the ranks."""
    logits = _router(blocks, layer, x)
    name = f"{layer}.exp_probs_b.bias"
    bias = blocks.constant(name, blocks.weights.stored(name, logits.shape[1:]).floats())
    ranks = blocks.add(blocks.apply(ops.Activation(Curve.SIGMOID), logits), bias)
    surprises = blocks.apply(ops.Activation(Curve.SOFTPLUS), blocks.apply(ops.Copy(-1.0), logits))
    return _routes(blocks, layer, blocks.apply(ops.Copy(-1.0), surprises), ranks)


def swiglu(blocks: Blocks, gate: Tensor, up: Tensor) -> Tensor:
    return blocks.apply(ops.Activation(Curve.SILU), gate, up)


def shared_expert(blocks: Blocks, layer: str, x: Tensor, width: int) -> Tensor:
    gate = blocks.linear(f"{layer}.ffn_gate_shexp", x, width)
    up = blocks.linear(f"{layer}.ffn_up_shexp", x, width)
    return blocks.linear(f"{layer}.ffn_down_shexp", swiglu(blocks, gate, up), blocks.size.width)


#: Makes an expert's hidden values of its two products.
Gating = Callable[[Blocks, Tensor, Tensor], Tensor]


def through_experts(
    blocks: Blocks, layer: str, x: Tensor, routes: Routes, width: int, gating: Gating
) -> Tensor:
    """Runs the experts, with a row for each route. The gate and up matrices may be stacked as one."""
    rows = blocks.apply(ops.GetRows(), x, routes.tokens)
    if blocks.has(f"{layer}.ffn_gate_up_exps"):
        both = blocks.expert_linear(f"{layer}.ffn_gate_up_exps", rows, 2 * width, routes)
        gate, up = blocks.split(both, width, width)
    else:
        gate = blocks.expert_linear(f"{layer}.ffn_gate_exps", rows, width, routes)
        up = blocks.expert_linear(f"{layer}.ffn_up_exps", rows, width, routes)
    hidden = gating(blocks, gate, up)
    return blocks.expert_linear(f"{layer}.ffn_down_exps", hidden, blocks.size.width, routes)


def mixture_of_experts(
    blocks: Blocks,
    layer: str,
    x: Tensor,
    residual: Tensor | None,
    width: int,
    gating: Gating = swiglu,
    routes: Routes | None = None,
) -> Tensor:
    routes = routes or route(blocks, layer, x)
    rows = through_experts(blocks, layer, x, routes, width, gating)
    mixed = blocks.apply(experts.MixExperts(), rows, routes.shares, routes.places)
    return blocks.add(mixed, residual)
