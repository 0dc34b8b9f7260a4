"""Gemma 4's text models.

Sliding and wide blocks differ in head size, KV heads and RoPE, and the last blocks reuse the keys and values
of earlier ones. The small models give each block an embedding of its own; 26B-A4B adds experts to each.
"""

from dataclasses import replace

from nbllm.formats.model_file import PER_LAYER_EMBEDDING, PER_LAYER_PROJECTION
from nbllm.graph import experts, ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import (
    Blocks,
    Rope,
    gated_feed_forward,
    mix,
    project,
    route,
    through_experts,
    with_earlier,
)
from nbllm.models.blocks.rotary import LOCAL_BASE, read_base
from nbllm.models.counterparts import gemma4 as settings
from nbllm.models.counterparts.gemma4 import LOCAL_HEAD, PER_LAYER, SHARED
from nbllm.models.hyperparameters import PATTERN, RMS_EPSILON, WINDOW

BIASED = ()
COUNTERPARTS = settings.COUNTERPARTS


def _ropes(blocks: Blocks) -> tuple[Rope, Rope]:
    """Returns the RoPE of the wide blocks, and that of the sliding ones."""
    size = blocks.size
    wide = Rope(blocks, halves=True, factors=True)
    head = size.count(LOCAL_HEAD)
    if head % 2 or head > 1024:
        raise size.refuse(LOCAL_HEAD, "which cannot be right")
    size.require("attention.value_length_swa", head)
    size.require("rope.dimension_count_swa", head)
    local = replace(wide.settings, columns=head, base=read_base(size, LOCAL_BASE), stretch=1.0)
    return wide, Rope(blocks, halves=True, settings=local, head_size=head)


def per_layer_inputs(blocks: Blocks, x: Tensor, width: int) -> list[Tensor]:
    size = blocks.size
    table = blocks.weights.take(PER_LAYER_EMBEDDING, size.vocabulary, size.layers * width)
    own = blocks.apply(ops.GetRows(), table, blocks.input("tokens"))
    own = blocks.apply(ops.Copy(width**0.5), own)
    projection = blocks.weights.take(PER_LAYER_PROJECTION, size.layers * width, size.width)
    y = blocks.apply(ops.Linear(), x, projection)
    y = blocks.apply(ops.Copy(size.width**-0.5), y)
    y = blocks.rms_norm("per_layer_proj_norm", y, width)
    y = blocks.apply(ops.Copy(0.5**0.5), blocks.add(y, own))
    return blocks.split(y, *[width] * size.layers)


def _projections(blocks: Blocks, layer: str, x: Tensor, widths: list[int], has_own_kv: bool) -> list[Tensor]:
    """Projects to queries, and to keys and values if the block has its own. One matrix may serve both."""
    if blocks.has(f"{layer}.attn_qkv") or (has_own_kv and blocks.has(f"{layer}.attn_v")):
        return project(blocks, layer, x, widths)
    q = blocks.linear(f"{layer}.attn_q", x, widths[0])
    if not has_own_kv:
        return [q]
    k = blocks.linear(f"{layer}.attn_k", x, widths[1])
    return [q, k, k]


