"""Matrices that llama.cpp's converter may stack into one tensor, and that transformers has apart."""

import itertools
from collections.abc import Mapping

import numpy as np

from nbllm.dtypes import DType, Shape
from nbllm.formats.model_file import ModelFile, block_of
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.hf.settings import counterpart_of
from nbllm.models.hyperparameters import KV_HEADS, Hyperparameters


def _heights(size: Hyperparameters, block: int, kind: str, rows: int) -> dict[str, int]:
    tensors = size.model.tensors
    if kind == "ssm_beta_alpha":
        return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
    if kind == "attn_qkv_gate":
        gate = size.count("ssm.inner_size")
        return {"attn_qkv": rows - gate, "attn_gate": gate}
    is_attention = kind == "attn_qkv" and f"blk.{block}.attn_output.weight" in tensors
    if is_attention and "attn_q" in counterpart_of(size).block_modules:
        norm = tensors.get(f"blk.{block}.attn_k_norm.weight")  # in Gemma 4 the heads differ by block
        kv_heads = size.by_layer(KV_HEADS, least=0)[block] if size.is_list(KV_HEADS) else size.kv_heads
        keys = kv_heads * (norm.shape[0] if norm else size.head_size)
        return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}
    return {}


def parts_of_stack(size: Hyperparameters, name: str, rows: int) -> dict[str, slice]:
    """Returns the name and the rows of each part. A tensor that is no stack is its own one part."""
    block = block_of(name)
    words = name.split(".")
    heights = _heights(size, block, words[2], rows) if block is not None and len(words) == 4 else {}
    spans = itertools.pairwise([0, *itertools.accumulate(heights.values())])
    parts = {}
    for kind, (start, stop) in zip(heights, spans, strict=True):
        parts[f"blk.{block}.{kind}.{words[-1]}"] = slice(start, stop)
    return parts or {name: slice(None)}


def _rows_of(tensor: StoredTensor, rows: slice) -> StoredTensor:
    if rows == slice(None):
        return tensor
    return StoredTensor((rows.stop - rows.start, *tensor.shape[1:]), DType.F32, lambda: tensor.floats()[rows])


def unstacked(size: Hyperparameters) -> dict[str, StoredTensor]:
    """Returns all the model's tensors, with each stack taken apart."""
    return {
        part: _rows_of(tensor, rows)
        for name, tensor in size.model.tensors.items()
        for part, rows in parts_of_stack(size, name, tensor.shape[0]).items()
    }


Halves = tuple[StoredTensor, StoredTensor]


def restacked(base: ModelFile, pairs: Mapping[str, Halves]) -> dict[str, Halves]:
    """Joins an adapter's pairs for the parts of a stack into one of the summed rank. B holds any scale."""
    size = Hyperparameters(base)
    result = dict(pairs)
    for name, tensor in base.tensors.items():
        parts = {x: rows for x, rows in parts_of_stack(size, name, tensor.shape[0]).items() if x in pairs}
        if not parts or name in parts:
            continue
        firsts = []
        seconds = []
        for part, rows in parts.items():
            a, b = result.pop(part)
            firsts.append(a.floats())
            seconds.append(np.zeros((tensor.shape[0], b.shape[-1]), np.float32))
            seconds[-1][rows] = b.floats()
        result[name] = StoredTensor.of(np.vstack(firsts)), StoredTensor.of(np.hstack(seconds))
    return result


def _stack_of(parts: list[StoredTensor], shape: Shape) -> StoredTensor:
    return StoredTensor(shape, DType.F32, lambda: np.concatenate([part.floats() for part in parts]))


def with_parts(base: ModelFile, changed: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Puts each changed part of a stack back among the base's other parts."""
    size = Hyperparameters(base)
    result = dict(changed)
    for name, tensor in base.tensors.items():
        parts = parts_of_stack(size, name, tensor.shape[0])
        if name not in parts and parts.keys() & changed.keys():
            joined = [result.pop(x) if x in changed else _rows_of(tensor, rows) for x, rows in parts.items()]
            result[name] = _stack_of(joined, tensor.shape)
    return result
