"""Persimmon. llama.cpp no longer runs it, so transformers is the reference, and the layout is its own."""

from dataclasses import replace

from nbllm.graph import ops
from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, Rope, RopeSettings, attend, feed_forward
from nbllm.models.counterparts.counterpart import MODULES, SETTINGS, Config, Counterpart, Entries, without
from nbllm.models.hyperparameters import EPSILON, RMS_EPSILON, Hyperparameters

BIASED = LINEARS


def _project(blocks: Blocks, layer: str, x: Tensor) -> list[Tensor]:
    """The fused matrix has each head's query, key and value together."""
    head_size = blocks.size.head_size
    width = blocks.size.heads * blocks.size.head_size
    by_head = blocks.apply(ops.Reshape(3 * head_size), blocks.linear(f"{layer}.attn_qkv", x, 3 * width))
    return [blocks.apply(ops.Reshape(width), part) for part in blocks.split(by_head, *[head_size] * 3)]


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    settings = RopeSettings.read(blocks.size)
    size.require("attention.head_count_kv", size.heads)
    if settings.columns == size.head_size:  # the first converter wrote this, and meant half
        settings = replace(settings, columns=size.head_size // 4 * 2)
    x = blocks.embedding()
    rope = Rope(blocks, halves=True, settings=settings)
    for layer in blocks.layers():
        q, k, v = _project(blocks, layer, blocks.layer_norm(f"{layer}.attn_norm", x))
        if blocks.has(f"{layer}.attn_q_norm"):
            q = blocks.layer_norm(f"{layer}.attn_q_norm", q, size.head_size)
            k = blocks.layer_norm(f"{layer}.attn_k_norm", k, size.head_size)
        x = attend(blocks, layer, rope(q), rope(k), v, x)
        x = feed_forward(blocks, layer, blocks.layer_norm(f"{layer}.ffn_norm", x), x, Curve.SQUARED_RELU)
    return blocks.layer_norm("output_norm", x)


def _read(config: Config) -> Entries:
    if config.rope()["partial_rotary_factor"] >= 1:
        raise config.error("partial_rotary_factor is 1, which a persimmon GGUF cannot express.")
    return {}


def _write(size: Hyperparameters) -> Entries:
    share = RopeSettings.read(size).columns / size.head_size
    return {
        "qk_layernorm": "blk.0.attn_q_norm.weight" in size.model.tensors,
        "partial_rotary_factor": share % 1 or 0.5,
    }


COUNTERPARTS = (
    Counterpart(
        "persimmon",
        "PersimmonForCausalLM",
        settings=without(SETTINGS, "attention.head_count_kv", RMS_EPSILON) | {EPSILON: "layer_norm_eps"},
        defaults={"layer_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        fixed={"hidden_act": ("relu2",)},
        modules=MODULES | {"output_norm": "model.final_layernorm"},
        block_modules={
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attn.query_key_value",
            "attn_q_norm": "self_attn.q_layernorm",
            "attn_k_norm": "self_attn.k_layernorm",
            "attn_output": "self_attn.dense",
            "ffn_norm": "post_attention_layernorm",
            "ffn_up": "mlp.dense_h_to_4h",
            "ffn_down": "mlp.dense_4h_to_h",
        },
        read=_read,
        write=_write,
        scalings=("partial",),
    ),
)
