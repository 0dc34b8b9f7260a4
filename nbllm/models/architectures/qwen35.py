"""Qwen3.5's dense text models. Most blocks have a gated delta net, and every few have gated attention."""

from dataclasses import replace

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import (
    Blocks,
    FeedForward,
    Rope,
    delta_heads,
    delta_net,
    gated_feed_forward,
    mix,
    project,
    with_earlier,
)
from nbllm.models.blocks.rotary import SECTIONS, sectioned_rope
from nbllm.models.counterparts.attention import write_rope
from nbllm.models.counterparts.counterpart import (
    BLOCK_MODULES,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.counterparts.qwen_vl import read_sections
from nbllm.models.hyperparameters import Hyperparameters

BIASED = ()
_PERIOD = "full_attention_interval"
_RECURRENT = "attention.recurrent_layers"
_KINDS = ("full_attention", "linear_attention")


def _periodic(layers: int, period: int) -> list[bool]:
    return [(number + 1) % period > 0 for number in range(layers)]


def _recurrent_blocks(size: Hyperparameters) -> list[bool]:
    """Newer files have a flag for each block, which overrules the period."""
    periodic = _periodic(size.layers, size.count(_PERIOD, 4))
    if not size.has(_RECURRENT):
        return periodic
    return [bool(flag) for flag in size.by_layer(_RECURRENT, least=0, most=1)]


def _attention(blocks: Blocks, layer: str, x: Tensor, residual: Tensor, rope: Rope) -> Tensor:
    size = blocks.size
    head = size.head_size
    width = size.heads * size.head_size
    both, k, v = project(blocks, layer, x, [2 * width, size.kv_heads * head, size.kv_heads * head])
    # Each head's query is followed by its gate. With a row for each head, they are two halves.
    q, gate = blocks.split(blocks.apply(ops.Reshape(2 * head), both), head, head)
    q = blocks.apply(ops.Reshape(width), blocks.rms_norm(f"{layer}.attn_q_norm", q))
    k = blocks.rms_norm(f"{layer}.attn_k_norm", k, head)
    q = rope(q)
    k, v = with_earlier(blocks, layer, rope(k), v)
    y = mix(blocks, layer, q, k, v)
    gate = blocks.apply(ops.Reshape(width), gate)
    y = blocks.apply(ops.Activation(Curve.SIGMOID), gate, y)
    return blocks.linear(f"{layer}.attn_output", y, size.width, residual)


def forward(blocks: Blocks, feed_forward: FeedForward = gated_feed_forward) -> Tensor:
    size = blocks.size
    x = blocks.embedding()
    rope = sectioned_rope(blocks, interleaved=True)
    for layer, is_recurrent in zip(blocks.layers(), _recurrent_blocks(size), strict=True):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        x = delta_net(blocks, layer, y, x) if is_recurrent else _attention(blocks, layer, y, x, rope)
        x = feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.post_attention_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    layers = config["num_hidden_layers"]
    head_size = config["linear_key_head_dim"]
    config.require("linear_value_head_dim", head_size)
    recurrent = [bool(_KINDS.index(kind)) for kind in config.get("layer_types") or ()]
    recurrent = recurrent or _periodic(layers, config[_PERIOD])
    period = [*recurrent, False].index(False) + 1
    order = {_PERIOD: period} if recurrent == _periodic(layers, period) else {_RECURRENT: recurrent}
    inner_size = config["linear_num_value_heads"] * head_size
    return {
        **order,
        SECTIONS: read_sections(config, (11, 11, 10), interleaved=True),
        "ssm.inner_size": inner_size,
    }


def _write(size: Hyperparameters) -> Entries:
    scaling = write_rope(size, ())["rope_scaling"] or {"rope_type": "default"}
    return {
        "rope_scaling": scaling | {"mrope_section": size.numbers(SECTIONS)[:3], "mrope_interleaved": True},
        "layer_types": [_KINDS[is_recurrent] for is_recurrent in _recurrent_blocks(size)],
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
    return {
        **dict.fromkeys(norms, Layout(offset=1)),
        **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_dt.bias"), Layout(dealt(1))),
        "attn_qkv": Layout(channels),
        "ssm_conv1d": Layout(channels, has_middle_axis=True),
        "attn_gate": Layout(dealt(head_size)),
        "ssm_out": Layout(columns=dealt(head_size)),
        "ssm_a": Layout(dealt(1), is_log_of_negation=True),
    }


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
    defaults={
        **dict(zip(_DELTA_SETTINGS.values(), (4, 128, 16, 32), strict=True)),
        "linear_value_head_dim": 128,
        "head_dim": 256,
        "num_key_value_heads": 4,
        _PERIOD: 4,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32_768,
    },
    fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,)},
    block_modules={
        **without(BLOCK_MODULES, "ffn_norm"),
        "post_attention_norm": "post_attention_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    block_tensors={"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    layouts=_layouts,
    read=_read,
    write=_write,
    scalings=("partial",),
    other_parts=("mtp.", "visual."),
)
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="qwen3_5"))
