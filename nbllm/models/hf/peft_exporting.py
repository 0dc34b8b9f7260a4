"""Lays a GGUF adapter out as a folder that PEFT loads."""

import statistics
from collections import defaultdict

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter
from nbllm.formats.huggingface import Folder, as_json
from nbllm.formats.model_file import ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.config import Entries
from nbllm.models.hf.counterpart import Link
from nbllm.models.hf.exporting import by_source
from nbllm.models.hf.layouts import Layout, from_gguf
from nbllm.models.hf.peft import CONFIG_FILE, WEIGHTS_FILE, adapter_links, halves_of, times
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hyperparameters import Hyperparameters


def _joined(parts: list[tuple[Layout, Array, Array]]) -> tuple[Array, Array]:
    """Where transformers has one matrix for several of GGUF's, their pairs become one of the summed rank."""
    a = np.vstack([a for _, a, _ in parts])
    return a, np.hstack([from_gguf([(layout, StoredTensor.of(b))]).load() for layout, _, b in parts])


def _padded(a: Array, b: Array, rank: int) -> tuple[Array, Array]:
    return np.pad(a, [(0, rank - len(a)), (0, 0)]), np.pad(b, [(0, 0), (0, rank - len(a))])


def _targets(adapter: Adapter, links: dict[str, Link]) -> Entries:
    """By kind and block if that says it exactly, as PEFT finds a mixture's experts in no other way."""
    kinds = {name: link.sources[0].rpartition(".")[2] for name, link in links.items() if link.sources}
    chosen, blocks = {kinds[name] for name in adapter.pairs}, set(map(block_of, adapter.pairs))
    implied = {name for name, kind in kinds.items() if kind in chosen and block_of(name) in blocks}
    modules = {links[name].sources[0] for name in adapter.pairs}
    if modules == {links[name].sources[0] for name in implied}:
        if blocks >= {block_of(name) for name in links} - {None}:
            return {"target_modules": sorted(chosen)}
        if None not in blocks:
            numbers = sorted(x for x in blocks if x is not None)
            return {"target_modules": sorted(chosen), "layers_to_transform": numbers}
    if any(links[name].has_experts for name in adapter.pairs):
        raise adapter.file.error(
            "PEFT needs the same kinds of tensor to be adapted in each block of a mixture."
        )
    return {"target_modules": sorted(modules)}


def export_adapter(adapter: Adapter, base: ModelFile, dtype: DType) -> Folder:
    links, parts = adapter_links(base), defaultdict(list)
    # PEFT gets one scale and one rank. A pair's own scale goes into B, and zeros fill out a smaller rank.
    scale, endings = statistics.mode(pair.scale for pair in adapter.pairs.values()) or 1.0, {}
    for name, pair in adapter.pairs.items():
        if not (link := links.get(name)):
            raise adapter.file.error(f"transformers has no module for {name}.")
        first, second = halves_of(link)
        halves = by_source(link, from_gguf([(first.layout, pair.a)])), by_source(link, pair.b)
        for (source, a), (_, b) in zip(*halves, strict=True):
            parts[source].append((second.layout, a.floats(), times(b, pair.scale / scale).load()))
            endings[source] = first.endings + second.endings
    pairs = {source: _joined(each) for source, each in parts.items()}
    rank = max(len(a) for a, _ in pairs.values())
    size = Hyperparameters(base)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if any(x.name == "config.json" for x in base.paths) else None,
        "r": rank,
        "lora_alpha": scale * rank,
        **_targets(adapter, links),
        "fan_in_fan_out": any(each.transposed for each in counterpart_of(size).layouts(size).values()),
    }
    tensors = {
        f"base_model.model.{source}{ending}": StoredTensor.of(half).as_type(dtype)
        for source, pair in pairs.items()
        for ending, half in zip(endings[source], _padded(*pair, rank), strict=True)
    }
    return Folder({CONFIG_FILE: as_json(config)}, WEIGHTS_FILE, tensors)
