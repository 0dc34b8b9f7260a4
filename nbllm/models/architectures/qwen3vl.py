"""The text model of Qwen3-VL, which on text is Qwen3."""

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen3
from nbllm.models.blocks import Blocks
from nbllm.models.blocks.rotary import sectioned_rope
from nbllm.models.counterparts.qwen_vl import DEEPSTACK, with_vision

BIASED = qwen3.BIASED


def forward(blocks: Blocks) -> Tensor:
    blocks.size.disregard(DEEPSTACK)
    return qwen3.forward(blocks, sectioned_rope(blocks, interleaved=True))


COUNTERPARTS = with_vision(
    qwen3.COUNTERPARTS[0], ("qwen3_vl",), (24, 20, 20), interleaved=True, rope_theta=5e5
)
