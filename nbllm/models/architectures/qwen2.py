"""Qwen 1.5, 2 and 2.5."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import Counterpart

BIASED = QKV


def forward(blocks: Blocks, rope: Rope | None = None) -> Tensor:
    x = blocks.embedding()
    rope = rope or Rope(blocks, halves=True)
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x, rope)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


COUNTERPARTS = (Counterpart("qwen2", "Qwen2ForCausalLM", defaults={"use_sliding_window": False}),)
