"""An architecture's form in transformers, as tables that serve import and export alike."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbllm.models.hf.config import Config, Entries
from nbllm.models.hf.experts import PARAMETERS, FusedExperts
from nbllm.models.hf.layouts import Layout
from nbllm.models.hyperparameters import RMS_EPSILON, Hyperparameters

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
    tensors = size.model.tensors
    return {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def bare(name: str) -> str:
    """Without what depends on the class, or the version of transformers, that saved the model."""
    unprefixed = re.sub(r"^((base_model|model|transformer|language_model)\.)+", "", name)
    return unprefixed.replace(".block_sparse_moe.", ".mlp.")


@dataclass(frozen=True)
class Link:
    """A GGUF module, such as blk.0.attn_q, and where transformers has it."""

    module: str
    #: One name, or one for each expert.
    sources: list[str]
    layout: Layout
    has_experts: bool = False
    #: Of the names of its tensors, on both sides.
    endings: tuple[str, ...] = (".weight", ".bias")


def _nothing(_: Any) -> Entries:
    return {}


@dataclass(frozen=True)
class Counterpart:
    model_type: str
    model_class: str
    #: For each GGUF setting, its key in config.json and any synonyms.
    settings: dict[str, str] = field(default_factory=lambda: SETTINGS)
    #: What transformers assumes where config.json is silent, if it is not what it assumes for Llama.
    defaults: Entries = field(default_factory=dict)
    #: The values that a GGUF can express, for keys that change the arithmetic. An export writes the first.
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=lambda: {"hidden_act": ("silu", "swish")})
    #: GGUF's settings from config.json, and the reverse, where renaming is not enough. Arrays are tensors.
    read: Callable[[Config], Entries] = _nothing
    write: Callable[[Hyperparameters], Entries] = _nothing
    #: What it has of "partial", "llama3", "longrope" and YaRN's "mscale". None if `read` sees to any RoPE.
    scalings: tuple[str, ...] | None = ()
    #: transformers' name for each module outside the blocks, for the list of blocks, and within each block.
    modules: dict[str, str] = field(default_factory=lambda: MODULES)
    block: str = "model.layers"
    block_modules: dict[str, str] = field(default_factory=lambda: BLOCK_MODULES)
    #: The same for tensors that are not a module's weight or bias on both sides, by their whole names.
    block_tensors: dict[str, str] = field(default_factory=dict)
    layouts: Callable[[Hyperparameters], dict[str, Layout]] = _nothing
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
        """Of every module that the model may have."""
        layouts = self.layouts(size)
        experts = range(size.count("expert_count", 0, least=0))
        for module, source in self.modules.items():
            yield Link(module, [source], layouts.get(module, Layout()))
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
        """Each fused parameter's block, module and name. An import takes these from any mixture."""
        module = (self.experts or FusedExperts()).module
        if size.count("expert_count", 0, least=0):
            for number, parameter in itertools.product(range(size.layers), PARAMETERS):
                yield number, f"{self.block}.{number}.{module}", parameter
