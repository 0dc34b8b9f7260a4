"""The text model of Qwen3-VL's mixtures, which on text is Qwen3's mixture."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen3moe
from nbllm.models.blocks import Blocks
from nbllm.models.blocks.rotary import sectioned_rope
from nbllm.models.counterparts.layouts import FusedExperts
from nbllm.models.counterparts.qwen_vl import DEEPSTACK, with_vision

BIASED = qwen3moe.BIASED


def forward(blocks: Blocks) -> Tensor:
    blocks.size.disregard(DEEPSTACK)
    return qwen3moe.forward(blocks, sectioned_rope(blocks, interleaved=True))


_SIBLING = replace(qwen3moe.COUNTERPARTS[0], experts=FusedExperts())
COUNTERPARTS = with_vision(
    _SIBLING, ("qwen3_vl_moe",), (24, 20, 20), interleaved=True, rope_theta=5e5, norm_topk_prob=True
)
