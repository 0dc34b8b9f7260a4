"""GPT-2: learnt positions, LayerNorm, GELU, and a bias in every layer."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, feed_forward, self_attention
from nbllm.models.counterparts.counterpart import TANH_GELU, Counterpart
from nbllm.models.counterparts.layouts import Layout
from nbllm.models.hyperparameters import EPSILON

BIASED = LINEARS


def forward(blocks: Blocks) -> Tensor:
    x = blocks.plus_positions(blocks.embedding())
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.layer_norm(f"{layer}.attn_norm", x), x)
        x = feed_forward(blocks, layer, blocks.layer_norm(f"{layer}.ffn_norm", x), x)
    return blocks.layer_norm("output_norm", x)


_CONVOLUTIONS = {
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
COUNTERPARTS = (
    Counterpart(
        "gpt2",
        "GPT2LMHeadModel",
        settings={
            "context_length": "n_positions",
            "block_count": "n_layer",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            EPSILON: "layer_norm_epsilon",
        },
        defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        fixed={
            "activation_function": TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        modules={
            "token_embd": "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            "output": "lm_head",
        },
        block="transformer.h",
        block_modules={"attn_norm": "ln_1", "ffn_norm": "ln_2"} | _CONVOLUTIONS,
        layouts=lambda _: dict.fromkeys(_CONVOLUTIONS, Layout(transposed=True)),
        scalings=None,
    ),
)
