"""Gemma 3's text model. Most blocks see a sliding window, and have RoPE of their own."""

from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.architectures.gemma2 import after_attention
from nbllm.models.blocks import QKV, Blocks, Rope, attend, project
from nbllm.models.blocks.attention import windows
from nbllm.models.blocks.rotary import LOCAL_BASE, read_base
from nbllm.models.counterparts.attention import layer_types, read_period
from nbllm.models.counterparts.counterpart import (
    GEMMA_MODULES,
    MODULES,
    SETTINGS,
    TANH_GELU,
    Config,
    Counterpart,
    Entries,
)
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

BIASED = QKV
_PERIOD = 6


def _score_divisor(layers: int, width: int, heads: int, head_size: int) -> int:
    """The file does not say, so llama.cpp knows the 27B model by its depth."""
    return width // heads if layers == 62 else head_size


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    wide = Rope(blocks, halves=True)
    unscaled = replace(wide.settings, base=read_base(size, LOCAL_BASE), stretch=1.0)
    local = Rope(blocks, halves=True, settings=unscaled)
    scale = _score_divisor(size.layers, size.width, size.heads, size.head_size) ** -0.5
    blocks.logit_cap = size.number("final_logit_softcapping", 0.0)
    x = blocks.apply(ops.Copy(size.width**0.5), blocks.embedding())
    for layer, window in zip(blocks.layers(), windows(size, _PERIOD, 0), strict=True):
        rope = local if window else wide
        q, k, v = project(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x))
        q = blocks.rms_norm(f"{layer}.attn_q_norm", q, size.head_size)
        k = blocks.rms_norm(f"{layer}.attn_k_norm", k, size.head_size)
        y = attend(blocks, layer, rope(q), rope(k), v, window=window, scale=scale)
        x = after_attention(blocks, layer, x, y)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    sizes = [config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")]
    config.require("query_pre_attn_scalar", _score_divisor(*sizes))
    period = read_period(config, config.get("sliding_window_pattern _sliding_window_pattern") or _PERIOD)
    local = config.rope("sliding_attention")
    local.require("rope_type", "default")
    return {PATTERN: period, LOCAL_BASE: float(local.get("rope_theta") or config["rope_local_base_freq"])}


def _write(size: Hyperparameters) -> Entries:
    return {
        "query_pre_attn_scalar": _score_divisor(size.layers, size.width, size.heads, size.head_size),
        "layer_types": layer_types(windows(size, _PERIOD, 0)),
        "rope_local_base_freq": size.number(LOCAL_BASE, 10_000.0),
    }


_NORMS = [name for name in (*GEMMA_MODULES, *MODULES) if name.endswith("norm")]
_TEXT = Counterpart(
    "gemma3_text",
    "Gemma3ForCausalLM",
    settings=SETTINGS | {WINDOW: "sliding_window", "final_logit_softcapping": "final_logit_softcapping"},
    defaults={
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
    fixed={
        "hidden_activation": TANH_GELU,
        "attn_logit_softcapping": (None,),
        "attention_bias": (False,),
        "use_bidirectional_attention": (False,),
    },
    block_modules=GEMMA_MODULES,
    layouts=lambda _: dict.fromkeys(_NORMS, Layout(offset=1)),
    read=_read,
    write=_write,
)
_OTHER_PARTS = "vision_tower.", "multi_modal_projector."
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="gemma3", other_parts=_OTHER_PARTS))
