"""Granite 3, and the Granite 4 models that have only attention: a Llama with four constant scales."""

from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, Rope, attend, gated_feed_forward, project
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
_HAS_ROPE = "rope.scaling.finetuned"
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


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    rope = Rope(blocks, halves=False, factors=True)
    size.disregard("ssm.", "expert_shared_feed_forward_length")  # the converter for Granite 4 writes them
    embedding_scale, attention_scale, residual_scale, logit_divisor = _scales(size)
    x = blocks.apply(ops.Copy(embedding_scale), blocks.embedding())
    for layer in blocks.layers():
        q, k, v = project(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x))
        if size.get(_HAS_ROPE, bool, True):
            q = rope(q)
            k = rope(k)
        y = attend(blocks, layer, q, k, v, scale=attention_scale)
        x = blocks.add(blocks.apply(ops.Copy(residual_scale), y), x)
        y = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), None)
        x = blocks.add(blocks.apply(ops.Copy(residual_scale), y), x)
    return blocks.apply(ops.Copy(1 / logit_divisor), blocks.rms_norm("output_norm", x))


def _write(size: Hyperparameters) -> Entries:
    size.require(_HAS_ROPE, True)
    return biases_of(size) | dict(zip(_SCALES.values(), _scales(size), strict=True))


def _read_fourth(config: Config) -> Entries:
    if set(config["layer_types"]) - {"attention", "full_attention"} or config["num_local_experts"]:
        raise config.error("it has Mamba layers or experts. nbllm runs the Granite models that have neither.")
    return {_HAS_ROPE: config.get("position_embedding_type") == "rope"}


_THIRD = Counterpart(
    "granite",
    "GraniteForCausalLM",
    settings=SETTINGS | _SCALES,
    defaults=dict.fromkeys(_SCALES.values(), 1.0),
    layouts=rotating_neighbours,
    write=_write,
    scalings=("llama3", "longrope"),
)
_FOURTH = replace(
    _THIRD,
    model_type="granitemoehybrid",
    settings=_THIRD.settings | {"feed_forward_length": "shared_intermediate_size"},
    block_modules={
        **ATTENTION_MODULES,
        **dict.fromkeys(("ffn_gate", "ffn_up"), "shared_mlp.input_linear"),
        "ffn_down": "shared_mlp.output_linear",
    },
    layouts=lambda size: rotating_neighbours(size) | stacked(size.feed_forward, "ffn_gate", "ffn_up"),
    read=_read_fourth,
)
COUNTERPARTS = (_THIRD, _FOURTH)
