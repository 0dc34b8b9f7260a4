"""GLM-4-0414 and GLM-Z1, which normalize each half-block's output as well as its input."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import ATTENTION_MODULES, Counterpart, biases_of

BIASED = QKV


def forward(blocks: Blocks) -> Tensor:
    blocks.spared += "attn_output.weight", "ffn_down.weight"  # llama.cpp aborts if these have an adapter
    x = blocks.embedding()
    rope = Rope(blocks, halves=False)
    for layer in blocks.layers():
        y = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), None, rope)
        x = blocks.add(blocks.rms_norm(f"{layer}.post_attention_norm", y), x)
        y = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), None, fused=True)
        x = blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm", y), x)
    return blocks.rms_norm("output_norm", x)


COUNTERPARTS = (
    Counterpart(
        "glm4",
        "Glm4ForCausalLM",
        defaults={
            "head_dim": 128,
            "num_key_value_heads": 2,
            "rms_norm_eps": 1.5625e-7,
            "partial_rotary_factor": 0.5,
            "max_position_embeddings": 131_072,
        },
        block_modules={
            **ATTENTION_MODULES,
            "post_attention_norm": "post_self_attn_layernorm",
            "post_ffw_norm": "post_mlp_layernorm",
            "ffn_up": "mlp.gate_up_proj",
            "ffn_down": "mlp.down_proj",
        },
        # transformers takes a missing factor as a half, and a missing token for padding as GLM-4's own.
        write=lambda size: (
            biases_of(size)
            | {
                "partial_rotary_factor": size.count("rope.dimension_count", size.head_size) / size.head_size,
                "pad_token_id": None,
            }
        ),
        scalings=("partial",),
    ),
)
