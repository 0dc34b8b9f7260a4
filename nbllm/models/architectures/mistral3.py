"""Ministral 3 and Mistral Small 3: a Llama whose queries grow in texts longer than its original context."""

import functools
import math
from dataclasses import replace

import numpy as np

from nbllm.graph import ops
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, Rope, attend, gated_feed_forward, project
from nbllm.models.blocks.rotary import RopeSettings
from nbllm.models.counterparts.attention import ORIGINAL_KEY, write_rope
from nbllm.models.counterparts.counterpart import ORIGINAL, Config, Counterpart, Entries
from nbllm.models.counterparts.layouts import rotating_neighbours
from nbllm.models.hyperparameters import Hyperparameters

BIASED = LINEARS
TEMPERATURE = "attention.temperature_scale"
_BETA = "llama_4_scaling_beta"
_SCALINGS = ("mscale",)


def _growth(blocks: Blocks, original: int, width: int) -> Tensor | None:
    """Returns each query's factor in every column: 1 + beta · log(1 + the original contexts before it)."""
    beta = blocks.size.number(TEMPERATURE, 0.0)
    spans = math.ceil(blocks.context / original)
    if not beta or spans == 1:
        return None
    factors = np.repeat(1 + beta * np.log1p(np.arange(spans)), original)[:, None]
    own = blocks.apply(ops.GetRows(), blocks.constant("query_growth", factors), blocks.input("positions"))
    return blocks.widened(own, width)


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    settings = RopeSettings.read(blocks.size, damped=True)
    rope = Rope(blocks, halves=False, factors=True, settings=settings)
    growth_of = functools.cache(functools.partial(_growth, blocks, settings.original_context))
    for layer in blocks.layers():
        q, k, v = project(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x))
        growth = growth_of(q.shape[1])
        if growth:
            q = blocks.multiply(q, growth)
        x = attend(blocks, layer, rope(q), rope(k), v, x)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    rope = config.rope()
    return {TEMPERATURE: float(rope[_BETA]), ORIGINAL_KEY: int(rope[ORIGINAL])} if rope.get(_BETA) else {}


def _write(size: Hyperparameters) -> Entries:
    own = {_BETA: size.number(TEMPERATURE, 0.0), ORIGINAL: RopeSettings.read(size).original_context}
    scaling = write_rope(size, _SCALINGS)["rope_scaling"] or {"rope_type": "default"}
    return {"rope_scaling": scaling | own}


_TEXT = Counterpart(
    "ministral3",
    "Ministral3ForCausalLM",
    defaults={"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    layouts=rotating_neighbours,
    read=_read,
    write=_write,
    scalings=_SCALINGS,
)
_OTHER_PARTS = "vision_tower.", "multi_modal_projector."
COUNTERPARTS = (_TEXT, replace(_TEXT, model_type="mistral3", other_parts=_OTHER_PARTS))
