"""Converts LoRA adapters between PEFT's folders and GGUF, which name and arrange the halves differently."""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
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
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.architectures import architecture_of
from nbllm.models.counterparts.counterpart import Config, Counterpart, Entries, Link, bare, unprefixed
from nbllm.models.counterparts.layouts import (
    PARAMETERS,
    FusedExperts,
    Layout,
    from_gguf,
    gguf_module,
    matrix_shape,
)
from nbllm.models.hf.exporting import by_source
from nbllm.models.hf.importing import Sources, reading_folder
from nbllm.models.hf.peft_whole import WholeTensors
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hf.stacks import parts_of_stack, restacked, unstacked
from nbllm.models.hyperparameters import Hyperparameters

log = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def adapter_links(base: ModelFile) -> dict[str, Link]:
    """Returns the link of each weight that an adapter may change, by the weight's name."""
    size = Hyperparameters(base)
    links = counterpart_of(size).links(size)
    return {f"{link.module}.weight": link for link in links if ".weight" in link.endings}


def other_parts(base: ModelFile) -> tuple[str, ...]:
    """Returns the name prefixes of the modules for images and sound, in the classes that have them."""
    counterparts = architecture_of(base).COUNTERPARTS
    return tuple(dict.fromkeys(part for each in counterparts for part in each.other_parts))


def halves_of(link: Link) -> tuple[Link, Link]:
    """Returns the links of A, with the weight's columns, and B, with its rows.

    Neither half is transposed where the weight is.
    """
    is_embedding = f"{link.module}.weight" == EMBEDDING
    ending = ".lora_embedding_{}" if is_embedding else ".lora_{}.weight"
    a_layout = Layout(columns=link.layout.columns, transposed=is_embedding)
    b_layout = Layout(link.layout.rows, link.layout.of)
    a = replace(link, layout=a_layout, endings=(ending.format("A"),))
    b = replace(link, layout=b_layout, endings=(ending.format("B"),))
    return a, b


def times(tensor: StoredTensor, factor: float) -> StoredTensor:
    return StoredTensor(tensor.shape, DType.F32, lambda: tensor.floats() * np.float32(factor))


#: The GGUF weight, PEFT's name for it, and the two halves.
Found = tuple[str, str, StoredTensor, StoredTensor]
#: Kinds of LoRA that no merged weight can stand for, or that need a base which the folder does not have.
_FIXED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("use_qalora", "lora_bias"), (False,)),
    "layer_replication": (None, []),
    **dict.fromkeys(("alora_invocation_tokens", "arrow_config", "use_bdlora"), (None,)),
    **dict.fromkeys(("astra_config", "kasa_config", "monteclora_config"), (None,)),
}


def _scale(config: Config, module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(alphas, config["lora_alpha"]) / (rank**0.5 if config.get("use_rslora") else rank))


def _modules(sources: Sources, base: ModelFile, config: Config) -> Iterator[Found]:
    present = unstacked(Hyperparameters(base))
    for name, link in adapter_links(base).items():
        if present and name not in present and name != HEAD:
            continue
        a_link, b_link = halves_of(link)
        a = sources.take(a_link, *a_link.endings)
        b = sources.take(b_link, *b_link.endings)
        if a and b:
            yield name, link.sources[0], a, b
        elif a or b:
            raise config.error(f"it has only one half of the pair for {link.sources[0]}.")


def _expert_pairs(
    sources: Sources, size: Hyperparameters, config: Config
) -> Iterator[tuple[int, str, str, Array, Array]]:
    """PEFT wraps a module's two parameters in either order, so only the shapes tell which a pair is for."""
    for number, module, parameter in counterpart_of(size).expert_parameters(size):
        wrapper = module if parameter == "down_proj" else f"{module}.base_layer"
        a = sources.pop(f"{wrapper}.lora_A.weight")
        b = sources.pop(f"{wrapper}.lora_B.weight")
        if not a and not b:
            continue
        by_shape = {matrix_shape(size, name): name for name in PARAMETERS}
        name = by_shape.get((b.shape[0], a.shape[-1])) if a and b else None
        if not (a and b and name):
            raise config.error(f"its pair for {module} does not fit the model's experts.")
        count = size.count("expert_count")
        first = a.floats().reshape(count, -1, a.shape[-1])
        second = b.floats().reshape(b.shape[0], -1, count).transpose(2, 0, 1)
        yield number, module, name, first, second


def _fused_experts(sources: Sources, base: ModelFile, config: Config) -> Iterator[Found]:
    size = Hyperparameters(base)
    counterpart = counterpart_of(size)
    for number, module, parameter, a, b in _expert_pairs(sources, size, config):
        parts = PARAMETERS[parameter]
        whole = f"{gguf_module(number, *parts)}.weight"
        names = [f"{gguf_module(number, x)}.weight" for x in parts]
        # Without the base's tensors, it is taken to be as an import would make it.
        is_imported_whole = whole.split(".", 2)[2] in counterpart.block_tensors
        if whole in base.tensors or (not base.tensors and is_imported_whole):
            names = [whole]
        seconds = (counterpart.experts or FusedExperts()).split(StoredTensor.of(b), len(names))
        for name, second in zip(names, seconds, strict=True):
            yield name, f"{module}.{parameter}", StoredTensor.of(a), second


