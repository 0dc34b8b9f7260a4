"""Falcon 7B to 180B, whose attention and feed-forward run side by side. Falcon 3 is a llama."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import bloom
from nbllm.models.blocks import Blocks, Rope, feed_forward, self_attention
from nbllm.models.counterparts.counterpart import TANH_GELU, Config, Counterpart, Entries, without
from nbllm.models.counterparts.layouts import Layout, parts_from_groups
from nbllm.models.hyperparameters import EPSILON, Hyperparameters

BIASED = ()


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    rope = Rope(blocks, halves=True)
    for layer in blocks.layers():
        normed = blocks.layer_norm(f"{layer}.attn_norm", x)
        for_attention = normed
        if blocks.has(f"{layer}.attn_norm_2"):
            for_attention = blocks.layer_norm(f"{layer}.attn_norm_2", x)
        x = self_attention(blocks, layer, for_attention, x, rope)
        x = feed_forward(blocks, layer, normed, x)
    return blocks.layer_norm("output_norm", x)


def _read(config: Config) -> Entries:
    heads = config["num_attention_heads"]
    if config.get("new_decoder_architecture"):
        return {"attention.head_count_kv": config.get("num_kv_heads") or heads}
    return {"attention.head_count_kv": 1 if config["multi_query"] else heads}


def _write(size: Hyperparameters) -> Entries:
    norms = 2 if "blk.0.attn_norm_2.weight" in size.model.tensors else 1
    is_new = norms == 2 or size.kv_heads > 1
    return {
        "new_decoder_architecture": is_new,
        "num_kv_heads": size.kv_heads,
        "num_ln_in_parallel_attn": norms,
    }


(_BLOOM,) = bloom.COUNTERPARTS
_LINEAR = without(_BLOOM.block_modules, "attn_norm", "ffn_norm")
_ONE_NORM = Counterpart(
    "falcon",
    "FalconForCausalLM",
    settings={
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "ffn_hidden_size",
        "attention.head_count": "num_attention_heads",
        EPSILON: "layer_norm_epsilon",
    },
    defaults={
        "layer_norm_epsilon": 1e-5,
        "multi_query": True,
        "activation": "gelu",
        "tie_word_embeddings": True,
    },
    fixed={"activation": TANH_GELU, "parallel_attn": (True,), "alibi": (False,), "bias": (False,)},
    modules=without(_BLOOM.modules, "token_embd_norm"),
    block="transformer.h",
    block_modules={"attn_norm": "input_layernorm"} | _LINEAR,
    layouts=lambda size: {"attn_qkv": Layout(parts_from_groups(size))},
    read=_read,
    write=_write,
)
_TWO_NORMS = replace(
    _ONE_NORM,
    suits=lambda config: (
        bool(config.get("new_decoder_architecture")) and config.get("num_ln_in_parallel_attn") != 1
    ),
    block_modules={"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"} | _LINEAR,
)
COUNTERPARTS = (_TWO_NORMS, _ONE_NORM)
