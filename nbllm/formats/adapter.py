"""LoRA adapters, as the GGUF files that llama.cpp loads with --lora."""

from __future__ import annotations

import hashlib
import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import gguf
import numpy as np

from nbllm.dtypes import Array, Shape
from nbllm.formats.model_file import (
    CONVOLUTIONS,
    EMBEDDING,
    HEAD,
    PER_LAYER_EMBEDDING,
    PER_LAYER_PROJECTION,
    POSITIONS,
    ModelFile,
)
from nbllm.formats.rounds import rounds_of, with_rounds
from nbllm.formats.stored_tensor import StoredTensor

log = logging.getLogger(__name__)

ADAPTER_VERSION = 1
HALVES = (".lora_a", ".lora_b")
#: This ending marks a tensor that replaces the base's. Only a PEFT folder has those, and no file gets them.
_WHOLE = ".whole"
_ALPHA = "adapter.lora.alpha"
_VERSION = "nbllm.adapter.version"
_SAMPLE = "nbllm.adapter.base_sample"
_CHECKSUM = "nbllm.adapter.base_vectors_crc32"
#: An adapter that trains on keeps the origin of the one that it began as. A model lists those that it holds.
_ORIGIN = "nbllm.adapter.origin"
_MERGED = "nbllm.merged_adapters"
_TAKE_NO_ADAPTER = *CONVOLUTIONS, "altup_router.weight", "altup_proj.weight", "altup_unembd_proj.weight"
#: The least cosine similarity of two samples. Two-bit quantization keeps about 0.95, and unrelated weights 0.
_LEAST_SIMILARITY = 0.5


@dataclass(frozen=True)
class Pair:
    """The two halves of one adapted weight, which becomes weight + scale · b · a.

    The embedding becomes weight + scale · a · bᵀ. The halves for a mixture have a matrix for each expert.
    """

    a: StoredTensor
    b: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


@dataclass(frozen=True)
class Adapter:
    file: ModelFile
    #: The pairs by the name of the base's tensor.
    pairs: dict[str, Pair]
    #: The tensors that replace the base's before any pair is added, if the adapter has its full `strength`.
    whole: dict[str, StoredTensor] = field(default_factory=dict)
    strength: float = 1.0

    def require_only_pairs(self, purpose: str) -> None:
        if self.whole:
            raise self.file.error(
                f"it changes all of {min(self.whole)}, which a GGUF adapter cannot do, so it cannot be "
                f"{purpose}. Fold it into its base with `nbllm merge`, and go on from that file."
            )


def with_own_head(base: ModelFile, is_wanted: bool) -> ModelFile:
    """Gives a model whose embedding is also its head a second tensor for that."""
    if not is_wanted or HEAD in base.tensors:
        return base
    return replace(base, tensors=base.tensors | {HEAD: base.tensors[EMBEDDING]})


def pair_shapes(name: str, shape: Shape, rank: int) -> tuple[Shape, Shape]:
    *experts, rows, columns = shape
    if name == EMBEDDING:
        return (rows, rank), (columns, rank)
    return (*experts, rank, columns), (*experts, rows, rank)


def _sample(base: ModelFile, names: Iterable[str]) -> Array:
    """Takes a few weights, by which to know the base in any quantization."""
    return np.concatenate([next(base.tensors[name].float_pieces())[0, :64] for name in sorted(names)[:8]])


def _checksum(base: ModelFile) -> int:
    """Hashes the norms' weights, which quantizing leaves as they are and a full fine-tune does not."""
    norms = sorted(name for name in base.tensors if name.endswith("_norm.weight"))
    return zlib.crc32(b"".join(base.tensors[name].floats().tobytes() for name in norms))


def new_adapter_file(
    base: ModelFile,
    halves: Mapping[str, tuple[StoredTensor, ...]],
    alpha: float,
    whole: Mapping[str, StoredTensor] | None = None,
) -> ModelFile:
    writer = gguf.GGUFWriter(None, base.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32(_ALPHA, float(np.float32(alpha)))
    if name := base.get("general.name", str, ""):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, name)
    writer.add_uint32(_VERSION, ADAPTER_VERSION)
    if base.tensors and not whole:
        writer.add_array(_SAMPLE, _sample(base, halves).tolist())
        writer.add_uint32(_CHECKSUM, _checksum(base))
    # With the base's settings, the adapter can be rearranged for PEFT by itself.
    settings = {key: value for key, value in base.metadata.items() if key.startswith(f"{base.architecture}.")}
    tensors = {name + _WHOLE: tensor for name, tensor in (whole or {}).items()}
    for name, (a, b) in halves.items():
        tensors[name + HALVES[0]] = a
        tensors[name + HALVES[1]] = b
    return ModelFile("The new adapter", writer.kv_data[0] | settings, tensors)


def _origin(file: ModelFile) -> str:
    """Identifies an adapter by its recorded origin, or by its values' signs, which any type keeps."""
    if origin := file.get(_ORIGIN, str, ""):
        return origin
    name = min([name for name in file.tensors if name.endswith(HALVES[1])] or file.tensors)
    signs = np.signbit(next(file.tensors[name].float_pieces()))
    return hashlib.sha256(name.encode() + np.packbits(signs).tobytes()).hexdigest()[:16]


def trained_on(file: ModelFile) -> ModelFile:
    """Marks an existing adapter's file, so that what it becomes is known to contain it."""
    origin = gguf.GGUFValue(_origin(file), gguf.GGUFValueType.STRING)
    return replace(file, metadata=file.metadata | {_ORIGIN: origin})


