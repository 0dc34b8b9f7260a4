"""The text model of Qwen2-VL and Qwen2.5-VL, which on text is Qwen2."""

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import qwen2
from nbllm.models.blocks import Blocks
from nbllm.models.blocks.rotary import sectioned_rope
from nbllm.models.counterparts.qwen_vl import with_vision

BIASED = qwen2.BIASED


def forward(blocks: Blocks) -> Tensor:
    return qwen2.forward(blocks, sectioned_rope(blocks, interleaved=False))


COUNTERPARTS = with_vision(
    qwen2.COUNTERPARTS[0],
    ("qwen2_vl", "qwen2_5_vl"),
    (16, 24, 24),
    interleaved=False,
    rope_theta=1e6,
    rms_norm_eps=1e-5,
)
