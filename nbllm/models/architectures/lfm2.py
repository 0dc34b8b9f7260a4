"""Liquid's LFM2 and LFM2.5. Most blocks have a short gated convolution, and the others Qwen3's attention."""

import math

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen3
from nbllm.models.blocks import QKV, Blocks, FeedForward, Rope, gated_feed_forward, short_convolution
from nbllm.models.counterparts.counterpart import (
    ATTENTION_MODULES,
    MODULES,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hyperparameters import KV_HEADS, RMS_EPSILON, WINDOW, Hyperparameters

BIASED = QKV


def forward(blocks: Blocks, feed_forward: FeedForward = gated_feed_forward) -> Tensor:
    size = blocks.size
    x = blocks.embedding()
    rope = Rope(blocks, halves=True)
    window = size.count(WINDOW, 0, least=0)
    for layer, kv_heads in zip(blocks.layers(), size.by_layer(KV_HEADS, least=0), strict=True):
        if kv_heads:
            x = qwen3.attention(blocks, layer, x, rope, window)
        else:
            x = short_convolution(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x)
        x = feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("token_embd_norm", x)  # it is the final norm, despite its name


def _feed_forward_width(config: Config) -> int:
    width = int(config["block_ff_dim intermediate_size"])
    if not config.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    unit = int(config["block_multiple_of"])
    factor = config.get("block_ffn_dim_multiplier")
    return width if factor is None else unit * math.ceil(int(factor * width) / unit)


def _read(config: Config) -> Entries:
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types")
    attending = config.get("full_attn_idxs")
    kinds = kinds or ["full_attention" if attending is None or at in attending else "conv" for at in layers]
    kv_heads = [0 if kind == "conv" else int(config["num_key_value_heads"]) for kind in kinds]
    return {KV_HEADS: kv_heads, "feed_forward_length": _feed_forward_width(config)}


def _write(size: Hyperparameters) -> Entries:
    size.require(WINDOW, 0)
    return {
        "layer_types": ["full_attention" if each else "conv" for each in size.by_layer(KV_HEADS, least=0)],
        "num_key_value_heads": size.kv_heads,
        "intermediate_size": size.feed_forward,
        "block_auto_adjust_ff_dim": False,
    }


COUNTERPARTS = (
    Counterpart(
        "lfm2",
        "Lfm2ForCausalLM",
        settings={
            **without(SETTINGS, KV_HEADS, "feed_forward_length"),
            RMS_EPSILON: "norm_eps",
            "shortconv.l_cache": "conv_L_cache",
        },
        defaults={
            "num_key_value_heads": 8,
            "norm_eps": 1e-5,
            "conv_L_cache": 3,
            "rope_theta": 1e6,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
            "max_position_embeddings": 128_000,
            "tie_word_embeddings": True,
        },
        fixed={"conv_bias": (False,)},
        modules=without(MODULES, "output_norm") | {"token_embd_norm": "model.embedding_norm"},
        block_modules={
            **ATTENTION_MODULES,
            "attn_norm": "operator_norm",
            "ffn_norm": "ffn_norm",
            "attn_output": "self_attn.out_proj",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
            "ffn_gate": "feed_forward.w1",
            "ffn_down": "feed_forward.w2",
            "ffn_up": "feed_forward.w3",
        },
        layouts=lambda _: {"shortconv.conv": Layout(has_middle_axis=True)},
        read=_read,
        write=_write,
    ),
)
