"""A file type, such as q4_k_m, says which type each tensor has. The mixes are those of llama-quantize."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType

from nbllm.dtypes import FLOAT_TYPES, DType, Shape, byte_size, dtype_named
from nbllm.errors import NbllmError
from nbllm.formats.grid import LAYOUTS
from nbllm.formats.model_file import (
    EMBEDDING,
    HEAD,
    PER_LAYER_EMBEDDING,
    PER_LAYER_PROJECTION,
    POSITIONS,
    ROUTER,
    ModelFile,
    block_of,
    stays_float32,
)
from nbllm.formats.stored_tensor import StoredTensor, element_count
from nbllm.settings.writing import SAME
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

_FILE_TYPE = "general.file_type"
#: The types for rows that blocks of 256 do not divide. Rows that 32 does not divide either become F16.
_FALLBACKS = {
    DType.Q2_K: DType.Q4_0,
    DType.Q3_K: DType.Q4_0,
    DType.IQ4_XS: DType.IQ4_NL,
    DType.Q4_K: DType.Q5_0,
    DType.Q5_K: DType.Q5_1,
    DType.Q6_K: DType.Q8_0,
}
#: The file types that are not named as their commonest tensors are.
_MIXES = {DType.Q3_K: "q3_k_m", DType.Q4_K: "q4_k_m", DType.Q5_K: "q5_k_m", DType.MXFP4: "mxfp4_moe"}
_VALUES = ("attn_v", "attn_qkv", "attn_qkv_gate")
_VALUE_WEIGHTS = tuple(f".{kind}.weight" for kind in _VALUES)


def _is_sensitive(block: int, blocks: int) -> bool:
    """Tells whether a block gets more bits: the first and last eighth do, and every third between."""
    return not blocks // 8 <= block < 7 * blocks // 8 or (block - blocks // 8) % 3 == 2


def _of_first_block(model: ModelFile, setting: str) -> Any:
    """Reads a setting that may have an entry for each block. A missing one is 0."""
    key = f"{model.architecture}.{setting}"
    return np.ravel(model.metadata[key].value)[0] if key in model.metadata else 0


def _values_type(model: ModelFile, block: int, file_type: str) -> DType | None:
    """Chooses the type of a block's value matrix, counting only the blocks that have one."""
    having = [block_of(x) or 0 for x in model.tensors if x.endswith(_VALUE_WEIGHTS)]
    place = sum(each < block for each in having)
    heads = _of_first_block(model, "attention.head_count")
    kv_heads = _of_first_block(model, "attention.head_count_kv")
    is_small = kv_heads and heads // kv_heads >= 4  # so more bits cost little
    if file_type == "q2_k":
        return DType.Q4_K if is_small else DType.Q3_K
    if file_type == "q3_k_m":
        return DType.Q5_K if place < 2 else DType.Q4_K
    if file_type.startswith("iq4"):
        return DType.Q5_K if is_small else None
    return DType.Q6_K if file_type.endswith("_m") and _is_sensitive(place, len(having)) else None


def _down_type(model: ModelFile, block: int, file_type: str, is_calibrated: bool) -> DType | None:
    blocks = model.get(f"{model.architecture}.block_count", int)
    is_falcon = model.architecture == "falcon"
    if file_type == "q2_k":
        return DType.Q3_K
    if file_type == "q3_k_m":
        if block < blocks // 16:
            return DType.Q5_K
        return DType.Q4_K if not is_falcon or _is_sensitive(block, blocks) else None
    if file_type == "q4_k_m" and is_falcon:
        if block < blocks // 16:
            return DType.Q6_K
        return DType.Q5_K if _is_sensitive(block, blocks) else None
    if file_type.endswith("_m"):
        return DType.Q6_K if _is_sensitive(block, blocks) else None
    if block >= blocks // 8:
        return None
    if is_calibrated:
        return {"q4_0": DType.Q4_1, "q5_0": DType.Q5_1}.get(file_type)
    return DType.Q5_K if file_type.startswith("iq4") else None


def _wider_type(model: ModelFile, name: str, file_type: str, is_calibrated: bool) -> DType | None:
    """Returns the type of a tensor that gets more bits than most, or None for any other."""
    is_falcon = model.architecture == "falcon"
    block = block_of(name)
    head_names = (HEAD,) if HEAD in model.tensors else (EMBEDDING, PER_LAYER_EMBEDDING)
    if name in head_names:
        return DType.Q8_0 if is_falcon or file_type == "q8_0" else DType.Q6_K
    if block is None:
        return None
    kind = name.split(".")[2]
    if model.get(f"{model.architecture}.expert_count", int, 0) == 8:  # attention is a small part of Mixtral
        if kind in ("attn_k", *_VALUES):
            return DType.Q8_0
        if kind == "attn_output" and file_type in ("q2_k", "q3_k_m", "q4_k_m", "iq4_nl", "iq4_xs"):
            return DType.Q5_K
    if kind in _VALUES:
        return _values_type(model, block, file_type)
    if kind.startswith("ffn_down"):
        return _down_type(model, block, file_type, is_calibrated)
    if kind == "attn_output" and not is_falcon:
        return {"q2_k": DType.Q3_K, "q3_k_m": DType.Q4_K}.get(file_type)
    return None


def takes_only_float32(name: str, shape: Shape) -> bool:
    return stays_float32(name, shape) or name.endswith((POSITIONS, ROUTER))


