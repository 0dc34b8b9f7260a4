"""Gemma 3n's text model. Beside Gemma 4's blocks, it has four residual streams (AltUp).

Only the first stream goes through a block. The others are predicted, and then corrected by its result.
"""

import functools

import numpy as np

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import gemma4
from nbllm.models.blocks import Blocks, Rope, mix
from nbllm.models.blocks.attention import windows
from nbllm.models.blocks.rotary import LOCAL_BASE, RopeSettings, read_base
from nbllm.models.counterparts import gemma3n as settings
from nbllm.models.counterparts.gemma3n import CUTOFF, LAUREL_RANK, OWN_KV, PERIOD, SPARSE_BLOCKS, STREAMS

BIASED = ()
COUNTERPARTS = settings.COUNTERPARTS


def _sum(blocks: Blocks, *terms: Tensor) -> Tensor:
    return functools.reduce(blocks.add, terms)


def _plus(blocks: Blocks, x: Tensor, number: float) -> Tensor:
    return blocks.add(x, blocks.constant("number", np.full(x.shape[1], number)))


def _standardized(blocks: Blocks, x: Tensor, centered: bool = False) -> Tensor:
    return blocks.apply(ops.Norm(1e-20, centered), x, blocks.constant("ones", np.ones(x.shape[1])))


def _spread(blocks: Blocks, x: Tensor, standardized: Tensor) -> Tensor:
    """Gives, in every column, what each row was divided by. That is the mean of the two's product."""
    width = x.shape[1]
    averaging = blocks.constant("averaging", np.full((1, width), 1 / width))
    return blocks.widened(blocks.apply(ops.Linear(), blocks.multiply(x, standardized), averaging), width)


def _projected(blocks: Blocks, name: str, inputs: list[Tensor], first: Tensor) -> list[Tensor]:
    """Gives the first stream, and the others through a matrix each, with its magnitude."""
    width = blocks.size.width
    matrices = blocks.weights.take(name, STREAMS - 1, width, width)
    magnitude = _spread(blocks, first, _standardized(blocks, first))
    products = (
        blocks.apply(ops.Linear(), x, matrices.rows(at * width, (at + 1) * width))
        for at, x in enumerate(inputs)
    )
    return [first, *(blocks.multiply(_standardized(blocks, x), magnitude) for x in products)]


def _coefficients(blocks: Blocks, layer: str, name: str, x: Tensor, count: int) -> list[Tensor]:
    width = blocks.size.width
    y = blocks.apply(ops.Copy(1 / width), blocks.rms_norm(f"{layer}.altup_router_norm", x))
    y = blocks.apply(ops.Linear(), y, blocks.weights.take(f"{layer}.altup_router.weight", STREAMS, width))
    y = blocks.linear(f"{layer}.{name}", blocks.apply(ops.Activation(Curve.SOFT_CAP, 1.0), y), count)
    return blocks.split(blocks.widened(y, width), *[width] * count)


def _feed_forward(blocks: Blocks, layer: str, x: Tensor, width: int, is_sparse: bool) -> Tensor:
    y = blocks.rms_norm(f"{layer}.ffn_norm", x)
    gate = blocks.linear(f"{layer}.ffn_gate", y, width)
    up = blocks.linear(f"{layer}.ffn_up", y, width)
    if is_sparse:  # only the excess over a cutoff counts, and llama.cpp takes the sample's deviation for it
        scores = _standardized(blocks, gate, centered=True)
        excess = _plus(blocks, scores, -CUTOFF * (width / (width - 1)) ** 0.5)
        gate = blocks.apply(ops.Activation(Curve.RELU), excess, _spread(blocks, gate, scores))
    y = blocks.linear(
        f"{layer}.ffn_down", blocks.apply(ops.Activation(Curve.GELU), gate, up), blocks.size.width
    )
    return blocks.add(blocks.rms_norm(f"{layer}.post_ffw_norm", y), x)


