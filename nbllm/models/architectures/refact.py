"""Refact: a llama with one KV head, and ALiBi in place of RoPE."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries
from nbllm.models.counterparts.layouts import Layout, stacked
from nbllm.models.hyperparameters import RMS_EPSILON, Hyperparameters

BIASED = ()


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x, alibi=8)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _layouts(size: Hyperparameters) -> dict[str, Layout]:
    return stacked(size.head_size, "attn_k", "attn_v") | stacked(size.feed_forward, "ffn_gate", "ffn_up")


def _read(config: Config) -> Entries:
    least_width = 8 * config["n_embd"] // 3
    return {"attention.head_count_kv": 1, "feed_forward_length": (least_width + 255) // 256 * 256}


COUNTERPARTS = (
    Counterpart(
        "gpt_refact",
        "GPTRefactForCausalLM",
        settings={
            "context_length": "n_positions",
            "block_count": "n_layer",
            "embedding_length": "n_embd",
            "attention.head_count": "n_head",
            RMS_EPSILON: "layer_norm_epsilon",
        },
        defaults={"layer_norm_epsilon": 1e-5},
        fixed={"multi_query": (True,)},
        modules={"token_embd": "transformer.wte", "output_norm": "ln_f", "output": "lm_head"},
        block="transformer.h",
        block_modules={
            "attn_norm": "ln_1",
            "attn_q": "attn.q",
            "attn_k": "attn.kv",
            "attn_v": "attn.kv",
            "attn_output": "attn.c_proj",
            "ffn_norm": "ln_2",
            "ffn_down": "mlp.c_proj",
            "ffn_gate": "mlp.gate_up_proj",
            "ffn_up": "mlp.gate_up_proj",
        },
        layouts=_layouts,
        read=_read,
        scalings=None,
        has_own_code=True,
    ),
)
