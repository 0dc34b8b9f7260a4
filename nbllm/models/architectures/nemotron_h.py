"""NVIDIA's Nemotron-H and Nemotron Nano. A block has one of Mamba-2, attention or a feed-forward layer."""

from nbllm.graph.ops import Curve
from nbllm.graph.tensor import Tensor
from nbllm.models.blocks import LINEARS, Blocks, feed_forward, mamba2, self_attention
from nbllm.models.counterparts import mamba
from nbllm.models.counterparts.counterpart import SETTINGS, Config, Counterpart, Entries, biases_of, without
from nbllm.models.counterparts.layouts import rotating_neighbours
from nbllm.models.hyperparameters import KV_HEADS, RMS_EPSILON, Hyperparameters

BIASED = LINEARS
_WIDTHS = "feed_forward_length"
#: A pattern's signs, by the names that a list of the blocks' kinds may have.
_SIGNS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-"}


def _pattern(size: Hyperparameters) -> str:
    pairs = zip(size.by_layer(_WIDTHS, least=0), size.by_layer(KV_HEADS, least=0), strict=True)
    return "".join("-" if width else "*" if kv_heads else "M" for width, kv_heads in pairs)


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    x = blocks.embedding()
    for layer, sign, width in zip(
        blocks.layers(), _pattern(size), size.by_layer(_WIDTHS, least=0), strict=True
    ):
        y = blocks.rms_norm(f"{layer}.attn_norm", x)
        if sign == "M":
            x = mamba2(blocks, layer, y, x)
        elif sign == "*":
            x = self_attention(blocks, layer, y, x)
        else:
            x = feed_forward(blocks, layer, y, x, Curve.SQUARED_RELU, width)
    return blocks.rms_norm("output_norm", x)


def _read(config: Config) -> Entries:
    mamba.require_unlimited_steps(config)
    kinds = config.get("layers_block_type layer_types")
    pattern = [_SIGNS.get(kind) for kind in kinds] if kinds else config["hybrid_override_pattern"]
    if set(pattern) - set(_SIGNS.values()):
        raise config.error("it has blocks with experts. nbllm runs the Nemotron-H models that have none.")
    return {
        "block_count": len(pattern),
        KV_HEADS: [int(config["num_key_value_heads"]) * (sign == "*") for sign in pattern],
        _WIDTHS: [int(config["intermediate_size"]) * (sign == "-") for sign in pattern],
        "ssm.inner_size": int(config["mamba_num_heads"] * config["mamba_head_dim"]),
    }


def _write(size: Hyperparameters) -> Entries:
    return {
        "hybrid_override_pattern": _pattern(size),
        "num_hidden_layers": size.layers,
        "num_key_value_heads": size.kv_heads,
        "intermediate_size": max(size.by_layer(_WIDTHS, least=0)),
        "mamba_head_dim": size.count("ssm.inner_size") // size.count("ssm.time_step_rank"),
        "use_conv_bias": mamba.has_convolution_bias(size),
        "mlp_bias": biases_of(size)["mlp_bias"],
    }


COUNTERPARTS = (
    Counterpart(
        "nemotron_h",
        "NemotronHForCausalLM",
        settings={
            **without(SETTINGS, "block_count", KV_HEADS, _WIDTHS),
            RMS_EPSILON: "layer_norm_epsilon",
            "attention.key_length": "head_dim attention_head_dim",
            "ssm.conv_kernel": "conv_kernel mamba_d_conv",
            "ssm.state_size": "ssm_state_size mamba_state_dim",
            "ssm.group_count": "n_groups mamba_n_groups mamba_num_groups",
            "ssm.time_step_rank": "mamba_num_heads",
        },
        defaults={"layer_norm_epsilon": 1e-5, "max_position_embeddings": 4096, "num_key_value_heads": 8},
        fixed={"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",), "use_bias": (False,)},
        modules={"token_embd": "model.embeddings", "output_norm": "model.norm_f", "output": "lm_head"},
        block_modules={
            "attn_norm": "norm",
            **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
            "attn_output": "mixer.o_proj",
            "ffn_up": "mixer.up_proj",
            "ffn_down": "mixer.down_proj",
            **mamba.modules("mixer"),
        },
        block_tensors=mamba.tensors("mixer"),
        # There is no RoPE, but llama.cpp's converter orders the rows for it.
        layouts=lambda size: rotating_neighbours(size) | mamba.layouts(size),
        read=_read,
        write=_write,
        scalings=None,
    ),
)
