"""A file type, such as q4_k_m, says which type each tensor has. The mixes are those of llama-quantize."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import gguf
from gguf import GGUFValue, GGUFValueType

from nbllm.dtypes import FLOAT_TYPES, DType, dtype_named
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
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

_FILE_TYPE = "general.file_type"
#: For rows that blocks of 256 do not divide. Rows that blocks of 32 do not divide either become F16.
_FALLBACKS = {DType.Q4_K: DType.Q5_0, DType.Q5_K: DType.Q5_1, DType.Q6_K: DType.Q8_0}


def _mixed_type(model: ModelFile, name: str, file_type: str, usual: DType) -> DType:
    """The head gets more bits. So do some tensors in the first and last eighth, and every third between."""
    is_falcon, block = model.architecture == "falcon", block_of(name)
    if name in ((HEAD,) if HEAD in model.tensors else (EMBEDDING, PER_LAYER_EMBEDDING)):
        return DType.Q8_0 if is_falcon or usual is DType.Q8_0 else DType.Q6_K
    if block is None:
        return usual
    kind, blocks = name.split(".")[2], model.get(f"{model.architecture}.block_count", int)
    if model.get(f"{model.architecture}.expert_count", int, 0) == 8:  # attention is a small part of Mixtral
        if kind in ("attn_k", "attn_v", "attn_qkv"):
            return DType.Q8_0
        if kind == "attn_output" and usual is DType.Q4_K:
            return DType.Q5_K
    if kind == "attn_v":  # not every block need have one
        with_values = (x for x in model.tensors if x.endswith((".attn_v.weight", ".attn_qkv.weight")))
        having = [block_of(x) or 0 for x in with_values]
        block, blocks = sum(each < block for each in having), len(having)
    is_sensitive = not blocks // 8 <= block < 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
    if is_falcon and kind == "ffn_down" and usual is DType.Q4_K and block >= blocks // 16:
        return DType.Q5_K if is_sensitive else usual
    is_mixed = file_type.endswith("_m") and kind in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
    return DType.Q6_K if is_mixed and is_sensitive else usual


def _tensor_type(model: ModelFile, name: str, file_type: str) -> DType:
    shape, dtype = model.tensors[name].shape, dtype_named(file_type.removesuffix("_m"))
    if stays_float32(name, shape) or name.endswith((POSITIONS, ROUTER)):
        return DType.F32
    if dtype in FLOAT_TYPES:
        return dtype
    if name == PER_LAYER_PROJECTION:
        return model.tensors[name].dtype
    dtype = _mixed_type(model, name, file_type, dtype)
    if shape[-1] % 256:
        dtype = _FALLBACKS.get(dtype, dtype)
    return DType.F16 if shape[-1] % 32 else dtype


def _labelled(model: ModelFile, file_type: str) -> ModelFile:
    number = gguf.LlamaFileType["ALL_F32" if file_type == "f32" else f"MOSTLY_{file_type.upper()}"]
    keys = {_FILE_TYPE: int(number)}
    if model.is_quantized:
        keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    typed = {key: GGUFValue(value, GGUFValueType.UINT32) for key, value in keys.items()}
    return replace(model, metadata=model.metadata | typed)


def _elements(tensors: Mapping[str, StoredTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values())


def with_tensors(model: ModelFile, changed: Mapping[str, StoredTensor], file_type: str) -> ModelFile:
    """The model with the changed tensors in `file_type`. The others keep their bytes.

    general.file_type names the type that most of the result has.
    """
    typed = {name: tensor.as_type(_tensor_type(model, name, file_type)) for name, tensor in changed.items()}
    result = replace(model, tensors=model.tensors | typed)
    is_most = 2 * _elements(changed) >= _elements(model.tensors)
    return _labelled(result, file_type) if is_most else result


def as_file_type(model: ModelFile, file_type: str) -> ModelFile:
    return with_tensors(model, model.tensors, file_type)


def note_larger_tensors(model: ModelFile, file_type: str) -> None:
    """Someone who asks for a small type may expect it of the unchanged tensors too."""
    converted = as_file_type(model, file_type).tensors
    saving = sum(max(0, tensor.nbytes - converted[name].nbytes) for name, tensor in model.tensors.items())
    if saving:
        log.info(
            "Unchanged tensors keep their type. `nbllm convert --type %s` would save another %s.",
            file_type,
            format_bytes(saving),
        )
