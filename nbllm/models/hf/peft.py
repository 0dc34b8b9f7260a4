"""PEFT folders: how they name and arrange an adapter's halves, and the way from one to a GGUF and back."""

import itertools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.adapter import Adapter, new_adapter_file
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.huggingface import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    Folder,
    as_json,
    read_json,
    read_safetensors,
)
from nbllm.formats.model_file import EMBEDDING, ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.config import Config, Entries
from nbllm.models.hf.counterpart import Link
from nbllm.models.hf.exporting import by_source
from nbllm.models.hf.importing import Sources, reading_folder
from nbllm.models.hf.layouts import Layout, from_gguf
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hyperparameters import Hyperparameters

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"


def adapter_links(base: ModelFile) -> dict[str, Link]:
    """By weight."""
    size = Hyperparameters(base)
    links = counterpart_of(size).links(size)
    return {f"{link.module}.weight": link for link in links if ".weight" in link.endings}


def halves_of(link: Link) -> tuple[Link, Link]:
    """A has the weight's columns and B its rows. Neither is transposed where the weight is."""
    is_embedding = f"{link.module}.weight" == EMBEDDING
    a, b = (f".lora_embedding_{half}" if is_embedding else f".lora_{half}.weight" for half in "AB")
    return (
        replace(link, layout=Layout(columns=link.layout.columns, transposed=is_embedding), endings=(a,)),
        replace(link, layout=Layout(link.layout.rows, link.layout.of), endings=(b,)),
    )


def times(tensor: StoredTensor, factor: float) -> StoredTensor:
    return StoredTensor(tensor.shape, DType.F32, lambda: tensor.floats() * np.float32(factor))


#: The GGUF weight, PEFT's name for it, and the two halves.
Found = tuple[str, str, StoredTensor, StoredTensor]
#: Kinds of LoRA that are more than weight + scale · B · A, or that need a changed base.
_FIXED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("use_dora", "use_qalora", "lora_bias"), (False,)),
    **dict.fromkeys(("modules_to_save", "layer_replication", "trainable_token_indices"), (None, [])),
    **dict.fromkeys(("alora_invocation_tokens", "arrow_config", "use_bdlora"), (None,)),
    **dict.fromkeys(("astra_config", "kasa_config", "monteclora_config"), (None,)),
}


def _scale(config: Config, module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(alphas, config["lora_alpha"]) / (rank**0.5 if config.get("use_rslora") else rank))


def _modules(sources: Sources, base: ModelFile, config: Config) -> Iterator[Found]:
    for name, link in adapter_links(base).items():
        if base.tensors and name not in base.tensors:
            continue
        a, b = (sources.take(half, *half.endings) for half in halves_of(link))
        if a and b:
            yield name, link.sources[0], a, b
        elif a or b:
            raise config.error(f"it has only one half of the pair for {link.sources[0]}.")
        if (copy := sources.take(link, ".base_layer.weight")) and not _is_unchanged(copy, base, name):
            raise config.error(f"it replaces {link.sources[0]}, which an adapter in GGUF cannot do.")


def _fused_experts(sources: Sources, base: ModelFile, config: Config) -> Iterator[Found]:
    """transformers 5 has all of a block's experts in two parameters, and PEFT wraps them in either order."""
    size = Hyperparameters(base)
    if not (count := size.count("expert_count", 0, least=0)):
        return
    hidden = size.count("expert_feed_forward_length", 0, least=0) or size.feed_forward
    kinds = {(size.width, 2 * hidden): ["gate", "up"], (hidden, size.width): ["down"]}
    for number, wrapper in itertools.product(range(size.layers), ("", ".base_layer")):
        module = f"model.layers.{number}.mlp.experts"
        a, b = (sources.take(Link("", [module + wrapper], Layout()), f".lora_{x}.weight") for x in "AB")
        if not a and not b:
            continue
        if not a or not b or not (parts := kinds.get((a.shape[-1], b.shape[0]))):
            raise config.error(f"its pair for {module} does not fit the model's experts.")
        first = StoredTensor.of(a.floats().reshape(count, -1, a.shape[-1]))
        seconds = np.split(b.floats().reshape(b.shape[0], -1, count).transpose(2, 0, 1), len(parts), axis=1)
        for part, second in zip(parts, seconds, strict=True):
            parameter = f"{module}.{'_'.join(parts)}_proj"
            yield f"blk.{number}.ffn_{part}_exps.weight", parameter, first, StoredTensor.of(second.copy())


def _import(folder: Path, base: ModelFile) -> ModelFile:
    config = Config(str(folder), read_json(folder / CONFIG_FILE))
    paths = [folder / CONFIG_FILE, folder / WEIGHTS_FILE]
    for key, supported in _FIXED.items():
        config.require(key, *supported)
    if not paths[1].exists():
        raise config.error(
            f"it has no {WEIGHTS_FILE}. nbllm does not load pickles such as adapter_model.bin."
        )
    sources, halves = Sources(config.name, read_safetensors(paths[1:])), {}
    # A GGUF has one alpha, and always divides it by the rank. Any other scale goes into B.
    alpha = _scale(config, "", config["r"]) * config["r"] or 1.0
    for name, module, a, b in (*_modules(sources, base, config), *_fused_experts(sources, base, config)):
        halves[name] = a, times(b, _scale(config, module, b.shape[-1]) * b.shape[-1] / alpha)
    sources.require_none_left()
    if not halves:
        raise config.error("this adapter changes no tensor.")
    template = (folder / TEMPLATE_FILE).read_text("utf-8-sig") if (folder / TEMPLATE_FILE).exists() else ""
    file = replace(new_adapter_file(base, halves, alpha), name=config.name, paths=paths)
    # Trainers save the base's own template here too, which must not displace its variants.
    return file if template == base.get(TEMPLATE_KEY, str, "") else ChatFormat(template).applied_to(file)


def _is_unchanged(copy: StoredTensor, base: ModelFile, name: str) -> bool:
    """PEFT saves the embedding and head beside an adapter on them. Quantizing may have blurred ours."""
    if not (own := base.tensors.get(name)):
        raise base.error(f"the adapter holds a copy of {name}. To check it, give -m BASE --lora ADAPTER.")
    if copy.shape != own.shape:
        return False
    tolerance = 0.5 if base.is_quantized else 0.01
    pairs = zip(copy.float_pieces(), own.float_pieces(), strict=True)
    return all(np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y) for x, y in pairs)


def named_base(folder: Path) -> str | None:
    """What an adapter's folder says of its base. None if it is no such folder."""
    if (folder / "config.json").exists() or not (folder / CONFIG_FILE).exists():
        return None
    return str(read_json(folder / CONFIG_FILE).get("base_model_name_or_path") or "")


def import_adapter(folder: Path, base: ModelFile) -> ModelFile:
    """The base's settings are enough, without its tensors."""
    if not (folder / CONFIG_FILE).exists():
        raise NbllmError(f"{folder}: it has no {CONFIG_FILE}. An adapter is a GGUF file or a PEFT folder.")
    with reading_folder(str(folder)):
        try:
            return _import(folder, base)
        except re.error as error:
            raise ValueError(f"alpha_pattern: {error}") from None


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
    files, chat = {CONFIG_FILE: as_json(config)}, ChatFormat.of_adapters([adapter.file])
    if chat.template:
        files[TEMPLATE_FILE] = chat.template.encode()
    if chat.end_ids:
        files[GENERATION_FILE] = as_json({"eos_token_id": chat.end_ids})
    return Folder(files, WEIGHTS_FILE, tensors)
