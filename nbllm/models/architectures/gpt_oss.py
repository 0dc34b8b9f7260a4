"""OpenAI's gpt-oss: attention with sinks, a sliding window in every other block, and experts with biases."""

import numpy as np

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, mixture_of_experts, self_attention
from nbllm.models.blocks.attention import local_rope, windows
from nbllm.models.counterparts.attention import layer_types, read_period, require_one_rope, write_rope
from nbllm.models.counterparts.counterpart import (
    ATTENTION_MODULES,
    ORIGINAL,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.counterparts.layouts import FusedExperts
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

BIASED = (*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_PERIOD = 2
_LIMIT = 7.0


def _clamped_gating(blocks: Blocks, gate: Tensor, up: Tensor) -> Tensor:
    up = blocks.apply(ops.Activation(Curve.CLAMP, _LIMIT), up)
    up = blocks.add(up, blocks.constant("ones", np.ones(up.shape[1])))
    return blocks.apply(ops.Activation(Curve.CLAMPED_QUICK_GELU, _LIMIT), gate, up)


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    x = blocks.embedding()
    wide = Rope(blocks, halves=True)
    local = local_rope(blocks, wide)
    width = size.count("expert_feed_forward_length")
    for layer, window in zip(blocks.layers(), windows(size, _PERIOD), strict=True):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        x = self_attention(blocks, layer, y, x, local if window else wide, window=window, has_sinks=True)
        y = blocks.rms_norm(f"{layer}.post_attention_norm", x)
        x = mixture_of_experts(blocks, layer, y, x, width, _clamped_gating)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    return {PATTERN: read_period(config, _PERIOD)}


def _write(size: Hyperparameters) -> Entries:
    require_one_rope(size)
    scaling = write_rope(size, ())["rope_scaling"] or {"rope_type": "default"}  # none would mean YaRN
    return {"layer_types": layer_types(windows(size, _PERIOD)), "rope_scaling": scaling}


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}
COUNTERPARTS = (
    Counterpart(
        "gpt_oss",
        "GptOssForCausalLM",
        settings={
            **SETTINGS,
            WINDOW: "sliding_window",
            "expert_feed_forward_length": "intermediate_size",
            "expert_count": "num_local_experts num_experts",
            "expert_used_count": "num_experts_per_tok",
        },
        defaults={
            "head_dim": 64,
            "num_key_value_heads": 8,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150_000.0,
            "rope_parameters": _YARN,
        },
        fixed={"swiglu_limit": (_LIMIT,), "swiglu_alpha": (ops.QUICK_GELU_SLOPE,), "attention_bias": (True,)},
        block_modules={
            **without(ATTENTION_MODULES, "ffn_norm"),
            "post_attention_norm": "post_attention_layernorm",
            "ffn_gate_inp": "mlp.router",
        },
        block_tensors={"attn_sinks.weight": "self_attn.sinks"},
        experts=FusedExperts(is_transposed=True, is_interleaved=True, may_be_mxfp4=True),
        read=_read,
        write=_write,
    ),
)