def keys_and_values(blocks: Blocks, layer: str, rope: Rope, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    k = rope(blocks.rms_norm(f"{layer}.attn_k_norm", k, rope.head_size))
    return with_earlier(blocks, layer, k, blocks.unweighted_norm(v, rope.head_size))


def skip_keys_and_values(blocks: Blocks, layer: str) -> None:
    """The released files have these weights even in the blocks that use those of earlier ones."""
    blocks.weights.unused -= {f"{layer}.attn_{part}.weight" for part in ("k", "v", "k_norm")}


def with_layer_input(blocks: Blocks, layer: str, x: Tensor, own_input: Tensor) -> Tensor:
    gate = blocks.linear(f"{layer}.inp_gate", x, own_input.shape[1])
    y = blocks.apply(ops.Activation(Curve.GELU), gate, own_input)
    return blocks.rms_norm(f"{layer}.post_norm", blocks.linear(f"{layer}.proj", y, blocks.size.width))


def _geglu(blocks: Blocks, gate: Tensor, up: Tensor) -> Tensor:
    return blocks.apply(ops.Activation(Curve.GELU), gate, up)


def _experts(blocks: Blocks, layer: str, x: Tensor) -> Tensor:
    size = blocks.size
    width = blocks.size.count("expert_feed_forward_length")
    scale = blocks.weights.take(f"{layer}.ffn_gate_inp.scale", size.width)
    normed = blocks.apply(ops.Norm(size.number(RMS_EPSILON)), x, scale)
    seen = blocks.apply(ops.Copy(size.width**-0.5), normed)
    routes = route(blocks, layer, seen)
    y = blocks.rms_norm(f"{layer}.pre_ffw_norm_2", x)
    rows = through_experts(blocks, layer, y, routes, width, _geglu)

    by_expert = blocks.weights.take(f"{layer}.ffn_down_exps.scale", size.count("expert_count"))
    weights = blocks.repeated(by_expert, 1)
    weights = blocks.apply(ops.Reshape(1), weights)
    weights = blocks.apply(ops.GetRows(), weights, routes.experts)
    weights = blocks.apply(ops.Reshape(routes.shares.shape[1]), weights)
    shares = blocks.multiply(routes.shares, weights)
    mixed = blocks.apply(experts.MixExperts(), rows, shares, routes.places)
    return blocks.rms_norm(f"{layer}.post_ffw_norm_2", mixed)


def _feed_forward(blocks: Blocks, layer: str, x: Tensor, width: int) -> Tensor:
    normed = blocks.rms_norm(f"{layer}.ffn_norm", x)
    y = gated_feed_forward(blocks, layer, normed, None, Curve.GELU, width=width)
    if blocks.size.count("expert_count", 0, least=0):
        y = blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm_1", y), _experts(blocks, layer, x))
    return blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm", y), x)


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    ropes = _ropes(blocks)
    latest = dict[int, tuple[Tensor, Tensor]]()
    sliding = size.by_layer(PATTERN, least=0, most=1)
    widths = size.by_layer("feed_forward_length")
    kv_heads = size.by_layer("attention.head_count_kv")
    own_kv = size.layers - size.count(SHARED, 0, least=0)
    if own_kv < size.layers and (own_kv < 2 or sliding[own_kv - 2 : own_kv] != [True, False]):
        raise size.refuse(SHARED, "and llama.cpp needs a sliding and then a wide block just before those")
    blocks.logit_cap = size.number("final_logit_softcapping", 0.0)
    x = blocks.apply(ops.Copy(size.width**0.5), blocks.embedding())
    input_width = size.count(PER_LAYER, 0, least=0)
    inputs = per_layer_inputs(blocks, x, input_width) if input_width else []
    sliding_window = size.count(WINDOW)
    for number, layer in enumerate(blocks.layers()):
        slides = sliding[number]
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        rope = ropes[slides]
        window = sliding_window if slides else 0
        heads = size.heads, kv_heads[number], kv_heads[number]
        qkv_widths = [count * rope.head_size for count in heads]
        q, *kv = _projections(blocks, layer, y, qkv_widths, has_own_kv=number < own_kv)
        q = rope(blocks.rms_norm(f"{layer}.attn_q_norm", q, rope.head_size))
        if number < own_kv:
            latest[slides] = keys_and_values(blocks, layer, rope, *kv)
        else:
            skip_keys_and_values(blocks, layer)
        y = mix(blocks, layer, q, *latest[slides], window=window, scale=1.0, head_size=rope.head_size)
        y = blocks.linear(f"{layer}.attn_output", y, size.width)
        x = blocks.add(blocks.rms_norm(f"{layer}.post_attention_norm", y), x)
        x = _feed_forward(blocks, layer, x, widths[number])
        if inputs:
            x = blocks.add(with_layer_input(blocks, layer, x, inputs[number]), x)
        if blocks.has(f"{layer}.layer_output_scale"):  # a constant, in transformers too
            factor = blocks.weights.stored(f"{layer}.layer_output_scale.weight", (1,)).floats()
            x = blocks.apply(ops.Copy(float(factor[0])), x)
    return blocks.rms_norm("output_norm", x)
