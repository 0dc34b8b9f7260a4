"""Layers that stand where attention would, at a cost linear in length: convolutions, delta nets, Mamba-2."""

import numpy as np

from nbllm.dtypes import Shape
from nbllm.graph import ops, recurrent
from nbllm.graph.graph import Node, Op
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks
from nbllm.models.hyperparameters import Hyperparameters

#: The epsilon under the root when a query or key is scaled to length one.
LENGTH_EPSILON = 1e-6


def convolved(blocks: Blocks, name: str, x: Tensor, taps: int) -> Tensor:
    """Applies a causal convolution over a few tokens, with a filter for each channel.

    In generation, the cache keeps the last rows for the tokens that follow.
    """
    rows, channels = x.shape
    weight = blocks.weights.take(f"{name}.weight", channels, taps)
    nodes = blocks.graph.nodes
    if not blocks.cache:
        return blocks.apply(recurrent.Convolution(), x, weight, blocks.input("starts"), name=name)
    earlier = blocks.cache.state(name, taps - 1, channels)
    joined = Tensor(name, (taps - 1 + rows, channels))
    nodes.append(Node(ops.Zero(), (joined,)))
    nodes.append(Node(ops.Copy(), (joined.rows(0, taps - 1),), (earlier,)))
    nodes.append(Node(ops.Copy(), (joined.rows(taps - 1, taps - 1 + rows),), (x,)))
    nodes.append(Node(ops.GetRows(), (earlier,), (joined, blocks.input("latest_rows", size=taps - 1))))
    y = blocks.apply(recurrent.Convolution(), joined, weight, blocks.input("zeros", size=taps - 1 + rows))
    return y.rows(taps - 1, taps - 1 + rows)


def short_convolution(blocks: Blocks, layer: str, x: Tensor, residual: Tensor) -> Tensor:
    """Adds LFM2's convolution layer, which has one gate before the convolution and one after."""
    width = blocks.size.width
    taps = blocks.size.count("shortconv.l_cache", least=2)
    parts = blocks.linear(f"{layer}.shortconv.in_proj", x, 3 * width)
    before, after, values = blocks.split(parts, width, width, width)
    y = convolved(blocks, f"{layer}.shortconv.conv", blocks.multiply(before, values), taps)
    return blocks.linear(f"{layer}.shortconv.out_proj", blocks.multiply(after, y), width, residual)


def delta_heads(size: Hyperparameters) -> tuple[int, int, int]:
    """Returns the number of groups that have queries and keys, the number of heads, and their size."""
    groups = size.count("ssm.group_count")
    heads = size.count("ssm.time_step_rank")
    head_size = size.count("ssm.state_size")
    if heads % groups:
        raise size.refuse("ssm.group_count", f"which does not divide the {heads} heads")
    if head_size > recurrent.LARGEST_HEAD or heads > 1024:
        raise size.refuse("ssm.state_size", f"with {heads} heads, which cannot be right")
    size.require("ssm.inner_size", heads * head_size)
    return groups, heads, head_size


def _with_state(blocks: Blocks, name: str, op: Op, cached: Op, inputs: list[Tensor], key_size: int) -> Tensor:
    """Applies a recurrence, whose third input is the values. In generation, the cache keeps its state."""
    if not blocks.cache:
        return blocks.apply(op, *inputs, blocks.input("starts"), name=name)
    y = inputs[2].like(name)
    state = blocks.cache.state(name, key_size, inputs[2].shape[1])
    blocks.graph.nodes.append(Node(ops.Zero(), (y,)))
    last_row = blocks.input("last_row")
    blocks.graph.nodes.append(Node(cached, (y, state), (*inputs, last_row)))
    return y


def _two_products(blocks: Blocks, layer: str, x: Tensor, stacked: str, **widths: int) -> list[Tensor]:
    """Applies two matrices, which newer files have one below the other."""
    if blocks.has(f"{layer}.{stacked}"):
        return blocks.split(blocks.linear(f"{layer}.{stacked}", x, sum(widths.values())), *widths.values())
    return [blocks.linear(f"{layer}.{name}", x, width) for name, width in widths.items()]


