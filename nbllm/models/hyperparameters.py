"""The dimensions and constants of a model, as GGUF stores them under its architecture's name."""

import math
from collections.abc import Mapping
from typing import Any

import gguf

from nbllm.formats.model_file import DRAFT_LAYERS, ModelFile

#: If this is a list, it has 0 for each block without attention.
KV_HEADS = "attention.head_count_kv"
WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
EPSILON = "attention.layer_norm_epsilon"
#: Converters write these whether or not the architecture has a use for them.
_HARMLESS = {
    "vocab_size",
    "tensor_data_layout",
    "feed_forward_length",
    "rope.scaling.finetuned",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scaling.original_context_length",
    RMS_EPSILON,
    EPSILON,
    "pooling_type",
}


def new_metadata(architecture: str, name: str, settings: Mapping[str, Any]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_type("model")
    writer.add_name(name)
    adders: dict[type, Any] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in settings.items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


class Hyperparameters:
    """Reads a model's settings and notes which were asked for, so that none is ignored in silence."""

    def __init__(self, model: ModelFile) -> None:
        self.model = model
        self._prefix = f"{model.architecture}."
        self._asked = set(_HARMLESS)
        self.context = self.count("context_length")
        self.layers = self.count("block_count") - self.count(DRAFT_LAYERS, 0, least=0)
        if not 0 < self.layers <= 2**14:
            raise self.refuse("block_count", "which cannot be right")
        self.width = self.count("embedding_length")
        self.heads = self.count("attention.head_count")
        self.kv_heads = self._kv_heads()
        self.head_size = self.count("attention.key_length", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise model.error(f"its {self.heads} heads cannot be grouped under {self.kv_heads} KV heads.")
        if self.head_size > 1024:
            raise model.error(f"heads of size {self.head_size} cannot be right.")
        self.require("attention.value_length", self.head_size)
        self.require("attention.causal", True)
        self.disregard(
            "vision.", "audio.", "mm.", "image_token_", "video_token_", "vision_", "spatial_merge_"
        )

    def _kv_heads(self) -> int:
        """A list has zeros for the blocks without attention. The tensors' shapes check the other entries."""
        if self.is_list(KV_HEADS):
            return max(1, *self.by_layer(KV_HEADS, least=0))
        return self.count(KV_HEADS, self.heads)

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_list("tokenizer.ggml.tokens", str))

    @property
    def feed_forward(self) -> int:
        return self.count("feed_forward_length")

    @property
    def expert_width(self) -> int:
        """An expert's hidden width. If it is not given, llama.cpp has a rule for each architecture."""
        if width := self.count("expert_feed_forward_length", 0, least=0):
            return width
        if self.model.architecture in ("llama", "granitemoe", "granitehybrid"):
            return self.feed_forward
        return self.feed_forward // self.count("expert_used_count")

    def has(self, key: str) -> bool:
        return self._prefix + key in self.model.metadata

    def get[Value](self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        self._asked.add(key)
        return self.model.get(self._prefix + key, kind, default)

    def refuse(self, key: str, problem: str) -> Exception:
        given = self.model.metadata.get(self._prefix + key)
        value = repr(given.value) if given else "not set"
        return self.model.error(f"{self._prefix}{key} is {value}, {problem}.")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, int, default)
        if value < least:
            raise self.refuse(key, "and must be positive")
        return value

    def is_list(self, key: str) -> bool:
        given = self.model.metadata.get(self._prefix + key)
        return given is not None and isinstance(given.value, list)

    def numbers(self, key: str, length: int | None = None) -> list[int]:
        self._asked.add(key)
        return self.model.get_list(self._prefix + key, int, bool, length=length)

    def by_layer(self, key: str, least: int = 1, most: float = math.inf) -> list[int]:
        """Returns a count for each block, which the file gives as a list or once for all."""
        if self.is_list(key):
            values = self.numbers(key, self.count("block_count"))[: self.layers]
        else:
            values = [self.count(key, least=least)] * self.layers
        if not least <= min(values) <= max(values) <= most:
            raise self.refuse(key, "which cannot be right")
        return values

    def disregard(self, *beginnings: str) -> None:
        """Marks the settings whose keys begin so as harmless."""
        keys = (key.removeprefix(self._prefix) for key in self.model.metadata)
        self._asked.update(key for key in keys if key.startswith(beginnings))

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if value < 0:
            raise self.refuse(key, "and cannot be negative")
        return value

    def require(self, key: str, supported: float) -> None:
        if self.get(key, type(supported), supported) != supported:
            raise self.refuse(key, f"and nbllm supports only {supported!r}")

    def unused_keys(self) -> list[str]:
        """Lists the settings that nothing has asked for, apart from those that are off."""
        in_effect = [key for key, given in self.model.metadata.items() if given.value not in (0, "none")]
        own = [key.removeprefix(self._prefix) for key in in_effect if key.startswith(self._prefix)]
        return [key for key in own if key not in self._asked]
