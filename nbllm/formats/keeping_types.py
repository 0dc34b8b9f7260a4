"""Chooses the smallest tensor types that keep a tuning when its weights are rounded to the nearest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import gguf
import numpy as np

from nbllm.dtypes import DType, byte_size, dtype_named
from nbllm.formats.file_types import labelled, nearest_writable, shares_by_type, takes_only_float32
from nbllm.formats.model_file import ModelFile
from nbllm.formats.rounding_loss import RoundingLoss
from nbllm.formats.stored_tensor import NotFiniteTensorError, StoredTensor

#: Rounding may undo this share of the tuning. It is measured on a sample, so it is far from the warning.
MOST_LOST = 0.05
#: On another grid, every weight is rounded a second time. With about two bits more, that adds a sixteenth
#: to the squared error that the base has already.
_MORE_BITS = 1.9
_WIDER_TYPES = (DType.Q4_K, DType.Q5_K, DType.Q6_K, DType.Q8_0, DType.F16)
_FLOATS = (DType.BF16, DType.F16, DType.F32)
_FILE_TYPE_NAMES = {DType.Q3_K: "q3_k_m", DType.Q4_K: "q4_k_m", DType.Q5_K: "q5_k_m"}


def _bits(dtype: DType) -> float:
    return byte_size((256,), dtype) / 32


def _choices(name: str, own: DType, tuned: StoredTensor, may_quantize: bool) -> list[DType]:
    """The types to try, the smallest first. The last is that of the tuned values, which loses nothing."""
    if takes_only_float32(name, tuned.shape):
        return [DType.F32]
    if own in _FLOATS:  # F16 has the size of BF16, and steps that are an eighth as wide
        types = list(_FLOATS[_FLOATS.index(own) :])
    elif may_quantize:
        fitting = [each for each in _WIDER_TYPES if tuned.shape[-1] % gguf.GGML_QUANT_SIZES[each][0] == 0]
        types = [nearest_writable(own), *(x for x in fitting if _bits(x) >= _bits(own) + _MORE_BITS)]
    else:
        types = [DType.F16]
    return [*(each for each in types if _bits(each) < _bits(tuned.dtype)), tuned.dtype]


def _first_change(base: StoredTensor, tuned: StoredTensor) -> tuple[StoredTensor, StoredTensor] | None:
    """The first piece that differs, before and after. Rounding whole tensors to each type would be slow."""
    for before, after in zip(base.float_pieces(), tuned.float_pieces(), strict=True):
        if (before != after).any():
            return StoredTensor.of(before), StoredTensor.of(after)
    return None


def _keeps_tuning(
    base: ModelFile, tuned: Mapping[str, StoredTensor], types: Mapping[str, DType], names: Sequence[str]
) -> bool:
    samples = ((name, _first_change(base.tensors[name], tuned[name])) for name in names)
    triples = ((*pair, pair[1].as_type(types[name])) for name, pair in samples if pair)
    try:
        with np.errstate(all="ignore"):  # a weight may be beyond the range of a type
            loss = RoundingLoss.of_tensors(triples)
    except NotFiniteTensorError:
        return False
    return loss.tuning_lost <= MOST_LOST and math.isfinite(loss.rounding_error)


def _commonest_type(model: ModelFile) -> DType:
    return dtype_named(next(iter(shares_by_type(model.tensors))))


def with_tuning_kept(
    base: ModelFile, tuned: Mapping[str, StoredTensor], may_quantize: bool = True, has_changed: bool = True
) -> ModelFile:
    """The model with the tuned tensors in their own types, or in the next wider ones that keep the tuning.

    No values are read unless `has_changed`.
    """
    choices = {name: _choices(name, base.tensors[name].dtype, x, may_quantize) for name, x in tuned.items()}
    for level in itertools.count():
        types = {name: each[min(level, len(each) - 1)] for name, each in choices.items()}
        rounded = [name for name, dtype in types.items() if dtype is not tuned[name].dtype]
        if not has_changed or _keeps_tuning(base, tuned, types, rounded):
            break
    typed = {name: tensor.as_type(types[name]) for name, tensor in tuned.items()}
    result = replace(base, tensors=base.tensors | typed)
    commonest = _commonest_type(result)
    is_same_mix = result.is_quantized and commonest is _commonest_type(base)
    if is_same_mix or commonest not in types.values():  # the base's general.file_type still holds
        return result
    return labelled(result, _FILE_TYPE_NAMES.get(commonest, commonest.name.lower()))
