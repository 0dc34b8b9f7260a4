"""Self-attention, whole or in its two halves, between which an architecture can do what it likes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks.core import Blocks
from nbllm.models.blocks.rotary import LOCAL_BASE, Rope, read_base
from nbllm.models.hyperparameters import PATTERN, WINDOW, Hyperparameters

QKV = ("attn_q", "attn_k", "attn_v", "attn_qkv")


def alibi_slopes(heads: int, largest_bias: float) -> Array:
    """Returns ALiBi's slopes: a geometric series for a power of two of the heads, and others between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1.0, np.arange(heads - whole) + 0.5])
    return np.exp2(-largest_bias * steps / whole)


def project(blocks: Blocks, layer: str, x: Tensor, widths: Sequence[int] = ()) -> list[Tensor]:
    """Projects to queries, keys and values, with three matrices or with one that stacks them."""
    size = blocks.size
    widths = widths or [heads * size.head_size for heads in (size.heads, size.kv_heads, size.kv_heads)]
    if blocks.has(f"{layer}.attn_qkv"):
        return blocks.split(blocks.linear(f"{layer}.attn_qkv", x, sum(widths)), *widths)
    return [blocks.linear(f"{layer}.{name}", x, width) for name, width in zip(QKV, widths, strict=False)]


def with_earlier(blocks: Blocks, layer: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Appends keys and values to the KV cache and returns all that it holds, if there is a cache."""
    cache = blocks.cache
    if not cache:
        return k, v
    places = blocks.input("places")
    k = cache.extended(blocks.graph, f"{layer}.k", k, places)
    v = cache.extended(blocks.graph, f"{layer}.v", v, places)
    return k, v


def mix(
    blocks: Blocks,
    layer: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    alibi: float = 0,
    window: int = 0,
    scale: float | None = None,
    head_size: int | None = None,
    cap: float = 0,
    has_sinks: bool = False,
) -> Tensor:
    """Adds the attention op, which mixes the values by the scores of queries against keys.

    `alibi` is ALiBi's largest bias, a token sees the last `window` tokens, and `cap` bounds the scores.
    Zero turns each of them off.
    """
    head_size = head_size or blocks.size.head_size
    starts = blocks.input("starts", window)
    if q.shape[1] % k.shape[1]:
        raise blocks.model.error(f"the heads of {layer} cannot be grouped under its KV heads.")
    by_head = blocks.constant("alibi_slopes", alibi_slopes(blocks.size.heads, alibi)) if alibi else None
    if has_sinks:
        by_head = blocks.weights.take(f"{layer}.attn_sinks.weight", blocks.size.heads)
    fields = head_size, scale or head_size**-0.5, cap, has_sinks
    name = f"{layer}.attn"
    if blocks.cache and blocks.cache.is_decoding:
        places = blocks.input("places")
        return blocks.apply(ops.DecodeAttention(*fields), places, q, k, v, starts, by_head, name=name)
    if blocks.cache:
        past = blocks.input("past")
        return blocks.apply(ops.CachedAttention(*fields), past, q, k, v, starts, by_head, name=name)
    prefix_starts = blocks.input("prefix_starts", window)
    prefix_stops = blocks.input("prefix_stops", window)
    op = ops.Attention(*fields)
    mixed = blocks.apply(op, q, k, v, starts, prefix_starts, prefix_stops, by_head, name=name)
    # After the last attention no row bears on another, so those that are not scored can be dropped.
    return blocks.scored(mixed) if blocks.is_in_last_layer else mixed


def attend(
    blocks: Blocks,
    layer: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    residual: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Applies attention and its output projection. `options` are those of `mix`."""
    k, v = with_earlier(blocks, layer, k, v)
    mixed = mix(blocks, layer, q, k, v, **options)
    return blocks.linear(f"{layer}.attn_output", mixed, blocks.size.width, residual)


def self_attention(
    blocks: Blocks, layer: str, x: Tensor, residual: Tensor | None, rope: Rope | None = None, **options: Any
) -> Tensor:
    q, k, v = project(blocks, layer, x)
    if rope:
        q = rope(q)
        k = rope(k)
    return attend(blocks, layer, q, k, v, residual, **options)


def sliding_blocks(layers: int, period: int) -> list[bool]:
    """Flags the blocks with a sliding window. The last block of each period sees every earlier token."""
    return [not period or number % period < period - 1 for number in range(layers)]


def windows(size: Hyperparameters, usual_period: int, usual_window: int | None = None) -> list[int]:
    """Returns each block's sliding window, or 0. A file's pattern is a period, or a flag for each block."""
    window = size.count(WINDOW, usual_window, least=0)
    flags: Sequence[int]
    if size.is_list(PATTERN):
        flags = size.by_layer(PATTERN, least=0, most=1)
    else:
        flags = sliding_blocks(size.layers, size.count(PATTERN, usual_period, least=0))
    return [window if slides else 0 for slides in flags]


def local_rope(blocks: Blocks, wide: Rope) -> Rope:
    """Returns the sliding blocks' RoPE, which is that of the others unless the file gives it a base."""
    if not blocks.size.has(LOCAL_BASE):
        return wide
    settings = replace(wide.settings, base=read_base(blocks.size, LOCAL_BASE))
    return Rope(blocks, halves=True, settings=settings)
