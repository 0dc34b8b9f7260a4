"""A random GGUF of each architecture, with every optional part, made without transformers."""

import zlib
from unittest import mock

import numpy as np

from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.blocks import Blocks
from nbllm.models.body import Body
from nbllm.models.hyperparameters import EPSILON, RMS_EPSILON, new_metadata
from nbllm.models.weights import Weights
from nbllm.text.vocabulary import new_vocabulary

EXPERTS = {"expert_count": 8, "expert_used_count": 3}
UNGROUPED = {"attention.head_count_kv": 4}
ONE_KV_HEAD = {"attention.head_count_kv": 1}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
GEMMA = {"attention.sliding_window": 7, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": 50.0}
MPT = {"attention.max_alibi_bias": 5.0, "attention.clamp_kqv": 1.5}
GRANITE = {"embedding_scale": 3.0, "attention.scale": 0.4, "residual_scale": 0.6, "logit_scale": 1.5}
MISTRAL = YARN | {"rope.scaling.original_context_length": 8, "rope.scaling.yarn_log_multiplier": 0.7}
QWEN35 = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 4}
QWEN35 |= {"ssm.inner_size": 64, "full_attention_interval": 2, "block_count": 3}
QWEN35 |= {"rope.dimension_count": 8, "rope.dimension_sections": [2, 1, 1, 0]}
#: llama.cpp leaves three of these pairs still.
QWEN3VL = {"rope.dimension_sections": [6, 1, 1, 0], "n_deepstack_layers": 1}
GEMMA4 = GEMMA | {"attention.sliding_window_pattern": [True, False], "embedding_length_per_layer_input": 0}
GEMMA4 |= {f"attention.{part}_length": 32 for part in ("key", "value")} | {"rope.dimension_count_swa": 16}
GEMMA4 |= {f"attention.{part}_length_swa": 16 for part in ("key", "value")}
SMALL_GEMMA4 = GEMMA4 | {"block_count": 4, "attention.sliding_window_pattern": [True, False] * 2}
SMALL_GEMMA4 |= {"attention.shared_kv_layers": 2, "feed_forward_length": [32, 32, 64, 64]}
SMALL_GEMMA4 |= {"embedding_length_per_layer_input": 32, "final_logit_softcapping": 4.0}
MAMBA = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 1, "ssm.time_step_rank": 4}
MAMBA |= {"ssm.inner_size": 128, "block_count": 3, "attention.head_count_kv": [0, 2, 0]}
LFM2 = {"block_count": 3, "attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3}
LFM2_EXPERTS = {"expert_feed_forward_length": 32, "leading_dense_block_count": 1, "expert_gating_func": 2}
#: By a name that begins with the architecture's: its settings, and the optional modules that it has.
ZOO = {
    "llama": ({}, "output rope_freqs"),
    "llama-experts": (EXPERTS, "output"),
    "qwen2": (YARN, ""),
    "qwen3": ({"attention.key_length": 32, "attention.value_length": 32}, ""),
    "qwen3moe": (EXPERTS | {"expert_count": 5, "expert_feed_forward_length": 32}, "output"),
    "gemma3": (GEMMA | YARN | {"final_logit_softcapping": 4.0}, ""),
    "gemma3n": (GEMMA, ""),
    "gemma4": (SMALL_GEMMA4, "rope_freqs attn_v layer_output_scale"),
    "gemma4-experts": (
        GEMMA4 | EXPERTS | {"expert_feed_forward_length": 32, "attention.head_count_kv": [2, 1]},
        "rope_freqs ffn_gate_up_exps",
    ),
    "qwen35": (QWEN35, ""),
    "qwen35moe": (
        QWEN35 | EXPERTS | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 64},
        "",
    ),
    "qwen2vl": ({"rope.dimension_sections": [2, 3, 3, 0], RMS_EPSILON: 1e-6}, ""),
    "qwen3vl": (QWEN3VL, ""),
    "qwen3vlmoe": (QWEN3VL | EXPERTS | {"expert_feed_forward_length": 32}, "output"),
    "gemma2": (
        {"attention.sliding_window": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
        "",
    ),
    "gpt-oss": (YARN | EXPERTS | {"attention.sliding_window": 7, "expert_feed_forward_length": 96}, "output"),
    "lfm2": (LFM2, ""),
    "lfm2moe": (LFM2 | EXPERTS | LFM2_EXPERTS, ""),
    "mistral3": (MISTRAL | {"attention.temperature_scale": 0.3}, "output"),
    "smollm3": ({"block_count": 4}, ""),
    "granite": (GRANITE, ""),
    "granitemoe": (GRANITE | EXPERTS, ""),
    "granitehybrid": (
        GRANITE
        | MAMBA
        | EXPERTS
        | {"expert_shared_feed_forward_length": 32, "rope.scaling.finetuned": False},
        "",
    ),
    "nemotron_h": (
        MAMBA
        | {"attention.head_count_kv": [0, 0, 2], "feed_forward_length": [0, 96, 0], "ssm.group_count": 2},
        "output",
    ),
    "olmo2": (YARN | {"attention.sliding_window": 7, "attention.sliding_window_pattern": 2}, "output"),
    "glm4": ({"rope.dimension_count": 8}, "output"),
    "phi3": (
        {
            "rope.dimension_count": 8,
            "rope.scaling.original_context_length": 256,
            "rope.scaling.attn_factor": 1.2,
        },
        "output attn_qkv rope_factors_long",
    ),
    "gpt2": (UNGROUPED, "attn_qkv"),
    "starcoder": (ONE_KV_HEAD, "attn_qkv"),
    "bloom": (UNGROUPED, "attn_qkv"),
    "falcon": ({}, "attn_qkv attn_norm_2"),
    "mpt": (UNGROUPED | MPT, "attn_qkv position_embd"),
    "mpt-norms": (UNGROUPED | MPT, "attn_qkv attn_q_norm"),
    "persimmon": (UNGROUPED | {"rope.dimension_count": 8}, "output attn_q_norm"),
    "refact": (ONE_KV_HEAD, "output"),
    "baichuan-rope": (UNGROUPED | {"block_count": 32}, "output"),
    "baichuan-alibi": (UNGROUPED | {"block_count": 40}, "output"),
}
RECURRENT = "qwen35", "qwen35moe", "lfm2", "lfm2moe", "granitehybrid", "nemotron_h"


def architecture_in(name):
    return "gpt-oss" if name.startswith("gpt-oss") else name.partition("-")[0]


def random_values(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
    if name.startswith("rope"):
        return 1 + abs(values)
    if name.endswith(("ssm_d", "ssm_norm.weight")) and len(shape) == 2:
        return values * 0.2 + 1
    if name.endswith(("ssm_a", ".scale")):
        return np.exp(values / 2) * (-0.5 if name.endswith("ssm_a") else 1)
    return values * 0.2 + name.endswith(".weight") if len(shape) == 1 else values * 0.8 / shape[-1] ** 0.5


def random_tensor(name, shape):
    return StoredTensor.of(random_values(name, shape))


def random_gguf(path, name, width=64, vocabulary=261, **changes):
    """Each tensor is made up when the architecture asks for it."""
    own, optional = ZOO[name]
    sizes = {
        "context_length": 512,
        "block_count": 2,
        "embedding_length": width,
        "feed_forward_length": width + 32,
    }
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, EPSILON: 1e-3, RMS_EPSILON: 1e-3}
    writer = new_metadata(architecture_in(name), "random", sizes | own | changes)
    new_vocabulary(writer, vocabulary, None)
    model = ModelFile(name, writer.kv_data[0], {})
    if "output" in optional.split():
        model.tensors["output.weight"] = random_tensor("output.weight", (vocabulary, width))

    if name.startswith("gemma4"):
        model.tensors["rope_freqs.weight"] = StoredTensor.of(np.repeat([1, 1e30], [4, 12]))

    def stored(weights, name, shape):
        weights.unused.discard(name)
        return model.tensors.setdefault(name, random_tensor(name, shape))

    with (
        mock.patch.object(Weights, "stored", stored),
        mock.patch.object(Blocks, "has", lambda _, name: name.rpartition(".")[2] in optional.split()),
        mock.patch.object(
            Blocks, "_bias", lambda blocks, name, *shape: blocks.weights.take(f"{name}.bias", *shape)
        ),
    ):
        Body(Weights(model))
    write_gguf(model, path)
    return path
