"""Qwen3.5's mixtures. Beside its routed experts, each token goes through a shared one, which has a gate."""

from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen35
from nbllm.models.architectures.qwen3moe import EXPERT_MODULES, EXPERT_SETTINGS
from nbllm.models.blocks import Blocks, mixture_of_experts, shared_expert
from nbllm.models.blocks.feed_forward import SHARED_WIDTH
from nbllm.models.counterparts.counterpart import without
from nbllm.models.counterparts.layouts import FusedExperts

BIASED = ()


def _experts(blocks: Blocks, layer: str, x: Tensor, residual: Tensor) -> Tensor:
    size = blocks.size
    width = size.count(SHARED_WIDTH, 0, least=0) or size.feed_forward
    shared_gate = blocks.widened(blocks.linear(f"{layer}.ffn_gate_inp_shexp", x, 1), size.width)
    y = shared_expert(blocks, layer, x, width)
    residual = blocks.add(blocks.apply(ops.Activation(Curve.SIGMOID), shared_gate, y), residual)
    return mixture_of_experts(blocks, layer, x, residual, size.expert_width)


def forward(blocks: Blocks) -> Tensor:
    return qwen35.forward(blocks, _experts)


_DENSE = qwen35.COUNTERPARTS[0]
_TEXT = replace(
    _DENSE,
    model_type="qwen3_5_moe_text",
    model_class="Qwen3_5MoeForCausalLM",
    settings={
        **without(_DENSE.settings, "feed_forward_length"),
        **EXPERT_SETTINGS,
        SHARED_WIDTH: "shared_expert_intermediate_size",
    },
    defaults=_DENSE.defaults | {"num_key_value_heads": 2},
    block_modules={
        **without(_DENSE.block_modules, "ffn_gate", "ffn_up", "ffn_down"),
        **EXPERT_MODULES,
        **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
    experts=FusedExperts(),
)
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="qwen3_5_moe"))
