"""Qwen3's attention, with a mixture of experts in every block."""

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen3
from nbllm.models.blocks import QKV, Blocks, Rope, mixture_of_experts
from nbllm.models.counterparts.counterpart import ATTENTION_MODULES, SETTINGS, Counterpart

BIASED = QKV


def forward(blocks: Blocks, rope: Rope | None = None) -> Tensor:
    x = blocks.embedding()
    rope = rope or Rope(blocks, halves=True)
    width = blocks.size.expert_width
    for layer in blocks.layers():
        x = qwen3.attention(blocks, layer, x, rope)
        x = mixture_of_experts(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x, width)
    return blocks.rms_norm("output_norm", x)


EXPERT_SETTINGS = {
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
EXPERT_MODULES = {
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{expert}}.{part}_proj" for part in ("gate", "up", "down")},
}
(_DENSE,) = qwen3.COUNTERPARTS
COUNTERPARTS = (
    Counterpart(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        settings=SETTINGS | EXPERT_SETTINGS,
        defaults={"norm_topk_prob": False, "use_sliding_window": False},
        fixed={
            **_DENSE.fixed,
            "norm_topk_prob": (True,),
            "decoder_sparse_step": (1,),
            "mlp_only_layers": ([],),
        },
        block_modules=ATTENTION_MODULES | qwen3.HEAD_NORMS | EXPERT_MODULES,
    ),
)