def _import(folder: Path, base: ModelFile) -> ModelFile:
    config = Config(str(folder), read_json(folder / CONFIG_FILE))
    paths = [folder / CONFIG_FILE, folder / WEIGHTS_FILE]
    for key, supported in _FIXED.items():
        config.require(key, *supported)
    if not paths[1].exists():
        raise config.error(
            f"it has no {WEIGHTS_FILE}. nbllm does not load pickles such as adapter_model.bin."
        )
    sources = Sources(config.name, read_safetensors(paths[1:]))
    halves = {}
    # A GGUF has one alpha, and always divides it by the rank. Any other scale goes into B.
    alpha = _scale(config, "", config["r"]) * config["r"] or 1.0
    usual = alpha / config["r"]
    for name, module, a, b in (*_modules(sources, base, config), *_fused_experts(sources, base, config)):
        halves[name] = a, times(b, _scale(config, module, b.shape[-1]) / usual)
    beside_pairs = WholeTensors(sources, base, config)
    beside_pairs.require_same_tokens(folder)
    whole = beside_pairs.finished(halves, usual)
    halves = restacked(base, halves)
    for name, (a, b) in halves.items():
        halves[name] = a, times(b, b.shape[-1] / config["r"])
    if skipped := sources.drop(lambda name: name.startswith(other_parts(base))):
        log.warning(
            "%s: %d of its tensors are for images or sound. They are left out, as llama.cpp leaves them out.",
            config.name,
            skipped,
        )
    sources.require_none_left()
    if not halves and not whole:
        raise config.error("this adapter changes no tensor.")
    template = (folder / TEMPLATE_FILE).read_text("utf-8-sig") if (folder / TEMPLATE_FILE).exists() else ""
    file = replace(new_adapter_file(base, halves, alpha, whole), name=config.name, paths=paths)
    # Trainers save the base's own template here too, which must not displace its variants.
    return file if template == base.get(TEMPLATE_KEY, str, "") else ChatFormat(template).applied_to(file)


def named_base(folder: Path) -> str | None:
    """Returns the base that an adapter's folder names, or None if the folder holds no adapter."""
    if (folder / "config.json").exists() or not (folder / CONFIG_FILE).exists():
        return None
    return str(read_json(folder / CONFIG_FILE).get("base_model_name_or_path") or "")


def import_adapter(folder: Path, base: ModelFile) -> ModelFile:
    """Reads a PEFT folder as a GGUF adapter. The base's settings are enough, without its tensors."""
    if not (folder / CONFIG_FILE).exists():
        raise NbllmError(f"{folder}: it has no {CONFIG_FILE}. An adapter is a GGUF file or a PEFT folder.")
    with reading_folder(str(folder)):
        try:
            return _import(folder, base)
        except re.error as error:
            raise ValueError(f"alpha_pattern: {error}") from None


#: A and B, by the name of a GGUF's weight or of transformers' module or parameter.
Pairs = dict[str, tuple[Array, Array]]


def _joined(parts: list[tuple[Layout, Array, Array]]) -> tuple[Array, Array]:
    """Joins the pairs of several GGUF matrices, which transformers has as one, into one of summed rank."""
    a = np.vstack([a for _, a, _ in parts])
    b = np.hstack([from_gguf([(layout, StoredTensor.of(b))]).load() for layout, _, b in parts])
    return a, b


def _padded(a: Array, b: Array, rank: int) -> tuple[Array, Array]:
    """Pads a pair with zeros to a rank. The halves of fused experts have the experts as their first axis."""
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
    """Takes the experts' pairs out of `pairs`, if PEFT has them on the fused parameters."""
    found: Pairs = {}
    fused = counterpart.experts
    if not fused:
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
    """Returns a transformers model's hub id, or its folder's name without the user's private path."""
    if not any(path.name == "config.json" for path in base.paths):
        return None
    folder = Path(base.name)
    return folder.resolve().name if folder.is_dir() else base.name


def _targets(adapter: Adapter, names: Collection[str], links: dict[str, Link]) -> Entries:
    """Names the targets by kind and block if that is exact, as PEFT finds experts in no other way."""
    kinds = {name: link.sources[0].rpartition(".")[2] for name, link in links.items() if link.sources}
    adapted_kinds = {kinds[name] for name in names}
    blocks = set(map(block_of, names))
    implied = {name for name, kind in kinds.items() if kind in adapted_kinds and block_of(name) in blocks}
    modules = {links[name].sources[0] for name in names}
    if names and modules == {links[name].sources[0] for name in implied}:
        if blocks >= {block_of(name) for name in links} - {None}:
            return {"target_modules": sorted(adapted_kinds)}
        if None not in blocks:
            numbers = sorted(x for x in blocks if x is not None)
            return {"target_modules": sorted(adapted_kinds), "layers_to_transform": numbers}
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
        config["target_parameters"] = list(map(unprefixed, experts))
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
