"""OLMo 2 and 3, which normalize their queries and keys, and each half-block's output instead of its input.

Most of OLMo 3's blocks have a sliding window, and their RoPE is not scaled.
"""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks, Rope, attend, gated_feed_forward, project
from nbllm.models.blocks.attention import windows
from nbllm.models.counterparts.attention import layer_types, read_period, write_rope
from nbllm.models.counterparts.counterpart import (
    BLOCK_MODULES,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

BIASED = ()
_PERIOD = 4


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    wide = Rope(blocks, halves=True)
    local = Rope(blocks, halves=True, settings=replace(wide.settings, scaling="none", stretch=1, magnitude=1))
    for layer, window in zip(blocks.layers(), windows(blocks.size, _PERIOD, 0), strict=True):
        rope = local if window else wide
        q, k, v = project(blocks, layer, x)
        q = blocks.rms_norm(f"{layer}.attn_q_norm", q)
        k = blocks.rms_norm(f"{layer}.attn_k_norm", k)
        y = attend(blocks, layer, rope(q), rope(k), v, window=window)
        x = blocks.add(blocks.rms_norm(f"{layer}.post_attention_norm", y), x)
        y = gated_feed_forward(blocks, layer, x, None)
        x = blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm", y), x)
    return blocks.rms_norm("output_norm", x)


def _read_third(config: Config) -> Entries:
    local = config.rope("sliding_attention")
    local.require("rope_type", "default")
    local.require("rope_theta", config.rope()["rope_theta"])
    return {PATTERN: read_period(config, _PERIOD)}


def _write_third(size: Hyperparameters) -> Entries:
    rope = write_rope(size, ())
    plain = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    kinds = {"sliding_attention": plain, "full_attention": plain | (rope["rope_scaling"] or {})}
    return {"layer_types": layer_types(windows(size, _PERIOD, 0)), "rope_parameters": kinds}


_SECOND = Counterpart(
    "olmo2",
    "Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,)},
    block_modules={
        **without(BLOCK_MODULES, "attn_norm", "ffn_norm"),
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)
_THIRD = replace(
    _SECOND,
    model_type="olmo3",
    model_class="Olmo3ForCausalLM",
    suits=lambda config: bool(config.get("sliding_window")),
    settings=SETTINGS | {WINDOW: "sliding_window"},
    defaults=_SECOND.defaults | {"sliding_window": 4096, "rope_theta": 5e5},
    read=_read_third,
    write=_write_third,
)
COUNTERPARTS = (_THIRD, _SECOND)
