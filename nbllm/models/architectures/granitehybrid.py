"""Granite 4's hybrids. Most blocks have Mamba-2 in place of attention, and some models have experts."""

from dataclasses import replace

from nbllm.graph.tensor import Tensor
from nbllm.models.architectures import granite, granitemoe
from nbllm.models.blocks import Blocks, gated_feed_forward
from nbllm.models.counterparts import mamba
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries, without
from nbllm.models.hyperparameters import KV_HEADS, Hyperparameters

BIASED = granite.BIASED


def forward(blocks: Blocks) -> Tensor:
    size = blocks.size
    feed_forward = granitemoe.experts if size.count("expert_count", 0, least=0) else gated_feed_forward
    return granite.forward(blocks, feed_forward, [not each for each in size.by_layer(KV_HEADS, least=0)])


def _read(config: Config) -> Entries:
    mamba.require_unlimited_steps(config)
    kinds = config.get("layer_types") or ["mamba"] * config["num_hidden_layers"]
    kv_heads = int(config["num_key_value_heads num_attention_heads"])
    return {
        **granite.read_has_rope(config),
        KV_HEADS: [kv_heads if kind in granite.ATTENDING else 0 for kind in kinds],
        "ssm.inner_size": int(config["mamba_expand"] * config["hidden_size"]),
    }


def _write(size: Hyperparameters) -> Entries:
    return {
        **granite.write_scales(size),
        "position_embedding_type": "rope" if size.get(granite.HAS_ROPE, bool, True) else "nope",
        "layer_types": ["attention" if each else "mamba" for each in size.by_layer(KV_HEADS, least=0)],
        "num_key_value_heads": size.kv_heads,
        "num_local_experts": size.count("expert_count", 0, least=0),
        "num_experts_per_tok": size.count("expert_used_count", 0, least=0),
        "mamba_conv_bias": mamba.has_convolution_bias(size),
    }


def _with_mamba(plain: Counterpart, has_experts: bool) -> Counterpart:
    return replace(
        plain,
        model_type="granitemoehybrid",
        model_class="GraniteMoeHybridForCausalLM",
        suits=lambda config: bool(config.get("num_local_experts")) == has_experts,
        settings={
            **without(plain.settings, KV_HEADS),
            "ssm.conv_kernel": "mamba_d_conv",
            "ssm.state_size": "mamba_d_state",
            "ssm.group_count": "mamba_n_groups",
            "ssm.time_step_rank": "mamba_n_heads",
        },
        defaults=plain.defaults
        | {"mamba_d_conv": 4, "mamba_d_state": 256, "mamba_n_groups": 1, "mamba_expand": 2},
        # llama.cpp aborts on any other width of Mamba's layers.
        fixed=plain.fixed | {"mamba_expand": (2,), "mamba_proj_bias": (False,)},
        block_modules=plain.block_modules | mamba.modules("mamba"),
        block_tensors=mamba.tensors("mamba"),
        layouts=lambda size: plain.layouts(size) | mamba.layouts(size),
        read=_read,
        write=_write,
    )


COUNTERPARTS = (_with_mamba(granitemoe.WITH_SHARED, True), _with_mamba(granite.FOURTH, False))
