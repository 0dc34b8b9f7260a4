"""The blocks that architectures are made of. Each adds nodes to a graph, and finds its weights by name."""

from nbllm.models.blocks.attention import QKV, attend, mix, project, self_attention, with_earlier
from nbllm.models.blocks.core import Blocks, Head, KvCache
from nbllm.models.blocks.feed_forward import (
    FeedForward,
    feed_forward,
    gated_feed_forward,
    mixture_of_experts,
    route,
    route_by_sigmoid,
    shared_expert,
    through_experts,
)
from nbllm.models.blocks.recurrent import delta_heads, delta_net, mamba2, short_convolution
from nbllm.models.blocks.rotary import Rope, RopeSettings

#: All the linear layers of a dense transformer block.
LINEARS = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")

__all__ = [
    "LINEARS",
    "QKV",
    "Blocks",
    "FeedForward",
    "Head",
    "KvCache",
    "Rope",
    "RopeSettings",
    "attend",
    "delta_heads",
    "delta_net",
    "feed_forward",
    "gated_feed_forward",
    "mamba2",
    "mix",
    "mixture_of_experts",
    "project",
    "route",
    "route_by_sigmoid",
    "self_attention",
    "shared_expert",
    "short_convolution",
    "through_experts",
    "with_earlier",
]