def delta_net(blocks: Blocks, layer: str, x: Tensor, residual: Tensor) -> Tensor:
    """Adds a gated delta net, the recurrent layer of Qwen3.5."""
    groups, heads, head_size = delta_heads(blocks.size)
    widths = groups * head_size, groups * head_size, heads * head_size
    mixed, gate = _two_products(blocks, layer, x, "attn_qkv_gate", attn_qkv=sum(widths), attn_gate=widths[2])
    mixed = convolved(blocks, f"{layer}.ssm_conv1d", mixed, blocks.size.count("ssm.conv_kernel", least=2))
    q, k, v = blocks.split(blocks.apply(ops.Activation(Curve.SILU), mixed), *widths)
    # Keys get length one, and queries 1 / √D. RMSNorm alone would give them √D.
    unit = ops.Norm(LENGTH_EPSILON / head_size)
    q = blocks.apply(unit, q, blocks.constant("query_scale", np.full(head_size, 1 / head_size)))
    k = blocks.apply(unit, k, blocks.constant("key_scale", np.full(head_size, head_size**-0.5)))

    beta, steps = _two_products(blocks, layer, x, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    steps = blocks.add(steps, blocks.weights.take(f"{layer}.ssm_dt.bias", heads))
    g = blocks.apply(ops.Activation(Curve.SOFTPLUS), steps, blocks.negative_rows(f"{layer}.ssm_a", heads))
    beta = blocks.apply(ops.Activation(Curve.SIGMOID), beta)

    rules = recurrent.DeltaRule(), recurrent.CachedDeltaRule()
    y = _with_state(blocks, f"{layer}.ssm", *rules, [q, k, v, g, beta], head_size)
    y = blocks.rms_norm(f"{layer}.ssm_norm", y, head_size)
    y = blocks.apply(ops.Activation(Curve.SILU), gate, y)
    return blocks.linear(f"{layer}.ssm_out", y, blocks.size.width, residual)


def _mamba_sizes(size: Hyperparameters) -> tuple[int, int, int, int]:
    """Returns the numbers of groups and heads, the size of a key, and the width of all the heads."""
    groups = size.count("ssm.group_count")
    heads = size.count("ssm.time_step_rank")
    key_size = size.count("ssm.state_size")
    width = size.count("ssm.inner_size")
    if heads % groups:
        raise size.refuse("ssm.group_count", f"which does not divide the {heads} heads")
    if width % heads or width > heads * recurrent.LARGEST_HEAD or heads > 1024:
        raise size.refuse("ssm.inner_size", f"with {heads} heads, which cannot be right")
    if key_size > recurrent.LARGEST_HEAD:
        raise size.refuse("ssm.state_size", f"and nbllm runs up to {recurrent.LARGEST_HEAD}")
    return groups, heads, key_size, width


def mamba_norm_shape(size: Hyperparameters) -> Shape:
    groups, _, _, width = _mamba_sizes(size)
    return (groups, width // groups) if groups > 1 else (width,)


def mamba2(blocks: Blocks, layer: str, x: Tensor, residual: Tensor | None) -> Tensor:
    """Adds a Mamba-2 layer. Its paper calls the queries C and the keys B."""
    size = blocks.size
    groups, heads, key_size, width = _mamba_sizes(size)
    widths = width, groups * key_size, groups * key_size
    parts = blocks.linear(f"{layer}.ssm_in", x, width + sum(widths) + heads)
    gate, mixed, steps = blocks.split(parts, width, sum(widths), heads)
    mixed = convolved(blocks, f"{layer}.ssm_conv1d", mixed, size.count("ssm.conv_kernel", least=2))
    mixed = blocks.with_bias(f"{layer}.ssm_conv1d", mixed)
    values, k, q = blocks.split(blocks.apply(ops.Activation(Curve.SILU), mixed), *widths)

    steps = blocks.add(steps, blocks.weights.take(f"{layer}.ssm_dt.bias", heads))
    steps = blocks.apply(ops.Activation(Curve.SOFTPLUS), steps)
    g = blocks.multiply(steps, blocks.negative_rows(f"{layer}.ssm_a", heads, 1))
    v = blocks.multiply(values, blocks.widened(steps, width // heads))
    scans = recurrent.Scan(groups), recurrent.CachedScan(groups)
    y = _with_state(blocks, f"{layer}.ssm", *scans, [q, k, v, g], key_size)
    kept = blocks.widened(blocks.rows_of(f"{layer}.ssm_d", heads, 1), width // heads)
    y = blocks.add(y, blocks.multiply(values, kept))

    y = blocks.apply(ops.Activation(Curve.SILU), gate, y)
    if groups == 1:
        y = blocks.rms_norm(f"{layer}.ssm_norm", y)
    else:
        weights = blocks.rows_of(f"{layer}.ssm_norm.weight", *mamba_norm_shape(size))
        y = blocks.multiply(blocks.unweighted_norm(y, width // groups), weights)
    return blocks.linear(f"{layer}.ssm_out", y, size.width, residual)