def _laurel(blocks: Blocks, layer: str, x: Tensor) -> Tensor:
    y = blocks.linear(
        f"{layer}.laurel_r", blocks.linear(f"{layer}.laurel_l", x, LAUREL_RANK), blocks.size.width
    )
    return blocks.add(blocks.rms_norm(f"{layer}.laurel_post_norm", y), x)


def _predicted(blocks: Blocks, layer: str, streams: list[Tensor]) -> list[Tensor]:
    shares = iter(_coefficients(blocks, layer, "altup_predict_coef", streams[0], STREAMS**2))
    return [_sum(blocks, own, *(blocks.multiply(x, next(shares)) for x in streams)) for own in streams]


def _corrected(blocks: Blocks, layer: str, predicted: list[Tensor], actual: Tensor) -> list[Tensor]:
    surprise = blocks.add(blocks.apply(ops.Copy(-1.0), predicted[0]), actual)
    shares = _coefficients(blocks, layer, "altup_correct_coef", actual, STREAMS)
    pairs = zip(predicted, shares, strict=True)
    return [_sum(blocks, own, surprise, blocks.multiply(surprise, share)) for own, share in pairs]


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    settings.require_usual(size)
    blocks.logit_cap = settings.LOGIT_CAP
    blocks.spared += "_coef.weight", "laurel_l.weight", "laurel_r.weight"  # smaller than an adapter would be
    wide = Rope(blocks, halves=True)
    unscaled = RopeSettings(size.head_size, read_base(size, LOCAL_BASE), "none", 1.0, 1.0, size.context)
    ropes = wide, Rope(blocks, halves=True, settings=unscaled)
    latest = dict[bool, tuple[Tensor, Tensor]]()
    x = blocks.apply(ops.Copy(size.width**0.5), blocks.embedding())
    inputs = gemma4.per_layer_inputs(blocks, x, settings.PER_LAYER_WIDTH)
    streams = _projected(blocks, "altup_proj.weight", [x] * (STREAMS - 1), x)
    parts = blocks.layers(), windows(size, PERIOD), size.by_layer("feed_forward_length", least=2)
    for number, (layer, window, width) in enumerate(zip(*parts, strict=True)):
        predicted = _predicted(blocks, layer, streams)
        normed = blocks.rms_norm(f"{layer}.attn_norm", predicted[0])
        rope = ropes[window > 0]
        q = blocks.linear(f"{layer}.attn_q", normed, size.heads * size.head_size)
        q = rope(blocks.rms_norm(f"{layer}.attn_q_norm", q, size.head_size))
        if number < OWN_KV:
            k, v = (blocks.linear(f"{layer}.attn_{x}", normed, size.kv_heads * size.head_size) for x in "kv")
            latest[window > 0] = gemma4.keys_and_values(blocks, layer, rope, k, v)
        else:
            gemma4.skip_keys_and_values(blocks, layer)
        y = mix(blocks, layer, q, *latest[window > 0], window=window, scale=1.0)
        y = blocks.rms_norm(
            f"{layer}.post_attention_norm", blocks.linear(f"{layer}.attn_output", y, size.width)
        )
        y = blocks.apply(ops.Copy(0.5**0.5), _sum(blocks, y, predicted[0], _laurel(blocks, layer, normed)))
        y = _feed_forward(blocks, layer, y, width, number < SPARSE_BLOCKS)
        first, *others = _corrected(blocks, layer, predicted, y)
        y = blocks.multiply(first, blocks.rows_of(f"{layer}.altup_correct_scale.weight", size.width))
        y = gemma4.with_layer_input(blocks, layer, y, inputs[number])
        streams = [first, *(blocks.add(each, y) for each in others)]
    streams = _projected(blocks, "altup_unembd_proj.weight", streams[1:], streams[0])
    return blocks.rms_norm("output_norm", blocks.apply(ops.Copy(1 / STREAMS), _sum(blocks, *streams)))
