"""Translates the GGUF files of Ollama's own converter, which renames some things and leaves out others.

nbllm reads such a file as llama.cpp's converter would have written it, and writes it back as it was.
"""

import re
from dataclasses import replace
from typing import Any

from gguf import GGUFValue, GGUFValueType

from nbllm.formats.model_file import EMBEDDING, ModelFile, Respelling
from nbllm.formats.ollama.store import ANOTHER_COPY
from nbllm.formats.overrides import typed

#: New metadata values by key. None takes a key away, and a GGUFValue keeps its type.
Changes = dict[str, Any]

_PRE = "tokenizer.ggml.pre"
SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl"}
#: The pre-tokenizer that Ollama's engine assumes where a file names none.
_PRE_TOKENIZERS = {
    "mistral3": "tekken",
    "gpt-oss": "gpt-4o",
    "lfm2": "lfm2",
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen2vl", "qwen3vl", "qwen3vlmoe"), "qwen2"),
}
_RENAMED_TENSORS = {
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    "gpt-oss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
    **dict.fromkeys(("qwen35", "qwen35moe"), {r"\.ssm_dt$": ".ssm_dt.bias"}),  # noqa: RUF024
}
_RENAMED_SETTINGS = {
    "gemma3": {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"},
    "mistral3": {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
}
_MARKS = ("rope.mrope_interleaved", "ssm.v_head_reordered", "mm.tokens_per_image", "vision.block_count")
#: The sizes of Gemma 3 are known by their numbers of blocks.
_GEMMA3_1B = 26
_GEMMA3_LARGER = 34, 48, 62


def _gemma3(given: dict[str, Any], _: ModelFile) -> Changes:
    changes: Changes = {}
    usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    if given.get("attention.sliding_window", 0) < given.get("context_length", 0):
        if given.get("block_count") == _GEMMA3_1B:
            changes["final_logit_softcapping"] = None  # early files have Gemma 2's
        elif given.get("block_count") in _GEMMA3_LARGER:
            changes |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    sliding = given.get("attention.sliding_window_pattern")
    if isinstance(sliding, list):
        period = [*sliding, False].index(False) + 1
        if sliding == [(number + 1) % period > 0 for number in range(len(sliding))]:
            changes["attention.sliding_window_pattern"] = period
    return {key: value for key, value in usual.items() if key not in given} | changes


def _mistral3(given: dict[str, Any], _: ModelFile) -> Changes:
    """Removes the zeros that Ollama writes for the settings that a model does not have."""
    unset = [key for key, value in given.items() if key.startswith("rope.scaling.") and not value]
    neutral = {"rope.scaling.mscale": 1, "rope.scaling.type": "default"}
    return dict.fromkeys(unset + [key for key, value in neutral.items() if given.get(key) == value])


def _sections(given: dict[str, Any], usual: list[int]) -> Changes:
    """Finds the three sections of multimodal RoPE, for which Ollama has several keys, or none."""
    keys = "rope.dimension_sections", "mrope_sections", "rope.mrope_section"
    sections = next((given[key] for key in keys if given.get(key)), usual)
    four_sections = GGUFValue([*sections, 0][:4], GGUFValueType.ARRAY, GGUFValueType.INT32)
    return dict.fromkeys((*keys, "rope.mrope_interleaved")) | {keys[0]: four_sections}


def _qwen35(given: dict[str, Any], _: ModelFile) -> Changes:
    changes: Changes = {"ssm.v_head_reordered": None}
    is_reordered = given.get("ssm.v_head_reordered", True)
    if not is_reordered and given["ssm.group_count"] != given["ssm.time_step_rank"]:
        raise ValueError("ssm.v_head_reordered is false")
    kv_heads = given.get("attention.head_count_kv")
    if isinstance(kv_heads, list):
        changes["attention.head_count_kv"] = max(kv_heads)
    if given.get("norm_top_k_prob") is True:
        changes["norm_top_k_prob"] = None
    return changes | _sections(given, [11, 11, 10])


def _qwen2vl(given: dict[str, Any], _: ModelFile) -> Changes:
    return _sections(given, [16, 24, 24])


def _qwen3vl(given: dict[str, Any], model: ModelFile) -> Changes:
    changes: Changes = {"norm_top_k_prob": None} if given.get("norm_top_k_prob") is True else {}
    if gates := model.tensors.get("blk.0.ffn_gate_exps.weight"):
        changes["expert_feed_forward_length"] = gates.shape[1]
    stacked = len(given.get("vision.deepstack_visual_indexes", ()))
    changes |= _sections(given, [24, 20, 20])
    changes["n_deepstack_layers"] = given.get("n_deepstack_layers", stacked)
    return changes


def _gpt_oss(given: dict[str, Any], model: ModelFile) -> Changes:
    if "blk.0.ffn_gate_up_exps.weight" in model.tensors:
        raise ValueError("the rows of its experts' gate and up matrices take turns")
    width = model.tensors["blk.0.ffn_gate_exps.weight"].shape[1]
    return {"expert_feed_forward_length": width, "rope.scaling.type": given.get("rope.scaling.type", "yarn")}


def _lfm2(given: dict[str, Any], model: ModelFile) -> Changes:
    """Takes the feed-forward width from the weights, as some files have it before transformers adjusts it."""
    return {"feed_forward_length": model.tensors["blk.0.ffn_gate.weight"].shape[0]}


_TRANSLATIONS = {
    "gemma3": _gemma3,
    "mistral3": _mistral3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "lfm2": _lfm2,
    "qwen2vl": _qwen2vl,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
    "gpt-oss": _gpt_oss,
}


def _architecture(model: ModelFile) -> Changes:
    theirs = model.architecture
    ours = _ARCHITECTURES.get(theirs)
    if not ours:
        return {}
    own = {key: each for key, each in model.metadata.items() if key.startswith(f"{theirs}.")}
    renamed = {ours + key.removeprefix(theirs): each for key, each in own.items()}
    return dict.fromkeys(own) | renamed | {"general.architecture": ours}


def _settings(model: ModelFile) -> Changes:
    prefix = f"{model.architecture}."
    renamed = _RENAMED_SETTINGS.get(model.architecture, {})
    stored = {
        key.removeprefix(prefix): each for key, each in model.metadata.items() if key.startswith(prefix)
    }
    changes: Changes = dict.fromkeys(renamed)
    changes |= {renamed[old]: stored[old] for old in renamed if old in stored}
    given = {renamed.get(key, key): each.value for key, each in stored.items()}
    if translate := _TRANSLATIONS.get(model.architecture):
        changes |= translate(given, model)
    return {prefix + key: value for key, value in changes.items()}


def _vocabulary(model: ModelFile) -> Changes:
    changes: Changes = {}
    tokens = model.get("tokenizer.ggml.tokens", list, [])
    if model.get(_PRE, str, "") in ("", "default") and model.get("tokenizer.ggml.model", str, "") == "gpt2":
        is_llama3 = model.architecture == "llama" and tokens[128_009:128_010] == ["<|eot_id|>"]
        name = "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(model.architecture)
        if name:
            changes[_PRE] = name
    has_merges = "tokenizer.ggml.merges" in model.metadata
    if model.architecture == "gemma4" and has_merges and model.get("tokenizer.ggml.model", str) == "llama":
        changes["tokenizer.ggml.model"] = "gemma4"
    if model.architecture == "gemma3" and SPACE_PREFIX not in model.metadata:
        changes[SPACE_PREFIX] = False
    if model.architecture == "gemma3" and (embedding := model.tensors.get(EMBEDDING)):
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            values = model.get(key, list, [])
            if len(values) > embedding.shape[0]:  # an image's marker has no row
                changes[key] = replace(model.metadata[key], value=values[: embedding.shape[0]])
    return changes


def is_from_ollama(model: ModelFile) -> bool:
    """Recognizes a file of Ollama's converter, even as a blob named by its path or as a tuned copy."""
    marks = [*_MARKS, *_RENAMED_SETTINGS.get(model.architecture, ())]
    keys = ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
    keys += [f"{model.architecture}.{mark}" for mark in marks]
    is_gemma4 = (model.get(_PRE, str, ""), model.get("tokenizer.ggml.model", str, "")) == ("gemma4", "llama")
    is_lfm2 = model.architecture == "lfm2" and "output_norm.weight" in model.tensors
    is_marked = is_gemma4 or is_lfm2 or model.architecture in _ARCHITECTURES
    return bool(model.serving or model.respelling or is_marked or any(key in model.metadata for key in keys))


def _our_name(architecture: str, name: str) -> str:
    for pattern, replacement in _RENAMED_TENSORS.get(architecture, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def _changed(model: ModelFile, changes: Changes) -> ModelFile:
    metadata = dict(model.metadata)
    for key, value in changes.items():
        if value is None:
            metadata.pop(key, None)
        else:
            metadata[key] = value if isinstance(value, GGUFValue) else typed(value)
    return replace(model, metadata=metadata)


def as_in_llama_cpp(model: ModelFile) -> ModelFile:
    if not is_from_ollama(model):
        return model
    renaming = _architecture(model)
    ours = _changed(model, renaming)
    try:
        changes = _settings(ours) | _vocabulary(ours)
        ours = _changed(ours, changes)
    except (TypeError, ValueError, LookupError) as error:
        raise model.error(
            f"its settings are of a variant that nbllm does not know ({error}). {ANOTHER_COPY}"
        ) from None
    their_metadata = {key: model.metadata.get(key) for key in renaming | changes}
    their_names = {_our_name(ours.architecture, name): name for name in model.tensors}
    tensors = {name: model.tensors[theirs] for name, theirs in their_names.items()}
    return replace(ours, tensors=tensors, respelling=Respelling(their_metadata, their_names))
