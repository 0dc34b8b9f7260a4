"""Ollama's own converter names and leaves out some things, and its engine makes up for that as it loads.

nbllm reads such a file as llama.cpp's converter would have written it, and writes it back as it was.
"""

import re
from dataclasses import replace
from typing import Any

from gguf import GGUFValue, GGUFValueType

from nbllm.formats.model_file import EMBEDDING, ModelFile, Respelling
from nbllm.formats.ollama.store import ANOTHER_COPY

#: By key. None takes a key away, and a GGUFValue keeps its type.
Changes = dict[str, Any]

_PRE = "tokenizer.ggml.pre"
_TYPES = {int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}
#: What its engine assumes of a file that names no pre-tokenizer.
_PRE_TOKENIZERS = {"mistral3": "tekken", "qwen35": "qwen35", "qwen3": "qwen2", "qwen3moe": "qwen2"}
_RENAMED_TENSORS = {
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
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
_GEMMA3_1B, _GEMMA3_LARGER = 26, (34, 48, 62)  # by their blocks


def _gemma3(given: dict[str, Any]) -> Changes:
    changes: Changes = {}
    usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    if given.get("attention.sliding_window", 0) < given.get("context_length", 0):
        if given.get("block_count") == _GEMMA3_1B:
            changes["final_logit_softcapping"] = None  # early files have Gemma 2's
        elif given.get("block_count") in _GEMMA3_LARGER:
            changes |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if isinstance(sliding := given.get("attention.sliding_window_pattern"), list):
        period = [*sliding, False].index(False) + 1
        if sliding == [(number + 1) % period > 0 for number in range(len(sliding))]:
            changes["attention.sliding_window_pattern"] = period
    return {key: value for key, value in usual.items() if key not in given} | changes


def _mistral3(given: dict[str, Any]) -> Changes:
    """It writes zeros for what a model does not have."""
    unset = [key for key, value in given.items() if key.startswith("rope.scaling.") and not value]
    neutral = {"rope.scaling.mscale": 1, "rope.scaling.type": "default"}
    return dict.fromkeys(unset + [key for key, value in neutral.items() if given.get(key) == value])


def _qwen35(given: dict[str, Any]) -> Changes:
    dropped = "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved", "ssm.v_head_reordered"
    changes: Changes = dict.fromkeys(dropped)
    is_reordered = given.get("ssm.v_head_reordered", True)
    if not is_reordered and given["ssm.group_count"] != given["ssm.time_step_rank"]:
        raise ValueError("ssm.v_head_reordered is false")
    if isinstance(kv_heads := given.get("attention.head_count_kv"), list):
        changes["attention.head_count_kv"] = max(kv_heads)
    sections = given.get("rope.dimension_sections") or given.get("mrope_sections") or [11, 11, 10]
    four_sections = GGUFValue([*sections, 0][:4], GGUFValueType.ARRAY, GGUFValueType.INT32)
    return changes | {"rope.dimension_sections": four_sections}


def _settings(model: ModelFile) -> Changes:
    prefix, renamed = f"{model.architecture}.", _RENAMED_SETTINGS.get(model.architecture, {})
    stored = {
        key.removeprefix(prefix): each for key, each in model.metadata.items() if key.startswith(prefix)
    }
    changes: Changes = dict.fromkeys(renamed)
    changes |= {renamed[old]: stored[old] for old in renamed if old in stored}
    given = {renamed.get(key, key): each.value for key, each in stored.items()}
    if mend := {"gemma3": _gemma3, "mistral3": _mistral3, "qwen35": _qwen35}.get(model.architecture):
        changes |= mend(given)
    return {prefix + key: value for key, value in changes.items()}


def _vocabulary(model: ModelFile) -> Changes:
    changes: Changes = {}
    tokens = model.get("tokenizer.ggml.tokens", list, [])
    if model.get(_PRE, str, "") in ("", "default") and model.get("tokenizer.ggml.model", str, "") == "gpt2":
        is_llama3 = model.architecture == "llama" and tokens[128_009:128_010] == ["<|eot_id|>"]
        if name := "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(model.architecture):
            changes[_PRE] = name
    has_merges = "tokenizer.ggml.merges" in model.metadata
    if model.architecture == "gemma4" and has_merges and model.get("tokenizer.ggml.model", str) == "llama":
        changes["tokenizer.ggml.model"] = "gemma4"
    if model.architecture == "gemma3" and (embedding := model.tensors.get(EMBEDDING)):
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            if len(values := model.get(key, list, [])) > embedding.shape[0]:  # an image's marker has no row
                changes[key] = replace(model.metadata[key], value=values[: embedding.shape[0]])
    return changes


def is_from_ollama(model: ModelFile) -> bool:
    """A blob is still Ollama's when it is named by its path, and so is a tuned copy."""
    marks = [*_MARKS, *_RENAMED_SETTINGS.get(model.architecture, ())]
    keys = ["tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"]
    keys += [f"{model.architecture}.{mark}" for mark in marks]
    is_gemma4 = (model.get(_PRE, str, ""), model.get("tokenizer.ggml.model", str, "")) == ("gemma4", "llama")
    return bool(model.serving or model.respelling or is_gemma4 or any(key in model.metadata for key in keys))


def _our_name(name: str) -> str:
    for pattern, ending in _RENAMED_TENSORS.items():
        name = re.sub(pattern, ending, name)
    return name


def _typed(value: Any) -> GGUFValue | None:
    return value if value is None or isinstance(value, GGUFValue) else GGUFValue(value, _TYPES[type(value)])


def as_in_llama_cpp(model: ModelFile) -> ModelFile:
    if not is_from_ollama(model):
        return model
    try:
        changes = {key: _typed(value) for key, value in (_settings(model) | _vocabulary(model)).items()}
    except (TypeError, ValueError, KeyError) as error:
        raise model.error(
            f"its settings are of a variant that nbllm does not know ({error}). {ANOTHER_COPY}"
        ) from None
    metadata = {key: value for key, value in (model.metadata | changes).items() if value is not None}
    tensors = {_our_name(name): tensor for name, tensor in model.tensors.items()}
    their_metadata = {key: model.metadata.get(key) for key in changes}
    their_names = {_our_name(name): name for name in model.tensors}
    respelling = Respelling(their_metadata, their_names)
    return replace(model, metadata=metadata, tensors=tensors, respelling=respelling)
