"""The text model of Qwen3-VL, which on text is Qwen3."""

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen3
from nbllm.models.blocks import Blocks
from nbllm.models.blocks.rotary import check_sections
from nbllm.models.hf.qwen_vl import DEEPSTACK, with_vision

BIASED = qwen3.BIASED


def forward(blocks: Blocks) -> Tensor:
    check_sections(blocks.size, interleaved=True)
    blocks.size.disregard(DEEPSTACK)
    return qwen3.forward(blocks)


COUNTERPARTS = with_vision(qwen3.COUNTERPARTS[0], ("qwen3_vl",), (24, 20, 20), rope_theta=5e5)
