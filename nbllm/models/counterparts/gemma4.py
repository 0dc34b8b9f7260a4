"""Gemma 4 in transformers, where many settings differ from block to block."""

from dataclasses import replace
from typing import Any

import numpy as np

from nbllm.dtypes import Array
from nbllm.models.blocks.attention import sliding_blocks
from nbllm.models.blocks.rotary import LOCAL_BASE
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
from nbllm.models.counterparts.layouts import FusedExperts
from nbllm.models.hyperparameters import KV_HEADS, PATTERN, WINDOW, Hyperparameters

SHARED = "attention.shared_kv_layers"
LOCAL_HEAD = "attention.key_length_swa"
PER_LAYER = "embedding_length_per_layer_input"
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_FACTORS = "rope_freqs.weight"
_KINDS = "full_attention", "sliding_attention"
_ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def _factors(pairs: int, turning: int) -> Array:
    """A GGUF stops a pair by dividing its frequency by a huge factor."""
    return np.where(np.arange(pairs) < turning, 1, 1e30).astype(np.float32)


def once_if_equal(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _wide_heads(config: Config, sliding: list[bool]) -> tuple[int, int]:
    """Returns the head size and the number of KV heads of the blocks that do not slide."""
    usual = {"head_dim": config["head_dim"], "num_key_value_heads": config["num_key_value_heads"]}
    given = config.get("per_layer_config")
    if given is None:
        kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
        return int(config["global_head_dim"]), int(kv_heads or usual["num_key_value_heads"])
    changes: dict[int, Any] = {int(number): each for number, each in given.items()}
    layers = [usual | changes.get(number, {}) for number in range(len(sliding))]
    if layers != [usual if slides else layers[-1] for slides in sliding] or len(layers[-1]) > len(usual):
        raise config.error("per_layer_config changes more than a gemma4 GGUF can express.")
    return int(layers[-1]["head_dim"]), int(layers[-1]["num_key_value_heads"])


def _read_rope(config: Config, head: int, local_head: int) -> Entries:
    wide = config.rope("full_attention")
    local = config.rope("sliding_attention")
    wide.require("rope_type", "proportional")
    wide.require("factor", 1)
    local.require("rope_type", "default")
    if not 0 < head < 1024:
        raise config.error(f"heads of size {head} cannot be right.")
    return {
        "rope.freq_base": float(wide["rope_theta"]),
        "rope.dimension_count": head,
        LOCAL_BASE: float(local["rope_theta"]),
        "rope.dimension_count_swa": local_head,
        _FACTORS: _factors(head // 2, int((wide.get("partial_rotary_factor") or 1) * head // 2)),
    }


def _read(config: Config) -> Entries:
    layers = int(config["num_hidden_layers"])
    width = int(config["intermediate_size"])
    local_head = int(config["head_dim"])
    kinds = config.get("layer_types") or [_KINDS[slides] for slides in sliding_blocks(layers, 6)]
    sliding = [*(kind == "sliding_attention" for kind in kinds[:-1]), False]  # as transformers has it
    head, kv_heads = _wide_heads(config, sliding)
    shared = int(config["num_kv_shared_layers"])
    doubled = shared if config.get("use_double_wide_mlp") else 0
    if config["hidden_size_per_layer_input"]:
        config.require("vocab_size_per_layer_input", config["vocab_size"])
    return {
        PATTERN: sliding,
        SHARED: shared,
        PER_LAYER: int(config["hidden_size_per_layer_input"]),
        "attention.key_length": head,
        LOCAL_HEAD: local_head,
        "attention.value_length_swa": local_head,
        KV_HEADS: once_if_equal([config["num_key_value_heads"] if x else kv_heads for x in sliding]),
        "feed_forward_length": once_if_equal([width] * (layers - doubled) + [2 * width] * doubled),
        **{key: int(config[name]) for key, name in _EXPERTS.items() if config.get("enable_moe_block")},
        **_read_rope(config, head, local_head),
    }


def _write_rope(size: Hyperparameters) -> Entries:
    pairs = size.head_size // 2
    stored = size.model.tensors.get(_FACTORS)
    turning = int((stored.floats() == 1).sum()) if stored else pairs
    if stored and not np.array_equal(stored.floats(), _factors(pairs, turning)):
        raise size.model.error(f"transformers' gemma4 has no setting that gives its {_FACTORS}.")
    size.require("rope.scaling.factor", 1.0)
    wide = {"partial_rotary_factor": turning / pairs, "rope_theta": size.number("rope.freq_base", 10_000.0)}
    local = {"rope_theta": size.number(LOCAL_BASE, 10_000.0)}
    return {kind: _ROPE[kind] | own for kind, own in zip(_KINDS, (wide, local), strict=True)}


def _write(size: Hyperparameters) -> Entries:
    sliding = size.by_layer(PATTERN, least=0, most=1)
    widths = size.by_layer("feed_forward_length")
    kv_heads = dict(zip(sliding, size.by_layer(KV_HEADS), strict=True))
    shared = size.count(SHARED, 0, least=0)
    wide = {"head_dim": size.head_size, "num_key_value_heads": kv_heads.get(False)}
    owners = [number for number in range(size.layers - shared) if not sliding[number]]
    return {
        "layer_types": [_KINDS[slides] for slides in sliding],
        "head_dim": size.count(LOCAL_HEAD),
        "num_key_value_heads": kv_heads.get(True, size.kv_heads),
        # The first two are how the released models say it, and the third is how transformers 5.27 does.
        "global_head_dim": size.head_size,
        "num_global_key_value_heads": kv_heads.get(False),
        "per_layer_config": {str(number): wide for number, slides in enumerate(sliding) if not slides},
        "attention_k_eq_v": any(f"blk.{number}.attn_v.weight" not in size.model.tensors for number in owners),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": size.count(PER_LAYER, 0, least=0),
        "vocab_size_per_layer_input": size.vocabulary if size.model.tensors else None,
        "enable_moe_block": size.count("expert_count", 0, least=0) > 0,
        "rope_parameters": _write_rope(size),
    } | {name: size.count(key, 0, least=0) or None for key, name in _EXPERTS.items()}


PER_LAYER_MODULES = {
    **MODULES,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
PER_LAYER_BLOCK_MODULES = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_TEXT = Counterpart(
    "gemma4_text",
    "Gemma4ForCausalLM",
    settings={
        **without(SETTINGS, KV_HEADS, "feed_forward_length"),
        WINDOW: "sliding_window",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    defaults={
        "vocab_size": 262_144,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "rope_parameters": _ROPE,
        "tie_word_embeddings": True,
    },
    fixed={
        "hidden_activation": TANH_GELU,
        "attention_bias": (False,),
        "use_bidirectional_attention": (None, "vision"),
    },
    modules=PER_LAYER_MODULES,
    block_modules={
        **GEMMA_MODULES,
        **PER_LAYER_BLOCK_MODULES,
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{number}": f"post_feedforward_layernorm_{number}" for number in (1, 2)},
    },
    block_tensors={
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
    },
    experts=FusedExperts("experts"),
    read=_read,
    write=_write,
    scalings=None,
)
OTHER_PARTS = "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."
#: The same text model with neither per-layer embeddings nor experts.
_UNIFIED = replace(
    _TEXT,
    model_type="gemma4_unified_text",
    defaults={
        **_TEXT.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    },
)
COUNTERPARTS = (
    _TEXT,
    replace(_TEXT, model_type="gemma4", other_parts=OTHER_PARTS),
    _UNIFIED,
    replace(_UNIFIED, model_type="gemma4_unified", other_parts=(*OTHER_PARTS, "vision_embedder.")),
)
