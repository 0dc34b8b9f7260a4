"""SmolLM3: a Llama in which every fourth block has no RoPE."""

from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import QKV, Blocks, Rope, gated_feed_forward, self_attention
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries
from nbllm.models.counterparts.layouts import rotating_neighbours

BIASED = QKV
#: The file does not say, and llama.cpp knows no other.
_PERIOD = 4


def _has_rope(layers: int) -> list[int]:
    return [int((number + 1) % _PERIOD > 0) for number in range(layers)]


def forward(blocks: Blocks) -> Tensor:
    x = blocks.embedding()
    rope = Rope(blocks, halves=False)
    for layer, has_rope in zip(blocks.layers(), _has_rope(blocks.size.layers), strict=True):
        normed = blocks.rms_norm(f"{layer}.attn_norm", x)
        x = self_attention(blocks, layer, normed, x, rope if has_rope else None)
        x = gated_feed_forward(blocks, layer, blocks.rms_norm(f"{layer}.ffn_norm", x), x)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    config.require("no_rope_layers", _has_rope(config["num_hidden_layers"]))
    if not config.get("no_rope_layers"):
        config.require("no_rope_layer_interval", _PERIOD)
    return {}


COUNTERPARTS = (
    Counterpart(
        "smollm3",
        "SmolLM3ForCausalLM",
        defaults={
            "rope_theta": 2e6,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32_768,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        },
        fixed={"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
        layouts=rotating_neighbours,
        read=_read,
    ),
)
