"""The dimensions and constants of a model, as GGUF stores them under its architecture's name."""

from collections.abc import Mapping
from typing import Any

import gguf

from nbllm.formats.model_file import ModelFile, Value

WINDOW = "attention.sliding_window"
RMS_EPSILON, EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
#: Converters write these whether or not the architecture has a use for them.
_HARMLESS = {"vocab_size", "tensor_data_layout", "feed_forward_length", "rope.scaling.finetuned"}
_HARMLESS |= {"rope.dimension_count", "rope.freq_base", "rope.scaling.original_context_length"}
_HARMLESS |= {RMS_EPSILON, EPSILON, "pooling_type"}


def new_metadata(architecture: str, name: str, settings: Mapping[str, Any]) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_type("model")
    writer.add_name(name)
    adders: dict[type, Any] = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in settings.items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


class Hyperparameters:
    """It notes what has been asked for, so that no setting of the file can go unheeded."""

    def __init__(self, model: ModelFile) -> None:
        self.model, self._prefix, self._asked = model, f"{model.architecture}.", set(_HARMLESS)
        self.context, self.layers = self.count("context_length"), self.count("block_count")
        self.width, self.heads = self.count("embedding_length"), self.count("attention.head_count")
        self.kv_heads = self.count("attention.head_count_kv", self.heads)
        self.head_size = self.count("attention.key_length", self.width // self.heads)
        if self.heads % self.kv_heads:
            raise model.error(f"its {self.heads} heads cannot be grouped under {self.kv_heads} KV heads.")
        if self.head_size > 1024:
            raise model.error(f"heads of size {self.head_size} cannot be right.")
        self.require("attention.value_length", self.head_size)
        self.require("attention.causal", True)

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_list("tokenizer.ggml.tokens", str))

    @property
    def feed_forward(self) -> int:
        return self.count("feed_forward_length")

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        self._asked.add(key)
        return self.model.get(self._prefix + key, kind, default)

    def refuse(self, key: str, problem: str) -> Exception:
        given = self.model.metadata.get(self._prefix + key)
        return self.model.error(
            f"{self._prefix}{key} is {repr(given.value) if given else 'not set'}, {problem}."
        )

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        if (value := self.get(key, int, default)) < least:
            raise self.refuse(key, "and must be positive")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, float, default)) < 0:
            raise self.refuse(key, "and cannot be negative")
        return value

    def require(self, key: str, supported: float) -> None:
        if self.get(key, type(supported), supported) != supported:
            raise self.refuse(key, f"and nbllm supports only {supported!r}")

    def unheeded(self) -> list[str]:
        """The settings that nothing has asked for, apart from those that are off."""
        keys = {
            key.removeprefix(self._prefix): key for key in self.model.metadata if key.startswith(self._prefix)
        }
        return [
            key
            for key in keys
            if key not in self._asked and self.model.metadata[keys[key]].value not in (0, "none")
        ]
