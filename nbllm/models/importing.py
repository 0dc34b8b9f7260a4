"""Presents a transformers folder as the GGUF that llama.cpp's converter would make of it."""

import logging
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.huggingface import read_json, read_safetensors
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.architectures import architectures
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.text.vocabulary import import_vocabulary

log = logging.getLogger(__name__)


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps them all in rope_parameters; before that they were spread out."""
    rope = {"rope_theta": config.get("rope_theta", 10_000)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    return rope


def _hyperparameters(config: dict[str, Any], name: str) -> Hyperparameters:
    rope, heads = _rope_settings(config), int(config["num_attention_heads"])
    head_size = int(config.get("head_dim") or config["hidden_size"] // heads)
    for setting, value, supported in (
        ("rope_type", rope["rope_type"], ("default", "linear", "llama3")),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu", "swish")),
        ("partial_rotary_factor", (config | rope).get("partial_rotary_factor", 1), (1,)),
    ):
        if value not in supported:
            raise NbllmError(
                f"{name}: {setting} is {value!r}; nbllm supports {', '.join(map(str, supported))}."
            )
    size = Hyperparameters(
        vocabulary=int(config["vocab_size"]),
        context=int(config.get("max_position_embeddings", 2048)),
        layers=int(config["num_hidden_layers"]),
        width=int(config["hidden_size"]),
        feed_forward=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_size=head_size,
        norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
        rope_base=float(rope["rope_theta"]),
        rope_size=head_size,
        rope_stretch=float(rope["factor"]) if rope["rope_type"] == "linear" else 1.0,
    )
    if not (size.vocabulary <= 2**22 and size.layers <= 2**14 and head_size <= 1024):
        raise NbllmError(f"{name}: the vocabulary, layers or head size in config.json cannot be right.")
    if (config.get("sliding_window") or math.inf) < size.context:
        log.warning(
            "%s attends to a window of %d tokens. As a GGUF it attends to all, here and in llama.cpp.",
            name,
            config["sliding_window"],
        )
    return size


def _llama3_factors(rope: dict[str, Any], size: Hyperparameters) -> Array:
    """1 for short wavelengths and `factor` for long ones; between them, the frequency is blended."""
    wavelengths = 2 * math.pi * size.rope_base ** (np.arange(0, size.rope_size, 2) / size.rope_size)
    turns = rope.get("original_max_position_embeddings", 8192) / wavelengths
    unchanged = np.interp(
        turns, [rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)], [0, 1]
    )
    return np.asarray(1 / ((1 - unchanged) / rope.get("factor", 8.0) + unchanged))


def _import(folder: Path, name: str, weights: bool) -> ModelFile:
    config = read_json(folder / "config.json")
    known = {kind: pair for pair in architectures().items() for kind in pair[1].TRANSFORMERS_TYPES}
    if config.get("model_type") not in known:
        raise NbllmError(
            f"{name}: its architecture {config.get('model_type')!r} is unknown. Known: {', '.join(known)}."
        )
    gguf_name, architecture = known[config["model_type"]]
    size = _hyperparameters(config, name)

    writer = gguf.GGUFWriter(None, gguf_name)
    writer.add_type("model")
    writer.add_name(Path(name).absolute().name)
    size.write(writer)
    import_vocabulary(writer, folder, size.vocabulary)
    inputs = [
        path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".model", ".jinja")
    ]
    model = ModelFile(name, writer.kv_data[0], {}, inputs)
    if not weights:
        return model

    if (rope := _rope_settings(config))["rope_type"] == "llama3":
        model.tensors["rope_freqs.weight"] = StoredTensor.of(_llama3_factors(rope, size))
    (kind,) = (kind for kind, each in gguf.MODEL_ARCH_NAMES.items() if each == gguf_name)
    names = gguf.get_tensor_name_map(kind, size.layers)
    for source, tensor in read_safetensors(folder).items():
        if source.endswith("rotary_emb.inv_freq"):  # a cached value, not a weight
            continue
        target = names.get_name(source, try_suffixes=(".weight", ".bias")) or source
        if len(tensor.shape) == 1:  # llama.cpp takes vectors only as float32
            tensor = tensor.as_type(DType.F32)
        model.tensors[target] = architecture.from_transformers(target, tensor, size)
    if config.get("tie_word_embeddings"):
        _drop_copied_head(model)
    elif "output.weight" not in model.tensors:
        raise model.error("lm_head.weight is missing, and config.json does not tie it to the embedding.")
    return model


def _drop_copied_head(model: ModelFile) -> None:
    """Some tied models store their embedding twice. A head that differs is kept, as transformers keeps it."""
    head, embedding = model.tensors.get("output.weight"), model.tensors.get("token_embd.weight")
    if head and (embedding is None or np.array_equal(head.load(), embedding.load())):
        model.tensors["token_embd.weight"] = model.tensors.pop("output.weight")


def import_folder(folder: Path, name: str, weights: bool) -> ModelFile:
    if not (folder / "config.json").exists():
        inside = next(folder.glob("*.gguf"), None)
        hint = f" To use a GGUF in it, name the file, as in {inside}." if inside else ""
        raise NbllmError(f"{name} has no config.json, so it is not a transformers model.{hint}")
    try:
        return _import(folder, name, weights)
    except KeyError as error:
        raise NbllmError(f"{name}: config.json or the tokenizer's files lack the entry {error}.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError, OSError) as error:
        raise NbllmError(f"{name}: config.json or the tokenizer's files are malformed ({error}).") from None
