"""Qwen3.5's dense text models. Most blocks have a gated delta net, and every few have gated attention."""

from dataclasses import replace

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks, Rope, delta_heads, delta_net, gated_feed_forward, mix, with_earlier
from nbllm.models.hf.config import Config, Entries
from nbllm.models.hf.counterpart import BLOCK_MODULES, SETTINGS, Counterpart, without
from nbllm.models.hf.layouts import Layout
from nbllm.models.hf.rope import write_rope
from nbllm.models.hyperparameters import Hyperparameters

BIASED = ()
_PERIOD, _SECTIONS = "full_attention_interval", "rope.dimension_sections"


def _kinds(layers: int, period: int) -> list[str]:
    return ["linear_attention" if (number + 1) % period else "full_attention" for number in range(layers)]


def _check_sections(size: Hyperparameters, pairs: int) -> None:
    """Pairs take turns at an image's three axes, which in a text are all the position. Others stand still."""
    sections = [*size.numbers(_SECTIONS), 0, 0, 0]
    places = (pair % max(1, sum(sections)) for pair in range(pairs))
    if any(place >= 3 * sections[place % 3] for place in places):
        raise size.refuse(_SECTIONS, "which leaves some pairs without a position in llama.cpp")


def _attention(blocks: Blocks, layer: str, x: Tensor, residual: Tensor, rope: Rope) -> Tensor:
    size = blocks.size
    head, width = size.head_size, size.heads * size.head_size
    # Each head's query is followed by its gate. With a row for each head, they are two halves.
    both = blocks.apply(ops.Reshape(2 * head), blocks.linear(f"{layer}.attn_q", x, 2 * width))
    q, gate = blocks.split(both, head, head)
    q = blocks.apply(ops.Reshape(width), blocks.rms_norm(f"{layer}.attn_q_norm", q))
    k, v = (blocks.linear(f"{layer}.attn_{part}", x, size.kv_heads * head) for part in "kv")
    k = blocks.rms_norm(f"{layer}.attn_k_norm", k, head)
    y = mix(blocks, layer, rope(q), *with_earlier(blocks, layer, rope(k), v))
    y = blocks.apply(ops.Activation(Curve.SIGMOID), blocks.apply(ops.Reshape(width), gate), y)
    return blocks.linear(f"{layer}.attn_output", y, size.width, residual)


def forward(blocks: Blocks) -> Tensor:
    size, x, rope = blocks.size, blocks.embedding(), Rope(blocks, halves=True)
    _check_sections(size, rope.settings.columns // 2)
    for layer, kind in zip(blocks.layers(), _kinds(size.layers, size.count(_PERIOD, 4)), strict=True):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        if kind == "full_attention":
            x = _attention(blocks, layer, y, x, rope)
        else:
            x = delta_net(blocks, layer, y, x)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.post_attention_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    layers, head_size = config["num_hidden_layers"], config["linear_key_head_dim"]
    config.require("linear_value_head_dim", head_size)
    kinds = config.get("layer_types") or _kinds(layers, config[_PERIOD])
    period = [*kinds, "full_attention"].index("full_attention") + 1
    if kinds != _kinds(layers, period):
        raise config.error("layer_types does not repeat regularly, which a qwen35 GGUF cannot express.")
    sections = [*map(int, config.rope().get("mrope_section") or (11, 11, 10)), 0][:4]
    inner_size = config["linear_num_value_heads"] * head_size
    return {_PERIOD: period, _SECTIONS: sections, "ssm.inner_size": inner_size}


def _write(size: Hyperparameters) -> Entries:
    scaling = write_rope(size, ())["rope_scaling"] or {"rope_type": "default"}
    return {
        "rope_scaling": scaling | {"mrope_section": size.numbers(_SECTIONS)[:3], "mrope_interleaved": True},
        "layer_types": _kinds(size.layers, size.count(_PERIOD, 4)),
        "linear_value_head_dim": size.count("ssm.state_size"),
        "partial_rotary_factor": size.count("rope.dimension_count", size.head_size) / size.head_size,
    }


def _layouts(size: Hyperparameters) -> dict[str, Layout]:
    groups, heads, head_size = delta_heads(size)

    def dealt(each: int) -> Array:
        """transformers has a group's heads together, and GGUF deals the heads out to the groups in turn."""
        return np.arange(heads * each).reshape(groups, -1, each).swapaxes(0, 1).ravel()

    channels = np.concatenate([np.arange(2 * groups * head_size), 2 * groups * head_size + dealt(head_size)])
    norms = "attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "output_norm"
    return (
        dict.fromkeys(norms, Layout(offset=1))
        | dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_dt.bias"), Layout(dealt(1)))
        | {"attn_qkv": Layout(channels), "ssm_conv1d": Layout(channels, has_middle_axis=True)}
        | {"attn_gate": Layout(dealt(head_size)), "ssm_out": Layout(columns=dealt(head_size))}
        | {"ssm_a": Layout(dealt(1), is_log_of_negation=True)}
    )


_DELTA_SETTINGS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_TEXT = Counterpart(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    settings=SETTINGS | _DELTA_SETTINGS,
    defaults=dict(zip(_DELTA_SETTINGS.values(), (4, 128, 16, 32), strict=True))
    | {"linear_value_head_dim": 128, "head_dim": 256, "num_key_value_heads": 4, _PERIOD: 4}
    | {"partial_rotary_factor": 0.25, "max_position_embeddings": 32_768},
    fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,)},
    block_modules=without(BLOCK_MODULES, "ffn_norm")
    | {"post_attention_norm": "post_attention_layernorm"}
    | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
    | {"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z"}
    | {"ssm_alpha": "linear_attn.in_proj_a", "ssm_beta": "linear_attn.in_proj_b"}
    | {"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"},
    block_tensors={"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    layouts=_layouts,
    read=_read,
    write=_write,
    scalings=("partial",),
    other_parts=("mtp.", "visual."),
)
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="qwen3_5"))
