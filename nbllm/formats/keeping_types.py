"""Chooses the smallest tensor types that keep a tuning when its weights are rounded to the nearest."""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import gguf
import numpy as np

from nbllm.dtypes import DType, byte_size
from nbllm.formats.file_types import takes_only_float32, with_retyped
from nbllm.formats.grid import LAYOUTS
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import NotFiniteTensorError, StoredTensor

log = logging.getLogger(__name__)

WORTH_A_WARNING = 0.2
MOST = 0.5


@dataclass(frozen=True)
class RoundingLoss:
    """The damage that a narrow type does to a tuning, measured weight by weight.

    The tuning is Δ = tuned − base, and the error is e = written − tuned.
    """

    #: −e·Δ / Δ·Δ: 1 where every weight snaps back to the base's value, and 0 for an unrelated error.
    tuning_lost: float = 0.0
    #: |e| / |Δ|.
    rounding_error: float = 0.0

    @classmethod
    def of(cls, base: ModelFile, tuned: Mapping[str, StoredTensor], written: ModelFile) -> "RoundingLoss":
        if all(written.tensors[name].dtype in (DType.F32, tensor.dtype) for name, tensor in tuned.items()):
            return cls()
        return cls.of_tensors((base.tensors[name], x, written.tensors[name]) for name, x in tuned.items())

    @classmethod
    def of_tensors(cls, triples: Iterable[tuple[StoredTensor, StoredTensor, StoredTensor]]) -> "RoundingLoss":
        """Measures the loss from triples of a tensor in the base, as tuned, and as written."""
        squared_tuning = 0.0
        undone = 0.0
        squared_error = 0.0
        for triple in triples:
            pieces = (each.float_pieces() for each in triple)
            for before, after, rounded in zip(*pieces, strict=True):
                tuning = after - before
                error = rounded - after
                squared_tuning += float(np.square(tuning).sum())
                undone -= float((error * tuning).sum())
                squared_error += float(np.square(error).sum())
        if not squared_tuning:
            return cls()
        return cls(max(0.0, undone / squared_tuning), math.sqrt(squared_error / squared_tuning))

    @property
    def loses_tuning(self) -> bool:
        return self.tuning_lost > WORTH_A_WARNING

    def warn(self, suggestion: str) -> None:
        """Warns if rounding to the nearest has undone much of the tuning.

        The measure says nothing of error feedback, which keeps the outputs while it undoes most changes.
        """
        if self.loses_tuning:
            loses = "loses most" if self.tuning_lost > MOST else "may lose some"
            undone = f"rounding undid {self.tuning_lost:.0%} of the change to the weights"
            log.warning("The file %s of the tuning: %s. %s", loses, undone, suggestion)


#: Rounding may undo this share of the tuning. It is measured on a sample, so it is far from the warning.
MOST_LOST = 0.05
#: On another grid, every weight is rounded a second time. With about two bits more, that adds a sixteenth
#: to the squared error that the base has already.
_MORE_BITS = 1.9
_WIDER_TYPES = (DType.Q4_K, DType.Q5_K, DType.Q6_K, DType.Q8_0, DType.F16)
_FLOATS = (DType.BF16, DType.F16, DType.F32)


def _bits(dtype: DType) -> float:
    return byte_size((256,), dtype) / 32


def _choices(name: str, own: DType, tuned: StoredTensor, may_quantize: bool) -> list[DType]:
    """Lists the types to try, the smallest first. The last is the tuned values' own, which loses nothing."""
    if takes_only_float32(name, tuned.shape):
        return [DType.F32]
    if own in _FLOATS:  # F16 has the size of BF16, and steps that are an eighth as wide
        types = list(_FLOATS[_FLOATS.index(own) :])
    elif may_quantize:
        fitting = [each for each in _WIDER_TYPES if tuned.shape[-1] % gguf.GGML_QUANT_SIZES[each][0] == 0]
        wider = [each for each in fitting if _bits(each) >= _bits(own) + _MORE_BITS]
        types = [own, *wider] if own in LAYOUTS else wider
    else:
        types = [DType.F16]
    return [*(each for each in types if _bits(each) < _bits(tuned.dtype)), tuned.dtype]


def _first_change(base: StoredTensor, tuned: StoredTensor) -> tuple[StoredTensor, StoredTensor] | None:
    """Returns the first piece that differs, before and after, as rounding whole tensors would be slow."""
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


def with_tuning_kept(
    base: ModelFile, tuned: Mapping[str, StoredTensor], may_quantize: bool = True, has_changed: bool = True
) -> ModelFile:
    """Puts tuned tensors into a model in their own types, or in the next wider that keep the tuning.

    No values are read unless `has_changed`.
    """
    choices = {name: _choices(name, base.tensors[name].dtype, x, may_quantize) for name, x in tuned.items()}
    for level in itertools.count():
        types = {name: each[min(level, len(each) - 1)] for name, each in choices.items()}
        rounded = [name for name, dtype in types.items() if dtype is not tuned[name].dtype]
        if not has_changed or _keeps_tuning(base, tuned, types, rounded):
            break
    typed = {name: tensor.as_type(types[name]) for name, tensor in tuned.items()}
    return with_retyped(base, typed)
