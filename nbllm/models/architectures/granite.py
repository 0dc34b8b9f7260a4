"""Granite 3, and the Granite 4 models that have only attention: a Llama with four constant scales."""

from collections.abc import Sequence
from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, FeedForward, Rope, gated_feed_forward, mamba2, self_attention
from nbllm.models.blocks.feed_forward import SHARED_WIDTH
from nbllm.models.counterparts.counterpart import (
    ATTENTION_MODULES,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    biases_of,
)
from nbllm.models.counterparts.layouts import rotating_neighbours, stacked
from nbllm.models.hyperparameters import Hyperparameters

BIASED = LINEARS
#: Granite's files say with this whether there is RoPE at all.
HAS_ROPE = "rope.scaling.finetuned"
#: What a configuration may call a block with attention.
ATTENDING = {"attention", "full_attention"}
_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _scales(size: Hyperparameters) -> list[float]:
    """Returns the four scales. A file says with zero that a scale is not there."""
    usual = 1.0, size.head_size**-0.5, 1.0, 1.0
    return [size.number(key, 0.0) or default for key, default in zip(_SCALES, usual, strict=True)]


def forward(
    blocks: Blocks, feed_forward: FeedForward = gated_feed_forward, has_mamba: Sequence[bool] = ()
) -> Tensor:
    size = blocks.size
    rope = Rope(blocks, halves=False, factors=True)
    size.disregard("ssm.", SHARED_WIDTH)  # the converter for Granite 4 writes them
    embedding_scale, attention_scale, residual_scale, logit_divisor = _scales(size)
    has_rope = size.get(HAS_ROPE, bool, True)
    x = blocks.apply(ops.Copy(embedding_scale), blocks.embedding())
    for number, layer in enumerate(blocks.layers()):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        if has_mamba and has_mamba[number]:
            y = mamba2(blocks, layer, y, None)
        else:
            y = self_attention(blocks, layer, y, None, rope if has_rope else None, scale=attention_scale)
        x = blocks.add(blocks.apply(ops.Copy(residual_scale), y), x)
        y = feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), None)
        x = blocks.add(blocks.apply(ops.Copy(residual_scale), y), x)
    return blocks.apply(ops.Copy(1 / logit_divisor), blocks.rms_norm("output_norm", x))


def write_scales(size: Hyperparameters) -> Entries:
    return biases_of(size) | dict(zip(_SCALES.values(), _scales(size), strict=True))


def _write(size: Hyperparameters) -> Entries:
    size.require(HAS_ROPE, True)
    return write_scales(size)


def read_has_rope(config: Config) -> Entries:
    return {HAS_ROPE: config.get("position_embedding_type") == "rope"}


def _only_attends(config: Config) -> bool:
    return set(config.get("layer_types") or ["mamba"]) <= ATTENDING and config.get("num_local_experts") == 0


THIRD = Counterpart(
    "granite",
    "GraniteForCausalLM",
    settings=SETTINGS | _SCALES,
    defaults=dict.fromkeys(_SCALES.values(), 1.0),
    layouts=rotating_neighbours,
    write=_write,
    scalings=("llama3", "longrope"),
)
FOURTH = replace(
    THIRD,
    model_type="granitemoehybrid",
    settings=THIRD.settings | {"feed_forward_length": "shared_intermediate_size"},
    block_modules={
        **ATTENTION_MODULES,
        **dict.fromkeys(("ffn_gate", "ffn_up"), "shared_mlp.input_linear"),
        "ffn_down": "shared_mlp.output_linear",
    },
    layouts=lambda size: rotating_neighbours(size) | stacked(size.feed_forward, "ffn_gate", "ffn_up"),
    suits=_only_attends,
    read=read_has_rope,
)
COUNTERPARTS = (THIRD, FOURTH)
