"""The blocks that architectures are made of. Each adds nodes to a graph, and finds its weights by name."""

from nbllm.models.blocks.attention import QKV, attend, project, self_attention
from nbllm.models.blocks.cache import KvCache
from nbllm.models.blocks.core import Blocks
from nbllm.models.blocks.feed_forward import (
    FEED_FORWARD,
    feed_forward,
    gated_feed_forward,
    mixture_of_experts,
)
from nbllm.models.blocks.head import Head
from nbllm.models.blocks.rotary import Rope, RopeSettings

__all__ = [
    "FEED_FORWARD",
    "QKV",
    "Blocks",
    "Head",
    "KvCache",
    "Rope",
    "RopeSettings",
    "attend",
    "feed_forward",
    "gated_feed_forward",
    "mixture_of_experts",
    "project",
    "self_attention",
]
