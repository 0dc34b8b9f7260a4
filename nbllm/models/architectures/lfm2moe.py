"""LFM2's mixtures. After the first few blocks, each has experts, which a sigmoid and a bias choose."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import lfm2
from nbllm.models.architectures.qwen3moe import EXPERT_SETTINGS
from nbllm.models.blocks import Blocks, gated_feed_forward, mixture_of_experts, route_by_sigmoid
from nbllm.models.counterparts.counterpart import Config, Entries
from nbllm.models.counterparts.layouts import FusedExperts

BIASED = lfm2.BIASED
_DENSE_BLOCKS = "leading_dense_block_count"
_GATING = "expert_gating_func"
_SIGMOID = 2


def _feed_forward(blocks: Blocks, layer: str, x: Tensor, residual: Tensor) -> Tensor:
    if len(blocks.spans) < blocks.size.count(_DENSE_BLOCKS, 0, least=0):
        return gated_feed_forward(blocks, layer, x, residual)
    routes = route_by_sigmoid(blocks, layer, x)
    return mixture_of_experts(blocks, layer, x, residual, blocks.size.expert_width, routes=routes)


def forward(blocks: Blocks) -> Tensor:
    blocks.size.require(_GATING, _SIGMOID)
    return lfm2.forward(blocks, _feed_forward)


(_DENSE,) = lfm2.COUNTERPARTS


def _read(config: Config) -> Entries:
    return _DENSE.read(config) | {_GATING: _SIGMOID}


COUNTERPARTS = (
    replace(
        _DENSE,
        model_type="lfm2_moe",
        model_class="Lfm2MoeForCausalLM",
        settings=_DENSE.settings | EXPERT_SETTINGS | {_DENSE_BLOCKS: "num_dense_layers"},
        defaults=_DENSE.defaults | {"block_auto_adjust_ff_dim": False, "num_dense_layers": 2},
        fixed={
            **_DENSE.fixed,
            "use_expert_bias": (True,),
            "norm_topk_prob": (True,),
            "routed_scaling_factor": (1.0,),
        },
        block_modules={
            **_DENSE.block_modules,
            "ffn_gate_inp": "feed_forward.gate",
            "ffn_gate_exps": "feed_forward.experts.{expert}.w1",
            "ffn_down_exps": "feed_forward.experts.{expert}.w2",
            "ffn_up_exps": "feed_forward.experts.{expert}.w3",
        },
        block_tensors={"exp_probs_b.bias": "feed_forward.expert_bias"},
        experts=FusedExperts("feed_forward.experts"),
        read=_read,
    ),
)
