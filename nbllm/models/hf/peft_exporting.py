"""Lays a GGUF adapter out as a folder that PEFT loads."""

import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.huggingface import GENERATION_FILE, TEMPLATE_FILE, Folder, as_json
from nbllm.formats.model_file import ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.config import Entries
from nbllm.models.hf.counterpart import Counterpart, Link, bare
from nbllm.models.hf.experts import PARAMETERS, gguf_module, matrix_shape
from nbllm.models.hf.exporting import by_source
from nbllm.models.hf.layouts import Layout, from_gguf
from nbllm.models.hf.peft import CONFIG_FILE, WEIGHTS_FILE, adapter_links, halves_of, other_parts
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hf.stacks import parts_of_stack
from nbllm.models.hyperparameters import Hyperparameters

#: A and B, by the name of a GGUF's weight or of transformers' module or parameter.
Pairs = dict[str, tuple[Array, Array]]


def _joined(parts: list[tuple[Layout, Array, Array]]) -> tuple[Array, Array]:
    """Where transformers has one matrix for several of GGUF's, their pairs become one of the summed rank."""
    a = np.vstack([a for _, a, _ in parts])
    return a, np.hstack([from_gguf([(layout, StoredTensor.of(b))]).load() for layout, _, b in parts])


def _padded(a: Array, b: Array, rank: int) -> tuple[Array, Array]:
    """The halves of fused experts have the experts as their first axis."""
    experts = [(0, 0)] * (a.ndim - 2)
    extra = 0, rank - a.shape[-2]
    return np.pad(a, [*experts, extra, (0, 0)]), np.pad(b, [*experts, (0, 0), extra])


def _module_pairs(pairs: Pairs, links: dict[str, Link]) -> Pairs:
    parts = defaultdict(list)
    for name, (a, b) in pairs.items():
        link = links[name]
        first, second = halves_of(link)
        firsts = by_source(link, from_gguf([(first.layout, StoredTensor.of(a))]))
        for (source, own_a), (_, own_b) in zip(firsts, by_source(link, StoredTensor.of(b)), strict=True):
            parts[source].append((second.layout, own_a.load(), own_b.load()))
    return {source: _joined(each) for source, each in parts.items()}


def _take_expert_pairs(pairs: Pairs, counterpart: Counterpart, size: Hyperparameters) -> Pairs:
    """Removes those of the experts, where PEFT has them on the fused parameters."""
    found: Pairs = {}
    if not (fused := counterpart.experts):
        return found
    for number, module, parameter in counterpart.expert_parameters(size):
        parts = PARAMETERS[parameter]
        outputs, _ = matrix_shape(size, parameter)
        rows = {gguf_module(number, x): fused.rows(at, len(parts), outputs) for at, x in enumerate(parts)}
        firsts = []
        seconds = []
        for name, own_rows in (rows | {gguf_module(number, *parts): slice(None)}).items():
            if pair := pairs.pop(f"{name}.weight", None):
                a, b = pair
                firsts.append(a)
                seconds.append(np.zeros((len(b), outputs, b.shape[-1]), np.float32))
                seconds[-1][:, own_rows] = b
        if firsts:
            found[f"{module}.{parameter}"] = np.concatenate(firsts, axis=1), np.concatenate(seconds, axis=2)
    return found


def _expert_tensors(pairs: Pairs, rank: int) -> Iterator[tuple[str, Array]]:
    """PEFT wraps a module once for each of its parameters, with the first one innermost."""
    for name, pair in pairs.items():
        module, _, parameter = name.rpartition(".")
        a, b = _padded(*pair, rank)
        is_inner = parameter == "gate_up_proj" and f"{module}.down_proj" in pairs
        wrapper = f"{module}.base_layer" if is_inner else module
        yield f"{wrapper}.lora_A.weight", a.reshape(-1, a.shape[-1])
        yield f"{wrapper}.lora_B.weight", b.transpose(1, 2, 0).reshape(b.shape[1], -1)


