"""Phi-3, Phi-3.5 and Phi-4, which stack Q, K and V in one matrix, and the gate and up in another."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import Counterpart

BIASED = QKV


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    rope = Rope(blocks, halves=True, factors=True)
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x, rope)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x, fused=True)
    return blocks.rms_norm("output_norm", x)


COUNTERPARTS = (
    Counterpart(
        "phi3",
        "Phi3ForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
        block_modules={
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attn.qkv_proj",
            "attn_output": "self_attn.o_proj",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.gate_up_proj",
            "ffn_down": "mlp.down_proj",
        },
        scalings=("longrope", "partial"),
    ),
)
