"""Granite's mixtures. Beside its routed experts, each token may go through a shared one."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import granite
from nbllm.models.blocks import Blocks, mixture_of_experts, shared_expert
from nbllm.models.blocks.feed_forward import SHARED_WIDTH
from nbllm.models.counterparts.counterpart import ATTENTION_MODULES
from nbllm.models.counterparts.layouts import FusedExperts, Layout, rotating_neighbours, stacked
from nbllm.models.hyperparameters import Hyperparameters

BIASED = granite.BIASED


def experts(blocks: Blocks, layer: str, x: Tensor, residual: Tensor | None) -> Tensor:
    if width := blocks.size.count(SHARED_WIDTH, 0, least=0):
        residual = blocks.add(shared_expert(blocks, layer, x, width), residual)
    return mixture_of_experts(blocks, layer, x, residual, blocks.size.feed_forward)


def forward(blocks: Blocks) -> Tensor:
    return granite.forward(blocks, experts)


def _layouts(size: Hyperparameters) -> dict[str, Layout]:
    width = size.count(SHARED_WIDTH, 0, least=0)
    return rotating_neighbours(size) | stacked(width, "ffn_gate_shexp", "ffn_up_shexp")


_ROUTED = replace(
    granite.THIRD,
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    settings={
        **granite.THIRD.settings,
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
    },
    defaults=granite.THIRD.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2},
    block_modules=ATTENTION_MODULES | {"ffn_gate_inp": "block_sparse_moe.router"},
    experts=FusedExperts("block_sparse_moe.experts"),
)
WITH_SHARED = replace(
    _ROUTED,
    model_type="granitemoeshared",
    model_class="GraniteMoeSharedForCausalLM",
    suits=lambda config: bool(config.get("shared_intermediate_size")),
    settings=_ROUTED.settings | {SHARED_WIDTH: "shared_intermediate_size"},
    block_modules={
        **_ROUTED.block_modules,
        **dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), "shared_mlp.input_linear"),
        "ffn_down_shexp": "shared_mlp.output_linear",
    },
    layouts=_layouts,
)
COUNTERPARTS = (WITH_SHARED, _ROUTED)