def _public_name(base: ModelFile) -> str | None:
    """The hub id of a transformers model, or its folder's name without the user's private path."""
    if not any(path.name == "config.json" for path in base.paths):
        return None
    folder = Path(base.name)
    return folder.resolve().name if folder.is_dir() else base.name


def _targets(adapter: Adapter, names: Collection[str], links: dict[str, Link]) -> Entries:
    """By kind and block if that says it exactly, as PEFT finds a mixture's experts in no other way."""
    kinds = {name: link.sources[0].rpartition(".")[2] for name, link in links.items() if link.sources}
    chosen = {kinds[name] for name in names}
    blocks = set(map(block_of, names))
    implied = {name for name, kind in kinds.items() if kind in chosen and block_of(name) in blocks}
    modules = {links[name].sources[0] for name in names}
    if names and modules == {links[name].sources[0] for name in implied}:
        if blocks >= {block_of(name) for name in links} - {None}:
            return {"target_modules": sorted(chosen)}
        if None not in blocks:
            numbers = sorted(x for x in blocks if x is not None)
            return {"target_modules": sorted(chosen), "layers_to_transform": numbers}
    if any(links[name].has_experts for name in names):
        raise adapter.file.error(
            "PEFT needs the same kinds of tensor to be adapted in each block of a mixture."
        )
    return {"target_modules": sorted(map(bare, modules))}


def export_adapter(adapter: Adapter, base: ModelFile, dtype: DType, text_only: bool = False) -> Folder:
    size = Hyperparameters(base)
    counterpart = counterpart_of(size)
    links = {
        name: x for name, x in adapter_links(base).items() if not (x.has_experts and counterpart.experts)
    }
    # PEFT gets one scale and one rank. A pair's own scale goes into B, and zeros fill out a smaller rank.
    scale = statistics.mode(pair.scale for pair in adapter.pairs.values()) or 1.0
    pairs = {
        part: (pair.a.floats(), pair.b.floats()[rows] * np.float32(pair.scale / scale))
        for name, pair in adapter.pairs.items()
        for part, rows in parts_of_stack(size, name, pair.b.shape[0]).items()
    }
    experts = _take_expert_pairs(pairs, counterpart, size)
    if unknown := pairs.keys() - links.keys():
        raise adapter.file.error(f"transformers has no module for {min(unknown)}.")
    modules = _module_pairs(pairs, links)
    rank = max(a.shape[-2] for a, _ in (modules | experts).values())
    halves = dict(_expert_tensors(experts, rank))
    for link in (links[name] for name in pairs):
        for source in link.sources:
            for half, values in zip(halves_of(link), _padded(*modules[source], rank), strict=True):
                halves[source + half.endings[0]] = values

    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _public_name(base),
        "r": rank,
        "lora_alpha": scale * rank,
        **_targets(adapter, pairs, links),
        "fan_in_fan_out": any(each.transposed for each in counterpart.layouts(size).values()),
    }
    if experts:
        config["target_parameters"] = list(map(bare, experts))
    if other_parts(base) and not text_only:
        # A GGUF does not say whether its user will load the text class or the one with vision, which has
        # the text model one level down. PEFT passes over the names that the class does not have.
        halves |= {name.replace("model.", "model.language_model.", 1): x for name, x in halves.items()}
        config["exclude_modules"] = rf".*\b({'|'.join(map(re.escape, other_parts(base)))}).*"
    tensors = {f"base_model.model.{name}": StoredTensor.of(x).as_type(dtype) for name, x in halves.items()}
    files = {CONFIG_FILE: as_json(config)}
    chat = ChatFormat().with_adapters([adapter.file])
    if chat.template:
        files[TEMPLATE_FILE] = adapter.file.get(TEMPLATE_KEY, str).encode()  # with its defaults
    if chat.end_ids:
        files[GENERATION_FILE] = as_json({"eos_token_id": chat.end_ids})
    return Folder(files, WEIGHTS_FILE, tensors)
