"""Llama 1 to 3, and the models that share their shape: Mistral, Mixtral, SmolLM and TinyLlama."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, Rope, gated_feed_forward, mixture_of_experts, self_attention
from nbllm.models.counterparts.counterpart import ATTENTION_MODULES, SETTINGS, Counterpart, biases_of
from nbllm.models.counterparts.layouts import rotating_neighbours

BIASED = LINEARS


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    rope = Rope(blocks, halves=False, factors=True)
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x, rope)
        normed = blocks.rms_norm(f"{layer}.ffn_norm", x)
        if blocks.size.count("expert_count", 0, least=0):
            x = mixture_of_experts(blocks, layer, normed, x, blocks.size.feed_forward)
        else:
            x = gated_feed_forward(blocks, layer, normed, x)
    return blocks.rms_norm("output_norm", x)


_LLAMA = Counterpart(
    "llama", "LlamaForCausalLM", layouts=rotating_neighbours, write=biases_of, scalings=("llama3", "longrope")
)
_MISTRAL = replace(_LLAMA, model_type="mistral", model_class="MistralForCausalLM")
_MIXTRAL = replace(
    _LLAMA,
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    suits=lambda config: bool(config.get("num_local_experts")),
    settings=SETTINGS | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    block_modules={
        **ATTENTION_MODULES,
        "ffn_gate_inp": "block_sparse_moe.gate",
        "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
    },
)
COUNTERPARTS = (_MIXTRAL, _LLAMA, _MISTRAL)
