"""PEFT folders: how they name and arrange an adapter's halves, and the way from one to a GGUF."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.adapter import new_adapter_file
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.huggingface import (
    TEMPLATE_FILE,
    read_json,
    read_safetensors,
)
from nbllm.formats.model_file import EMBEDDING, ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.architectures import architecture_of
from nbllm.models.hf.config import Config
from nbllm.models.hf.counterpart import Link
from nbllm.models.hf.experts import PARAMETERS, FusedExperts, gguf_module, matrix_shape
from nbllm.models.hf.importing import Sources, reading_folder
from nbllm.models.hf.layouts import Layout
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hf.stacks import restacked, unstacked
from nbllm.models.hyperparameters import Hyperparameters

log = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def adapter_links(base: ModelFile) -> dict[str, Link]:
    """By weight."""
    size = Hyperparameters(base)
    links = counterpart_of(size).links(size)
    return {f"{link.module}.weight": link for link in links if ".weight" in link.endings}


def other_parts(base: ModelFile) -> tuple[str, ...]:
    """How the names begin of the modules for images and sound, in the classes that have them."""
    counterparts = architecture_of(base).COUNTERPARTS
    return tuple(dict.fromkeys(part for each in counterparts for part in each.other_parts))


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
    present = unstacked(Hyperparameters(base))
    for name, link in adapter_links(base).items():
        if present and name not in present:
            continue
        a, b = (sources.take(half, *half.endings) for half in halves_of(link))
        if a and b:
            yield name, link.sources[0], a, b
        elif a or b:
            raise config.error(f"it has only one half of the pair for {link.sources[0]}.")
        if (copy := sources.take(link, ".base_layer.weight")) and not _is_unchanged(copy, base, name):
            raise config.error(f"it replaces {link.sources[0]}, which an adapter in GGUF cannot do.")


def _expert_pairs(
    sources: Sources, size: Hyperparameters, config: Config
) -> Iterator[tuple[int, str, str, Array, Array]]:
    """PEFT wraps a module's two parameters in either order, so only the shapes tell which a pair is for."""
    for number, module, parameter in counterpart_of(size).expert_parameters(size):
        wrapper = module if parameter == "down_proj" else f"{module}.base_layer"
        a, b = (sources.pop(f"{wrapper}.lora_{half}.weight") for half in "AB")
        if not a and not b:
            continue
        by_shape = {matrix_shape(size, name): name for name in PARAMETERS}
        if not a or not b or not (name := by_shape.get((b.shape[0], a.shape[-1]))):
            raise config.error(f"its pair for {module} does not fit the model's experts.")
        count = size.count("expert_count")
        first = a.floats().reshape(count, -1, a.shape[-1])
        yield number, module, name, first, b.floats().reshape(b.shape[0], -1, count).transpose(2, 0, 1)


def _fused_experts(sources: Sources, base: ModelFile, config: Config) -> Iterator[Found]:
    size = Hyperparameters(base)
    counterpart = counterpart_of(size)
    for number, module, parameter, a, b in _expert_pairs(sources, size, config):
        parts = PARAMETERS[parameter]
        whole = f"{gguf_module(number, *parts)}.weight"
        names = [f"{gguf_module(number, x)}.weight" for x in parts]
        # Without the base's tensors, it is taken to be as an import would make it.
        if whole in base.tensors or (
            not base.tensors and whole.split(".", 2)[2] in counterpart.block_tensors
        ):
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
    halves = {
        name: (a, times(b, b.shape[-1] / config["r"])) for name, (a, b) in restacked(base, halves).items()
    }
    if skipped := sources.drop(lambda name: name.startswith(other_parts(base))):
        log.warning(
            "%s: %d of its tensors are for images or sound. They are left out, as llama.cpp leaves them out.",
            config.name,
            skipped,
        )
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
