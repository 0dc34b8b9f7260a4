"""Baichuan 1 and 2. The file does not say how positions are encoded, so llama.cpp goes by the depth."""

import numpy as np

from nbllm.formats.model_file import HEAD
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import (
    BLOCK_MODULES,
    SETTINGS,
    Config,
    Counterpart,
    Entries,
    without,
)
from nbllm.models.counterparts.layouts import Layout, neighbours_from_halves
from nbllm.models.hyperparameters import Hyperparameters

BIASED = ()
_ROPE_LAYERS = 32
_ALIBI_LAYERS = 40
#: Baichuan 2 differs from 1 in its config.json only by this.
_SECOND_VOCABULARY = 125_696


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    x = blocks.embedding()
    rope = Rope(blocks, halves=False) if size.layers == _ROPE_LAYERS else None
    alibi = 8 if size.layers == _ALIBI_LAYERS else 0
    blocks.weights.stored(HEAD, (size.vocabulary, size.width))  # it is never tied
    for layer in blocks.layers():
        x = self_attention(blocks, layer, blocks.rms_norm(f"{layer}.attn_norm", x), x, rope, alibi=alibi)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _layouts(size: Hyperparameters) -> dict[str, Layout]:
    turned = neighbours_from_halves(size.heads, size.head_size)
    rows = {"attn_q": turned, "attn_k": size.width + turned, "attn_v": 2 * size.width + np.arange(size.width)}
    head = {"output": Layout(unit_rows=True)} if size.count("vocab_size", 1) == _SECOND_VOCABULARY else {}
    return {name: Layout(own, of=3 * size.width) for name, own in rows.items()} | head


def _read(config: Config) -> Entries:
    if config["num_hidden_layers"] not in (_ROPE_LAYERS, _ALIBI_LAYERS):
        config.note(
            f"a baichuan GGUF has RoPE with {_ROPE_LAYERS} layers and ALiBi with {_ALIBI_LAYERS}. "
            "This one gets neither, here and in llama.cpp."
        )
    return {}


COUNTERPARTS = (
    Counterpart(
        "baichuan",
        "BaichuanForCausalLM",
        settings={
            **without(SETTINGS, "attention.head_count_kv", "attention.key_length"),
            "context_length": "model_max_length max_sequence_length max_position_embeddings",
        },
        block_modules=BLOCK_MODULES | dict.fromkeys(("attn_q", "attn_k", "attn_v"), "self_attn.W_pack"),
        layouts=_layouts,
        read=_read,
        has_own_code=True,
    ),
)
