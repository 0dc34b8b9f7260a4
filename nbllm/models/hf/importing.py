"""Presents a transformers folder as a GGUF, laid out as llama.cpp's converter would lay it out."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nbllm.dtypes import DType, Shape
from nbllm.errors import NbllmError
from nbllm.formats.huggingface import read_json, read_safetensors, shards_of
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile, stays_float32
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.counterparts.counterpart import Counterpart, Link, bare
from nbllm.models.counterparts.layouts import (
    PARAMETERS,
    FusedExperts,
    from_mxfp4,
    gguf_module,
    matrix_shape,
    turned,
)
from nbllm.models.hf.settings import counterpart_for, read_settings
from nbllm.models.hyperparameters import Hyperparameters, new_metadata
from nbllm.text.vocabulary import import_vocabulary

log = logging.getLogger(__name__)

#: Cached values that older models saved beside their weights.
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


@contextmanager
def reading_folder(name: str) -> Iterator[None]:
    """Turns the errors that malformed JSON can cause anywhere into a message about the folder."""
    try:
        yield
    except KeyError as error:
        raise NbllmError(f"{name}: its configuration or tokenizer lacks the entry {error}.") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError, OSError) as error:
        raise NbllmError(f"{name}: its configuration or tokenizer is malformed ({error}).") from None


class Sources:
    """A folder's tensors, of which none may be left over."""

    def __init__(self, name: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._name = name
        self._tensors = {bare(key): tensor for key, tensor in tensors.items()}
        self._left = {bare(key): key for key in tensors}

    def take(self, link: Link, ending: str) -> StoredTensor | None:
        """Takes a link's tensor in GGUF's layout, if the folder has it."""
        names = [bare(source) + ending for source in link.sources]
        if not any(name in self._tensors for name in names):
            return None
        for name in names:
            if name not in self._tensors:
                raise NbllmError(f"{self._name}: the tensor {name} is missing.")
            self._left.pop(name, None)
        parts = [self._tensors[name] for name in names]
        if not link.layout.fits(parts[0].shape) or len({x.shape for x in parts}) > 1:
            raise NbllmError(f"{self._name}: the shape of {names[0]} does not fit the model's settings.")
        parts = [link.layout.to_gguf(part) for part in parts]
        if not link.has_experts:
            return parts[0]
        shape = len(parts), *parts[0].shape
        dtype = parts[0].dtype
        return StoredTensor(shape, dtype, lambda: np.stack([x.as_type(dtype).load() for x in parts]))

    def pop(self, name: str) -> StoredTensor | None:
        """Takes a tensor as the folder has it, unless it has been taken already."""
        return self._tensors[bare(name)] if self._left.pop(bare(name), None) else None

    def drop(self, unwanted: Callable[[str], bool]) -> int:
        dropped = list(filter(unwanted, self._left))
        for name in dropped:
            del self._left[name]
        return len(dropped)

    def require_none_left(self) -> None:
        if self._left:
            raise NbllmError(
                f"{self._name}: a GGUF has no use for the tensor {min(self._left.values())}, "
                "and ignoring it would give wrong results."
            )


def _fused_weight(sources: Sources, name: str, shape: Shape, fused: FusedExperts) -> StoredTensor | None:
    """Takes a fused parameter in the shape (experts, outputs, inputs)."""
    blocks = sources.pop(f"{name}_blocks")
    scales = sources.pop(f"{name}_scales")
    if blocks or scales:
        if not (blocks and scales and blocks.shape == (*scales.shape, 16)):
            raise ValueError(f"{name}_blocks and {name}_scales do not fit each other")
        return from_mxfp4(blocks, scales)
    tensor = sources.pop(name)
    # Qwen3-VL was published the other way round than transformers now has it, which goes by the shape too.
    if tensor and (fused.is_transposed or tensor.shape != shape):
        return turned(tensor)
    return tensor


def _fused_experts(
    counterpart: Counterpart, size: Hyperparameters, sources: Sources
) -> Iterator[tuple[str, StoredTensor]]:
    fused = counterpart.experts or FusedExperts()
    for number, module, parameter in counterpart.expert_parameters(size):
        name = f"{module}.{parameter}"
        shape = size.count("expert_count"), *matrix_shape(size, parameter)
        found = {".weight": _fused_weight(sources, name, shape, fused), ".bias": sources.pop(f"{name}_bias")}
        for ending, tensor in found.items():
            if tensor is None:
                continue
            if tensor.shape != (shape if ending == ".weight" else shape[:2]):
                raise size.model.error(f"the shape of {name} does not fit the model's settings.")
            parts = PARAMETERS[parameter]
            for part, values in zip(parts, fused.split(tensor, len(parts)), strict=True):
                yield gguf_module(number, part) + ending, values


def _add_tensors(model: ModelFile, counterpart: Counterpart, sources: Sources) -> None:
    size = Hyperparameters(model)
    found = {}
    for link in counterpart.links(size):
        for ending in link.endings:
            if tensor := sources.take(link, ending):
                found[link.module + ending] = tensor
    found.update(_fused_experts(counterpart, size, sources))
    for name, tensor in found.items():
        model.tensors[name] = tensor.as_type(DType.F32) if stays_float32(name, tensor.shape) else tensor
    model.tensors.update(counterpart.completed(size))
    sources.drop(lambda name: name.endswith(_BUFFERS))
    if others := sources.drop(lambda name: name.startswith(counterpart.other_parts)):
        log.warning(
            "%s: this takes the text model alone, and leaves out %d other tensors.", model.name, others
        )
    sources.require_none_left()


def _drop_copied_head(model: ModelFile) -> None:
    """Some tied models store their embedding twice. A head that differs is kept, as transformers keeps it."""
    head = model.tensors.get(HEAD)
    embedding = model.tensors.get(EMBEDDING)
    if head and (embedding is None or np.array_equal(head.load(), embedding.load())):
        model.tensors[EMBEDDING] = model.tensors.pop(HEAD)


def _import(folder: Path, name: str, weights: bool) -> ModelFile:
    architecture, counterpart, config = counterpart_for(name, read_json(folder / "config.json"))
    settings, factors = read_settings(counterpart, config)
    writer = new_metadata(architecture, Path(name).absolute().name, settings)
    import_vocabulary(writer, folder, settings["vocab_size"], architecture)
    suffixes = ".json", ".safetensors", ".model", ".jinja"
    inputs = [path for path in folder.iterdir() if path.suffix in suffixes]
    model = ModelFile(name, writer.kv_data[0], {}, inputs)
    if not weights:
        return model

    model.tensors.update((key, StoredTensor.of(values)) for key, values in factors.items())
    _add_tensors(model, counterpart, Sources(name, read_safetensors(shards_of(folder))))
    if config.get("tie_word_embeddings"):
        _drop_copied_head(model)
    elif HEAD not in model.tensors:
        raise model.error("lm_head.weight is missing, and config.json does not tie it to the embedding.")
    return model


def import_folder(folder: Path, name: str, weights: bool) -> ModelFile:
    if not (folder / "config.json").exists():
        inside = next(folder.glob("*.gguf"), None)
        hint = f" To use a GGUF in it, name the file, as in {inside}." if inside else ""
        if (folder / "adapter_config.json").exists():
            hint = " It is an adapter: give it as --lora, and its base as -m."
        raise NbllmError(f"{name} has no config.json, so it is not a transformers model.{hint}")
    with reading_folder(name):
        return _import(folder, name, weights)