def _tensor_type(model: ModelFile, name: str, file_type: str, is_calibrated: bool) -> DType:
    if file_type == SAME:
        return nearest_writable(model.tensors[name].dtype)
    shape = model.tensors[name].shape
    dtype = dtype_named(file_type.removesuffix("_m"))
    if takes_only_float32(name, shape):
        return DType.F32
    if dtype in FLOAT_TYPES:
        return dtype
    if name == PER_LAYER_PROJECTION or "altup_" in name or ".laurel_" in name:
        return model.tensors[name].dtype
    dtype = _wider_type(model, name, file_type, is_calibrated) or dtype
    if shape[-1] % 256:
        dtype = _FALLBACKS.get(dtype, dtype)
    return DType.F16 if shape[-1] % 32 else dtype


def nearest_writable(dtype: DType) -> DType:
    """Returns a type itself, or the smallest that nbllm writes with at least its bits and its rows."""
    if dtype in FLOAT_TYPES or dtype in LAYOUTS:
        return dtype
    block = gguf.GGML_QUANT_SIZES[dtype][0]
    size = byte_size((256,), dtype)
    fitting = [each for each in LAYOUTS if block % gguf.GGML_QUANT_SIZES[each][0] == 0]
    wide_enough = [each for each in fitting if byte_size((256,), each) >= size]
    return min(wide_enough, key=lambda each: byte_size((256,), each), default=DType.F16)


def labelled(model: ModelFile, file_type: str) -> ModelFile:
    """Sets general.file_type, and the quantization version if the model is quantized."""
    number = gguf.LlamaFileType["ALL_F32" if file_type == "f32" else f"MOSTLY_{file_type.upper()}"]
    keys = {_FILE_TYPE: int(number)}
    if model.is_quantized:
        keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    typed = {key: GGUFValue(value, GGUFValueType.UINT32) for key, value in keys.items()}
    return replace(model, metadata=model.metadata | typed)


def _commonest_type(model: ModelFile) -> DType:
    return dtype_named(next(iter(shares_by_type(model.tensors))))


def with_retyped(base: ModelFile, typed: Mapping[str, StoredTensor]) -> ModelFile:
    """Puts tensors into a model, and renames its file type if their types have made the name untrue."""
    result = replace(base, tensors=base.tensors | dict(typed))
    commonest = _commonest_type(result)
    is_same_mix = result.is_quantized and commonest is _commonest_type(base)
    if is_same_mix or all(tensor.dtype is not commonest for tensor in typed.values()):
        return result
    return labelled(result, _MIXES.get(commonest, commonest.name.lower()))


def with_tensors(
    model: ModelFile, changed: Mapping[str, StoredTensor], file_type: str, is_calibrated: bool = False
) -> ModelFile:
    """Puts changed tensors into a model in `file_type`, rounded to the nearest. Others keep their bytes.

    general.file_type names the type that most of the result has. `is_calibrated` asks for the mix that
    llama-quantize makes when it has an importance matrix.
    """
    typed = {
        name: tensor.as_type(_tensor_type(model, name, file_type, is_calibrated))
        for name, tensor in changed.items()
    }
    if file_type == SAME:
        keeps_types = all(tensor.dtype is model.tensors[name].dtype for name, tensor in typed.items())
        return replace(model, tensors=model.tensors | typed) if keeps_types else with_retyped(model, typed)
    result = replace(model, tensors=model.tensors | typed)
    is_most = 2 * element_count(changed.values()) >= element_count(model.tensors.values())
    return labelled(result, file_type) if is_most else result


def as_file_type(model: ModelFile, file_type: str, is_calibrated: bool = False) -> ModelFile:
    return with_tensors(model, model.tensors, file_type, is_calibrated)


def with_own_types(model: ModelFile) -> ModelFile:
    """Keeps every tensor's bytes, but for the few that llama.cpp takes only as float32."""
    widened = {
        name: tensor.as_type(DType.F32)
        for name, tensor in model.tensors.items()
        if stays_float32(name, tensor.shape)
    }
    return replace(model, tensors=model.tensors | widened)


def file_type_of(model: ModelFile) -> str:
    """Returns the file type that a model names, or else the type of most of its weights."""
    with suppress(NbllmError, ValueError):
        return gguf.LlamaFileType(model.get(_FILE_TYPE, int)).name.partition("_")[2].lower()
    return next(iter(shares_by_type(model.tensors))).lower()


def shares_by_type(tensors: Mapping[str, StoredTensor]) -> dict[str, float]:
    """Returns each type's share of the weights, the largest first."""
    counts = Counter[str]()
    for tensor in tensors.values():
        counts[tensor.dtype.name] += math.prod(tensor.shape)
    return {name: count / counts.total() for name, count in counts.most_common()}


def note_larger_tensors(model: ModelFile, file_type: str) -> None:
    """Says what converting the unchanged tensors too would save, as a user may have expected that."""
    converted = as_file_type(model, file_type).tensors
    saving = sum(max(0, tensor.nbytes - converted[name].nbytes) for name, tensor in model.tensors.items())
    if saving:
        log.info(
            "Unchanged tensors keep their type. `nbllm convert --type %s` would save another %s.",
            file_type,
            format_bytes(saving),
        )


def note_requantizing(model: ModelFile, converted: ModelFile) -> None:
    changes = ((model.tensors[name].dtype, tensor.dtype) for name, tensor in converted.tensors.items())
    if any(old is not new and old not in FLOAT_TYPES and new not in FLOAT_TYPES for old, new in changes):
        log.warning("%s is quantized already. Quantizing the original would lose less.", model.name)
