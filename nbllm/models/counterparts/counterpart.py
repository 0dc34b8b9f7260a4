"""An architecture's form in transformers, as tables that serve import and export alike."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbllm.errors import NbllmError
from nbllm.models.counterparts.layouts import PARAMETERS, FusedExperts, Layout
from nbllm.models.hyperparameters import RMS_EPSILON, Hyperparameters

log = logging.getLogger(__name__)

type Entries = dict[str, Any]
ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Config:
    """A config.json, or a part of one, with the defaults that transformers would fill in."""

    #: The model's name, for messages.
    name: str
    entries: Mapping[str, Any]

    def get(self, keys: str) -> Any:
        """Returns the value of the first of these space-separated synonyms that has one."""
        return next((self.entries[key] for key in keys.split() if self.entries.get(key) is not None), None)

    def __getitem__(self, keys: str) -> Any:
        value = self.get(keys)
        if value is None:
            raise self.error(f"its configuration gives no {keys.split()[0]}.")
        return value

    def section(self, key: str, **defaults: Any) -> Config:
        return Config(self.name, defaults | (self.get(key) or {}))

    def rope(self, layer_type: str = "full_attention") -> Config:
        """Gathers RoPE's settings, which transformers 5 keeps in rope_parameters and 4 spreads out."""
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
        """Refuses a setting that has none of the supported values. An absent one passes."""
        value = self.get(key)
        if value is not None and value not in supported:
            raise self.error(
                f"{key} is {value!r}, and a GGUF can express only {' or '.join(map(repr, supported))}."
            )

    def note(self, difference: str) -> None:
        """Warns that a GGUF computes something other than transformers does."""
        log.warning("%s: %s", self.name, difference)

    def note_exact_gelu(self) -> None:
        self.note(
            "transformers uses the exact GELU, and a GGUF its tanh form, which differs by up to 0.0005."
        )


TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
# Most models name things as Llama does.
SETTINGS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    RMS_EPSILON: "rms_norm_eps",
}
MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
#: All of a block but its feed-forward layers.
ATTENTION_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
BLOCK_MODULES = ATTENTION_MODULES | {
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
GEMMA_MODULES = BLOCK_MODULES | {
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def without(table: dict[str, str], *keys: str) -> dict[str, str]:
    return {key: name for key, name in table.items() if key not in keys}


def biases_of(size: Hyperparameters) -> Entries:
    endings = {"attention_bias": ".attn_q.bias", "mlp_bias": ".ffn_up.bias"}
    return {key: any(name.endswith(ending) for name in size.model.tensors) for key, ending in endings.items()}


#: Parts of names that have changed between the versions of transformers.
_RENAMED = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.router.layer.": "mlp.router.",
    "block_sparse_moe.": "mlp.",
}


def unprefixed(name: str) -> str:
    """Strips from a tensor's name what depends on the class that saved the model."""
    return re.sub(r"^((base_model|model|transformer|language_model|backbone)\.)+", "", name)


def bare(name: str) -> str:
    """Also evens out what depends on the version."""
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return unprefixed(name)


@dataclass(frozen=True)
class Link:
    """A GGUF module, such as blk.0.attn_q, and where transformers has it."""

    module: str
    #: One name, or one for each expert.
    sources: list[str]
    layout: Layout
    has_experts: bool = False
    #: The endings of its tensors' names, on both sides.
    endings: tuple[str, ...] = (".weight", ".bias")


def _nothing(_: Any) -> Entries:
    return {}


@dataclass(frozen=True)
class Counterpart:
    """A class of transformers that an architecture can be imported from and exported to."""

    model_type: str
    model_class: str
    #: The key in config.json, with any synonyms, of each GGUF setting.
    settings: dict[str, str] = field(default_factory=lambda: SETTINGS)
    #: What transformers assumes where config.json is silent, if it is not what it assumes for Llama.
    defaults: Entries = field(default_factory=dict)
    #: The values that a GGUF can express, for keys that change the arithmetic. An export writes the first.
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=lambda: {"hidden_act": ("silu", "swish")})
    #: GGUF's settings from config.json, and the reverse, where renaming is not enough. Arrays are tensors.
    read: Callable[[Config], Entries] = _nothing
    write: Callable[[Hyperparameters], Entries] = _nothing
    #: Its kinds among "partial", "llama3", "longrope" and YaRN's "mscale". None if `read` sees to RoPE.
    scalings: tuple[str, ...] | None = ()
    #: transformers' name for each module outside the blocks, for the list of blocks, and within each block.
    modules: dict[str, str] = field(default_factory=lambda: MODULES)
    block: str = "model.layers"
    block_modules: dict[str, str] = field(default_factory=lambda: BLOCK_MODULES)
    #: The same for tensors that are not a module's weight or bias on both sides, by their whole names.
    block_tensors: dict[str, str] = field(default_factory=dict)
    #: The modules outside the blocks that GGUF has as one tensor, like experts.
    stacked_modules: dict[str, list[str]] = field(default_factory=dict)
    layouts: Callable[[Hyperparameters], dict[str, Layout]] = _nothing
    #: Given an imported model, the tensors that llama.cpp needs added or changed.
    completed: Callable[[Hyperparameters], Entries] = _nothing
    #: How an export and a PEFT folder hold the experts. Without it they have a module for each.
    experts: FusedExperts | None = None
    #: A key that a config.json must have, which tells this from another architecture of the same class.
    marker: str = ""
    #: Chooses between the counterparts of one architecture.
    suits: Callable[[Config], bool] = lambda _: True
    #: How the names begin of the tensors that are not the text model's.
    other_parts: tuple[str, ...] = ()
    #: transformers has no class for it.
    has_own_code: bool = False

    def links(self, size: Hyperparameters) -> Iterator[Link]:
        """Yields a link for every module that the model may have."""
        layouts = self.layouts(size)
        experts = range(size.count("expert_count", 0, least=0))
        for module, source in self.modules.items():
            yield Link(module, [source], layouts.get(module, Layout()))
        for module, sources in self.stacked_modules.items():
            yield Link(module, sources, Layout(), has_experts=True)
        for number in range(size.layers):
            for module, source in self.block_modules.items():
                name = f"{self.block}.{number}.{source}"
                has_experts = "{expert}" in source
                sources = [name.format(expert=each) for each in experts] if has_experts else [name]
                yield Link(f"blk.{number}.{module}", sources, layouts.get(module, Layout()), has_experts)
            for tensor, source in self.block_tensors.items():
                name = f"{self.block}.{number}.{source}"
                yield Link(f"blk.{number}.{tensor}", [name], layouts.get(tensor, Layout()), endings=("",))

    def expert_parameters(self, size: Hyperparameters) -> Iterator[tuple[int, str, str]]:
        """Yields each fused parameter's block, module and name. An import takes these from any mixture."""
        module = (self.experts or FusedExperts()).module
        if size.count("expert_count", 0, least=0):
            for number, parameter in itertools.product(range(size.layers), PARAMETERS):
                yield number, f"{self.block}.{number}.{module}", parameter
