"""Gemma 2. Every other block sees a sliding window, and attention scores and logits have a soft cap."""

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.blocks.attention import local_rope, windows
from nbllm.models.counterparts.attention import layer_types, read_period, require_one_rope
from nbllm.models.counterparts.counterpart import (
    GEMMA_MODULES,
    MODULES,
    SETTINGS,
    TANH_GELU,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

BIASED = QKV
_PERIOD = 2
_WINDOW = 4096
#: The soft caps, with the values that llama.cpp assumes. It has no way to turn either off.
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def _score_divisor(layers: int, width: int, heads: int, head_size: int) -> int:
    """The file does not say, so llama.cpp knows the 27B model by its depth."""
    return width // heads if layers == 46 else head_size


def _caps(size: Hyperparameters) -> Entries:
    return {key: size.number(key, usual) for key, usual in _CAPS.items()}


def after_attention(blocks: Blocks, layer: str, x: Tensor, attended: Tensor) -> Tensor:
    """Adds the rest of a block. Each half's output is normalized before it joins the residual."""
    x = blocks.add(blocks.rms_norm(f"{layer}.post_attention_norm", attended), x)
    y = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), None, Curve.GELU)
    return blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm", y), x)


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    wide = Rope(blocks, halves=True)
    local = local_rope(blocks, wide)
    caps = _caps(size)
    cap = caps["attn_logit_softcapping"]
    blocks.logit_cap = caps["final_logit_softcapping"]
    scale = _score_divisor(size.layers, size.width, size.heads, size.head_size) ** -0.5
    x = blocks.apply(ops.Copy(size.width**0.5), blocks.embedding())
    for layer, window in zip(blocks.layers(), windows(size, _PERIOD, _WINDOW), strict=True):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        rope = local if window else wide
        y = self_attention(blocks, layer, y, None, rope, window=window, scale=scale, cap=cap)
        x = after_attention(blocks, layer, x, y)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    sizes = [config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim")]
    config.require("query_pre_attn_scalar", _score_divisor(*sizes))
    return {PATTERN: read_period(config, _PERIOD)} | {key: float(config[key]) for key in _CAPS}


def _write(size: Hyperparameters) -> Entries:
    require_one_rope(size)
    return {
        **_caps(size),
        "query_pre_attn_scalar": _score_divisor(size.layers, size.width, size.heads, size.head_size),
        "layer_types": layer_types(windows(size, _PERIOD, _WINDOW)),
    }


_MODULES = without(GEMMA_MODULES, "attn_q_norm", "attn_k_norm")
_NORMS = [name for name in (*_MODULES, *MODULES) if name.endswith("norm")]
COUNTERPARTS = (
    Counterpart(
        "gemma2",
        "Gemma2ForCausalLM",
        settings=SETTINGS | {WINDOW: "sliding_window"},
        defaults={
            **_CAPS,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "num_key_value_heads": 4,
            "max_position_embeddings": 8192,
            "sliding_window": _WINDOW,
            "tie_word_embeddings": True,
        },
        fixed={
            "hidden_activation": TANH_GELU,
            "attention_bias": (False,),
            "use_bidirectional_attention": (None, False),
        },
        block_modules=_MODULES,
        layouts=lambda _: dict.fromkeys(_NORMS, Layout(offset=1)),
        read=_read,
        write=_write,
    ),
)
