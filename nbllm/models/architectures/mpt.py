"""MPT: ALiBi or learnt positions, and optionally clamped and normalized queries and keys."""

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import gpt2
from nbllm.models.blocks import LINEARS, Blocks, attend, feed_forward, project
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries
from nbllm.models.hyperparameters import EPSILON, Hyperparameters

BIASED = LINEARS
_ALIBI = "attention.max_alibi_bias"
_CLAMP = "attention.clamp_kqv"


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    alibi = blocks.size.number(_ALIBI, 0.0)
    limit = blocks.size.number(_CLAMP, 0.0)
    if blocks.has("position_embd"):
        x = blocks.plus_positions(x)
    for layer in blocks.layers():
        q, k, v = project(blocks, layer, blocks.layer_norm(f"{layer}.attn_norm", x))
        if limit:
            clamp = ops.Activation(Curve.CLAMP, limit)
            q = blocks.apply(clamp, q)
            k = blocks.apply(clamp, k)
            v = blocks.apply(clamp, v)
        if blocks.has(f"{layer}.attn_q_norm"):
            q = blocks.layer_norm(f"{layer}.attn_q_norm", q)
            k = blocks.layer_norm(f"{layer}.attn_k_norm", k)
        x = attend(blocks, layer, q, k, v, x, alibi=alibi)
        x = feed_forward(blocks, layer, blocks.layer_norm(f"{layer}.ffn_norm", x), x)
    return blocks.layer_norm("output_norm", x)


def _read(config: Config) -> Entries:
    attention = config.section("attn_config", alibi=True, alibi_bias_max=8)
    attention.require("softmax_scale", None, (config["d_model"] / config["n_heads"]) ** -0.5)
    attention.require("prefix_lm", False)
    attention.require("rope", False)
    alibi = float(attention["alibi_bias_max"] * attention["alibi"])
    config.note_exact_gelu()
    has_biases = config.get("no_bias") is False
    if alibi != 8 or attention.get("qk_ln") or has_biases or config["expansion_ratio"] != 4:
        config.note(
            "transformers' MPT ignores alibi, alibi_bias_max, qk_ln, no_bias and expansion_ratio. "
            "A GGUF heeds them, as MPT's own code does."
        )
    is_multi_query = attention.get("attn_type") == "multiquery_attention"
    return {
        _ALIBI: alibi,
        _CLAMP: float(attention.get("clip_qkv") or 0),
        "attention.head_count_kv": 1 if is_multi_query else attention.get("kv_n_heads"),
        "feed_forward_length": round(config["d_model"] * config["expansion_ratio"]),
    }


def _write(size: Hyperparameters) -> Entries:
    tensors = size.model.tensors
    alibi = size.number(_ALIBI, 0.0)
    ratio = size.feed_forward / size.width
    attention = {
        "alibi": alibi > 0,
        "alibi_bias_max": round(alibi) or 8,
        "clip_qkv": size.number(_CLAMP, 0.0) or None,
        "qk_ln": "blk.0.attn_q_norm.weight" in tensors,
    }
    return {
        "attn_config": attention,
        "expansion_ratio": int(ratio) if ratio.is_integer() else ratio,
        "no_bias": "output_norm.bias" not in tensors,
    }


COUNTERPARTS = (
    Counterpart(
        "mpt",
        "MptForCausalLM",
        settings={
            "context_length": "max_seq_len",
            "block_count": "n_layers",
            "embedding_length": "d_model",
            "attention.head_count": "n_heads",
            EPSILON: "layer_norm_epsilon",
        },
        defaults={"layer_norm_epsilon": 1e-5, "expansion_ratio": 4, "tie_word_embeddings": True},
        fixed={"norm_type": ("low_precision_layernorm", "layernorm"), "logit_scale": (None,)},
        modules=gpt2.COUNTERPARTS[0].modules | {"output_norm": "transformer.norm_f"},
        block="transformer.blocks",
        block_modules={
            "attn_norm": "norm_1",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.out_proj",
            "attn_q_norm": "attn.q_ln",
            "attn_k_norm": "attn.k_ln",
            "ffn_norm": "norm_2",
            "ffn_up": "ffn.up_proj",
            "ffn_down": "ffn.down_proj",
        },
        read=_read,
        write=_write,
        scalings=None,
    ),
)
