"""Qwen3, which normalizes each head's queries and keys."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, attend, gated_feed_forward, project
from nbllm.models.counterparts.counterpart import BLOCK_MODULES, Counterpart

BIASED = QKV


def attention(blocks: Blocks, layer: str, x: Tensor, rope: Rope, window: int = 0) -> Tensor:
    q, k, v = project(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x))
    q = blocks.rms_norm(f"{layer}.attn_q_norm", q, blocks.size.head_size)
    k = blocks.rms_norm(f"{layer}.attn_k_norm", k, blocks.size.head_size)
    return attend(blocks, layer, rope(q), rope(k), v, x, window=window)


def forward(blocks: Blocks, rope: Rope | None = None) -> Tensor:
    x = blocks.embedding()
    rope = rope or Rope(blocks, halves=True)
    for layer in blocks.layers():
        x = attention(blocks, layer, x, rope)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
COUNTERPARTS = (
    Counterpart(
        "qwen3",
        "Qwen3ForCausalLM",
        defaults={"head_dim": 128, "use_sliding_window": False},
        fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,)},
        block_modules=BLOCK_MODULES | HEAD_NORMS,
    ),
)
