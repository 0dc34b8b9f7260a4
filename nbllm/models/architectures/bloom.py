"""BLOOM: ALiBi, and a LayerNorm straight after the embedding."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, feed_forward, self_attention
from nbllm.models.counterparts.counterpart import Counterpart
from nbllm.models.counterparts.layouts import Layout, parts_from_groups
from nbllm.models.hyperparameters import EPSILON

BIASED = LINEARS


def forward(blocks: Blocks) -> Tensor:
    x = blocks.layer_norm("token_embd_norm", blocks.embedding())
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.layer_norm(f"{layer}.attn_norm", x), x, alibi=8)
        x = feed_forward(blocks, layer, blocks.layer_norm(f"{layer}.ffn_norm", x), x)
    return blocks.layer_norm("output_norm", x)


COUNTERPARTS = (
    Counterpart(
        "bloom",
        "BloomForCausalLM",
        settings={
            "context_length": "seq_length",
            "block_count": "n_layer num_hidden_layers",
            "embedding_length": "hidden_size n_embed",
            "attention.head_count": "n_head num_attention_heads",
            EPSILON: "layer_norm_epsilon",
        },
        defaults={"seq_length": 2048, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        fixed={"apply_residual_connection_post_layernorm": (False,)},
        modules={
            "token_embd": "transformer.word_embeddings",
            "token_embd_norm": "transformer.word_embeddings_layernorm",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        block="transformer.h",
        block_modules={
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attention.query_key_value",
            "attn_output": "self_attention.dense",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        layouts=lambda size: {"attn_qkv": Layout(parts_from_groups(size))},
        scalings=None,
    ),
)