def _merged_origins(model: ModelFile) -> list[str]:
    return model.get(_MERGED, str, "").split()


def with_merged(model: ModelFile, adapters: Sequence[Adapter]) -> ModelFile:
    """Records in a model's metadata that it is to hold these adapters."""
    origins = " ".join([*_merged_origins(model), *(_origin(each.file) for each in adapters)])
    value = gguf.GGUFValue(origins, gguf.GGUFValueType.STRING)
    model = replace(model, metadata=model.metadata | {_MERGED: value})
    return with_rounds(model, rounds_of(*(each.file for each in adapters)))


def _check_kind(file: ModelFile) -> None:
    if file.get("general.type", str, "model") != "adapter":
        raise file.error("this is not an adapter. A whole model goes after -m, and its adapter after --lora.")
    kind = file.get("adapter.type", str)
    if kind != "lora":
        raise file.error(f"it is an adapter of type {kind!r}, and nbllm applies only 'lora'.")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise file.error(
            "it is an activated LoRA, which applies only after certain tokens. nbllm has no such mode."
        )
    if file.get(_VERSION, int, ADAPTER_VERSION) > ADAPTER_VERSION:
        raise file.error("it was written by a later nbllm. Upgrade to use it.")
    file.require_readable_tensors()


@np.errstate(all="ignore")  # damaged weights are named when they are used
def _mismatch(file: ModelFile, base: ModelFile, names: list[str]) -> str | None:
    if file.architecture != base.architecture:
        return f"its architecture is {file.architecture}, not {base.architecture}"
    for name in names:
        if name not in base.tensors or len(base.tensors[name].shape) < 2:
            return f"it changes {name}, and the model has no such matrix"
        shapes = tuple(file.tensors[name + end].shape for end in HALVES)
        shape = base.tensors[name].shape
        if shapes != pair_shapes(name, shape, rank=shapes[1][-1]):
            return f"its halves {list(shapes[0])} and {list(shapes[1])} do not fit {name} {list(shape)}"
    if _SAMPLE in file.metadata:
        theirs = np.array(file.get_list(_SAMPLE, float))
        ours = _sample(base, names).astype(np.float64)
        least_product = _LEAST_SIMILARITY * np.linalg.norm(theirs) * np.linalg.norm(ours)
        if len(theirs) != len(ours) or theirs @ ours < least_product:
            return "the shapes fit, but it was trained on unrelated weights"
    return None


def as_adapter(file: ModelFile, strength: float = 1.0) -> Adapter:
    _check_kind(file)
    alpha = file.get(_ALPHA, float, 0.0)
    pairs = {}
    whole = {}
    for tensor in file.tensors:
        name = tensor[: -len(HALVES[0])]
        if tensor.endswith(_WHOLE):
            whole[tensor.removesuffix(_WHOLE)] = file.tensors[tensor]
        elif tensor.endswith("_norm.weight"):
            log.warning("%s holds %s, which is left unused, as llama.cpp leaves it.", file.name, tensor)
        elif not tensor.endswith(HALVES) or any(name + end not in file.tensors for end in HALVES):
            raise file.error(f"{tensor} is not one half of a lora_a and lora_b pair.")
        elif tensor.endswith(HALVES[0]):
            a = file.tensors[name + HALVES[0]]
            b = file.tensors[name + HALVES[1]]
            rank_axis = -1 if name == EMBEDDING else -2
            if min(len(a.shape), len(b.shape)) < 2 or b.shape[-1] != a.shape[rank_axis]:
                raise file.error(
                    f"the halves {list(a.shape)} and {list(b.shape)} do not fit each other, for {name}."
                )
            scale = alpha / b.shape[-1] if alpha else 1.0
            pairs[name] = Pair(a, b, strength * scale)
    if not pairs and not whole:
        raise file.error("this adapter changes no tensor.")
    return Adapter(file, pairs, whole, strength)


def adapter_for(base: ModelFile, file: ModelFile, strength: float = 1.0) -> Adapter:
    """Checks that the file is an adapter, and that it belongs to this base."""
    adapter = as_adapter(file, strength)
    base = with_own_head(base, HEAD in adapter.whole)
    names = list(adapter.pairs)
    made_for = file.get("general.base_model.0.name", str, "")
    hint = f" It names its base as {made_for!r}." if made_for else ""
    if problem := _mismatch(file, base, names):
        raise file.error(f"this adapter is for another model than {base.name}: {problem}.{hint}")
    if strength > 0 and _merged_origins(base) and _origin(file) in _merged_origins(base):
        raise file.error(
            f"{base.name} already has this adapter merged in, or an earlier or later round of it, so that "
            "tuning would apply twice. Give the base that the adapter was trained on with -m."
        )
    for name in names:
        if name in (POSITIONS, PER_LAYER_EMBEDDING, PER_LAYER_PROJECTION) or name.endswith(_TAKE_NO_ADAPTER):
            raise file.error(f"it changes {name}, to which llama.cpp applies no adapter.")
    if EMBEDDING in names and HEAD not in base.tensors:
        raise file.error(
            f"it changes {EMBEDDING}, which is also this model's head. llama.cpp cannot run that."
        )
    if _CHECKSUM in file.metadata and file.get(_CHECKSUM, int) != _checksum(base):
        log.warning(
            "%s was trained on a relative of %s, not on that very model.%s", file.name, base.name, hint
        )
    return adapter
