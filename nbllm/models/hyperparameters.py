"""The dimensions and constants of a transformer, as GGUF stores them."""

from __future__ import annotations

from dataclasses import dataclass

import gguf

from nbllm.formats.model_file import ModelFile


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    vocabulary: int
    context: int
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope_base: float
    #: How many of a head's dimensions rotate.
    rope_size: int
    #: Positions are divided by this.
    rope_stretch: float = 1.0

    @classmethod
    def read(cls, model: ModelFile) -> Hyperparameters:
        prefix = model.architecture

        def count(key: str, default: int | None = None) -> int:
            value = model.get(f"{prefix}.{key}", int, default)
            if value <= 0:
                raise model.error(f"{prefix}.{key} is {value}, and must be positive.")
            return value

        def number(key: str, default: float | None = None) -> float:
            value = model.get(f"{prefix}.{key}", float, default)
            if value < 0:
                raise model.error(f"{prefix}.{key} is {value}, and cannot be negative.")
            return value

        def require(key: str, supported: float | str) -> None:
            value = model.get(f"{prefix}.{key}", type(supported), supported)
            if value != supported:
                raise model.error(f"{prefix}.{key} is {value!r}, and nbllm supports only {supported!r}.")

        width, heads = count("embedding_length"), count("attention.head_count")
        head_size = count("attention.key_length", width // heads)
        kv_heads, rope_size = (
            count("attention.head_count_kv", heads),
            count("rope.dimension_count", head_size),
        )
        if heads % kv_heads:
            raise model.error(f"its {heads} heads cannot be grouped under {kv_heads} KV heads.")
        if head_size % 2 or rope_size % 2 or rope_size > head_size or head_size > 1024:
            raise model.error(f"RoPE cannot rotate {rope_size} dimensions of heads of size {head_size}.")
        require("attention.value_length", head_size)
        require("expert_count", 0)
        require("attention.causal", True)
        require("rope.scaling.attn_factor", 1.0)
        stretch = 1.0
        if model.get(f"{prefix}.rope.scaling.type", str, "linear") != "none":
            require("rope.scaling.type", "linear")
            stretch = number("rope.scaling.factor", number("rope.scale_linear", 1.0)) or 1.0
        return cls(
            vocabulary=len(model.get_list("tokenizer.ggml.tokens", str)),
            context=count("context_length"),
            layers=count("block_count"),
            width=width,
            feed_forward=count("feed_forward_length"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            norm_epsilon=number("attention.layer_norm_rms_epsilon"),
            rope_base=number("rope.freq_base", 10_000.0) or 10_000.0,
            rope_size=rope_size,
            rope_stretch=stretch,
        )

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary)
        writer.add_context_length(self.context)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        writer.add_rope_freq_base(self.rope_base)
        writer.add_rope_dimension_count(self.rope_size)
        if self.rope_stretch != 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope_stretch)
