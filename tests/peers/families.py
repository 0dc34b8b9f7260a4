"""Small random models, saved by transformers, in which no weight or setting is left trivial."""

import functools
import json
import re

import numpy as np
import safetensors.numpy

from tests.peers.tools import import_peer
from tests.support import LIGHTHOUSE

torch, transformers, tokenizers = map(import_peer, ["torch", "transformers", "tokenizers"])

VOCABULARY = 411
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}
GROUPED = {
    "intermediate_size": 100,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 256,
}
GPT = {"n_inner": 100, "layer_norm_epsilon": 1e-3, "n_positions": 128}
FALCON = {"ffn_hidden_size": 100, "layer_norm_epsilon": 1e-3, "activation": "gelu_pytorch_tanh"}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 9,
    "rope_parameters": {
        "full_attention": LINEAR,
        "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
HYBRID = GROUPED | GRANITE | {"layer_types": ["mamba", "attention", "mamba"], "shared_intermediate_size": 60}
HYBRID |= {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32}
MINISTRAL = YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
QWEN35 = GROUPED | {"head_dim": 16, "num_hidden_layers": 4, "full_attention_interval": 3}
QWEN35 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN35 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [1, 1, 0]}}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
GEMMA4 = GROUPED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "final_logit_softcapping": 3.0,
}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SECTIONED = {"rope_type": "default", "rope_theta": 300.0}
QWEN3_VL = GROUPED | {"head_dim": 16, "rope_parameters": SECTIONED | {"mrope_section": [3, 3, 2]}}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
#: By the type of each class that has vision too, the configuration of that part.
VISION = {
    "qwen2_5_vl": _QWEN_VISION,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_VISION),
    "gemma3": _VISION | {"image_size": 32},
    "gemma4": _VISION | {"num_key_value_heads": 1, "head_dim": 8},
    "mistral3": _VISION | {"model_type": "pixtral", "head_dim": 8},
}


def longrope(original):
    factors = {"short_factor": [1.0, 1.1, 1.5, 2.0], "long_factor": [1.2, 3.0, 5.0, 9.0]}
    rope = {"rope_type": "longrope", "rope_theta": 200.0, "partial_rotary_factor": 0.67} | factors
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "max_position_embeddings": 1024,
    }


#: By a name that begins with the model type. Six heads are no power of two, which matters to ALiBi.
FAMILIES = {
    "llama": GROUPED,
    "llama-tied": GROUPED | {"tie_word_embeddings": True, "rope_parameters": LINEAR},
    "llama-3": GROUPED | {"rope_parameters": LLAMA3_ROPE, "head_dim": 20},
    "llama-biased": GROUPED | {"num_key_value_heads": 6, "attention_bias": True, "mlp_bias": True},
    "mistral": GROUPED | {"sliding_window": None, "rope_parameters": YARN | {"attention_factor": 1.4}},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen2": GROUPED | {"rope_parameters": YARN},
    "qwen3": GROUPED | {"head_dim": 20, "tie_word_embeddings": True},
    "qwen3_moe": GROUPED
    | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 36, "norm_topk_prob": True},
    "gemma3_text": GROUPED | GEMMA | {"num_hidden_layers": 7, "final_logit_softcapping": 3.0},
    "gemma3_text-alternating": GROUPED
    | GEMMA
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "gemma3n_text": GROUPED
    | {"head_dim": 16, "sliding_window": 9, "num_hidden_layers": 21, "num_kv_shared_layers": 1}
    | {"vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text": GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text-experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20},
    "qwen3_5_text": QWEN35,
    "qwen3_5_text-irregular": QWEN35 | {"layer_types": ["full_attention"] + ["linear_attention"] * 3},
    "qwen3_5_moe_text": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 44},
    "qwen2_5_vl": GROUPED
    | {"rope_parameters": SECTIONED | {"mrope_section": [2, 2, 2]}, "rms_norm_eps": 1e-6},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL | EXPERTS | {"tie_word_embeddings": False},
    "gemma2": GROUPED
    | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": GROUPED
    | {"head_dim": 16, "sliding_window": 9, "rope_parameters": YARN, "intermediate_size": 40}
    | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "lfm2": GROUPED | {"num_hidden_layers": 4, "full_attn_idxs": [1, 3], "block_multiple_of": 20},
    "ministral3": GROUPED
    | {"head_dim": 20, "rope_parameters": MINISTRAL | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "smollm3": GROUPED | {"num_hidden_layers": 5},
    "granite": GROUPED | GRANITE,
    "granitemoehybrid-dense": GROUPED
    | GRANITE
    | {"layer_types": ["attention"] * 3, "num_local_experts": 0, "num_experts_per_tok": 0}
    | {"shared_intermediate_size": 60, "position_embedding_type": "rope", "mamba_n_heads": 4},
    "granitemoe": GROUPED | GRANITE | {"num_local_experts": 5},
    "granitemoeshared": GROUPED | GRANITE | {"num_local_experts": 5, "shared_intermediate_size": 60},
    "granitemoehybrid": HYBRID | {"num_local_experts": 5, "mamba_n_groups": 2},
    "granitemoehybrid-mamba": HYBRID
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    "nemotron_h": {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4, "layer_norm_epsilon": 1e-3}
    | {"intermediate_size": 100, "num_key_value_heads": 2, "head_dim": 20, "chunk_size": 32}
    | {"mamba_num_heads": 6, "mamba_head_dim": 20, "ssm_state_size": 12, "n_groups": 2},
    "lfm2_moe": GROUPED
    | EXPERTS
    | {"layer_types": ["conv", "full_attention", "conv"], "num_dense_layers": 1},
    "olmo2": GROUPED,
    "olmo3": GROUPED
    | {"num_hidden_layers": 4, "sliding_window": 9}
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": SECTIONED}},
    "glm4": GROUPED | {"head_dim": 16},
    "phi3": GROUPED | longrope(256),
    "phi3-long": GROUPED | longrope(8),
    "gpt2": GPT,
    "gpt_bigcode": GPT,
    "gpt_bigcode-ungrouped": GPT | {"multi_query": False},
    "bloom": {"layer_norm_epsilon": 1e-3},
    "falcon": FALCON,
    "falcon-ungrouped": FALCON | {"multi_query": False},
    "falcon-40b": FALCON
    | {"new_decoder_architecture": True, "num_kv_heads": 2, "tie_word_embeddings": False},
    "mpt": {"layer_norm_epsilon": 1e-3, "attn_config": {"clip_qkv": 2.0}},
    "persimmon": {"intermediate_size": 100, "layer_norm_eps": 1e-3},
}


