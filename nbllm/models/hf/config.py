"""A config.json, or a part of one, with the defaults that transformers would fill in."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from nbllm.errors import NbllmError

log = logging.getLogger(__name__)

Entries: TypeAlias = dict[str, Any]
ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Config:
    #: Of the model, for messages.
    name: str
    entries: Mapping[str, Any]

    def get(self, keys: str) -> Any:
        """The value of the first of these space-separated synonyms that has one."""
        return next((self.entries[key] for key in keys.split() if self.entries.get(key) is not None), None)

    def __getitem__(self, keys: str) -> Any:
        if (value := self.get(keys)) is None:
            raise self.error(f"its configuration gives no {keys.split()[0]}.")
        return value

    def section(self, key: str, **defaults: Any) -> Config:
        return Config(self.name, defaults | (self.get(key) or {}))

    def rope(self, layer_type: str = "full_attention") -> Config:
        """transformers 5 keeps it all in rope_parameters, maybe by layer type. Before, it was spread out."""
        given = self.get("rope_scaling rope_parameters") or {}
        if layer_type != "full_attention":
            return Config(self.name, given.get(layer_type, {}))
        given = given.get(layer_type, given)
        spread = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        overriding = {ORIGINAL: self.get(ORIGINAL)} if self.get(ORIGINAL) else {}
        entries = {"rope_type": given.get("type", "default")} | spread | given | overriding
        if entries["rope_type"] == "mrope":  # Qwen2-VL's name for plain RoPE that has sections
            entries["rope_type"] = "default"
        return Config(self.name, entries)

    def error(self, problem: str) -> NbllmError:
        return NbllmError(f"{self.name}: {problem}")

    def require(self, key: str, *supported: Any) -> None:
        """A setting that is absent passes."""
        if (value := self.get(key)) is not None and value not in supported:
            raise self.error(
                f"{key} is {value!r}, and a GGUF can express only {' or '.join(map(repr, supported))}."
            )

    def note(self, difference: str) -> None:
        """For where a GGUF computes something else than transformers does."""
        log.warning("%s: %s", self.name, difference)

    def note_exact_gelu(self) -> None:
        self.note(
            "transformers uses the exact GELU, and a GGUF its tanh form, which differs by up to 0.0005."
        )