@functools.cache
def train_tokenizer(sentencepiece):
    pre_tokenizers = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme="first") if sentencepiece else byte_level
    )
    alphabet = [] if sentencepiece else byte_level.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=150 + len(alphabet), special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(LIGHTHOUSE.read_text().splitlines(), trainer)
    if sentencepiece:
        description = json.loads(tokenizer.to_str())
        description["model"]["vocab"] |= {f"<0x{byte:02X}>": 150 + byte for byte in range(256)}
        description["model"]["byte_fallback"], description["pre_tokenizer"]["split"] = True, False
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def auto_class(model_type):
    return (
        transformers.AutoModelForImageTextToText
        if model_type in VISION
        else transformers.AutoModelForCausalLM
    )


def load_model(folder):
    """A GGUF means GELU's tanh form in MPT, and a sample's deviation in Gemma 3n, unlike transformers."""
    model, report = auto_class(
        json.loads((folder / "config.json").read_text())["model_type"]
    ).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    for module in model.modules():
        if isinstance(module, torch.nn.GELU):
            module.approximate = "tanh"
        if hasattr(module, "std_multiplier"):
            module.std_multiplier *= (module.intermediate_size / (module.intermediate_size - 1)) ** 0.5
    return model


def save_model(
    folder, family="llama", dtype=torch.float32, sentencepiece=False, shard_size="1GB", within=None, **changes
):
    """`within` is the type of a model with vision, of which this is to be the text model."""
    torch.manual_seed(0)
    size = {"vocab_size": VOCABULARY, "hidden_size": 72, "num_hidden_layers": 3, "num_attention_heads": 6}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    settings = json.loads(json.dumps(size | ids | FAMILIES[family] | changes))  # a config changes its dicts
    model_type = family.partition("-")[0]
    if within or model_type in VISION:
        text = settings | ({"model_type": model_type} if within else {})
        model_type = within or model_type
        settings = {"text_config": text, "vision_config": dict(VISION[model_type])}
    model = auto_class(model_type).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        is_scale &= (
            not family.startswith(("gemma2", "gemma3_", "qwen3_5")) or "linear_attn" in name
        )  # they add one
        parameter.data = torch.randn_like(parameter) * 0.15 + is_scale - 2 * name.endswith("A_log")
        if family == "gemma3n_text" and re.search(r"layers.*(q_norm|post_)", name):
            parameter.data *= 0.2  # or else its 21 blocks would amplify float32's rounding a hundredfold
        if name.endswith("gate_up_proj_bias"):  # so that some of gpt-oss's gates are clamped
            parameter.data *= 25
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer.uniform_(0.5, 1.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    train_tokenizer(sentencepiece).save_pretrained(folder)
    return load_model(folder)


def logits_of(model, tokens):
    return model(torch.tensor(tokens, dtype=torch.long)[None, :-1]).logits[0]


def token_losses(model, tokens):
    targets = torch.tensor(tokens[1:], dtype=torch.long)
    return torch.nn.functional.cross_entropy(logits_of(model, tokens), targets, reduction="none")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_experts(folder, edit):
    """`edit` gives the tensors that take the place of each fused one."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        tensors |= edit(name, tensors.pop(name))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def pack_experts(folder):
    """Gives a gpt-oss random experts in MXFP4, and returns the blocks and the scales of each parameter."""
    random, parts = np.random.default_rng(0), {}

    def packed(name, values):
        count, inputs, outputs = values.shape
        blocks = random.integers(256, size=(count, outputs, inputs // 32, 16), dtype=np.uint8)
        parts[name] = blocks, random.integers(120, 124, size=blocks.shape[:-1], dtype=np.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": parts[name][1]}

    edit_experts(folder, packed)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return parts
