"""Measures what storing tuned weights in a narrow type does to the tuning."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from nbllm.dtypes import Array, DType, to_float32
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor, encode

log = logging.getLogger(__name__)

WORTH_A_WARNING = 0.1


class RoundingLoss:
    """With the tuning Δ = tuned − base and the error e = written − tuned, summed while a file is written."""

    def __init__(self) -> None:
        self._tuning = self._undone = self._error = 0.0

    @property
    def tuning_lost(self) -> float:
        """−e·Δ / Δ·Δ: 1 where every weight snaps back to the base's value, and 0 for an unrelated error."""
        return max(0.0, self._undone / self._tuning) if self._tuning else 0.0

    @property
    def rounding_error(self) -> float:
        """|e| / |Δ|."""
        return math.sqrt(self._error / self._tuning) if self._tuning else 0.0

    def watching(self, output: ModelFile, base: ModelFile, tuned: Mapping[str, StoredTensor]) -> ModelFile:
        """`output`, whose tensors are `tuned` in other types, measuring as it is written."""
        if all(output.tensors[name].dtype in (DType.F32, tensor.dtype) for name, tensor in tuned.items()):
            return output
        watched = {
            name: self._watch(base.tensors[name], tensor, output.tensors[name].dtype)
            for name, tensor in tuned.items()
        }
        return replace(output, tensors=output.tensors | watched)

    def _watch(self, base: StoredTensor, tuned: StoredTensor, dtype: DType) -> StoredTensor:
        def stream() -> Iterator[Array]:
            for before, after in zip(base.float_pieces(), tuned.float_pieces(), strict=True):
                written = encode(after, dtype)
                yield written  # first, so that the writer refuses what is not finite
                tuning, error = after - before, to_float32(written, dtype) - after
                self._tuning += float(np.square(tuning).sum())
                self._undone -= float((error * tuning).sum())
                self._error += float(np.square(error).sum())

        return StoredTensor.streamed(tuned.shape, dtype, stream)

    def report(self, way_out: str) -> None:
        if self.rounding_error:
            message = (
                f"Rounding lost {self.tuning_lost:.1%} of the tuning, "
                f"and added noise of {self.rounding_error:.2g} times its size."
            )
            if self.tuning_lost > WORTH_A_WARNING:
                log.warning("%s %s", message, way_out)
            else:
                log.info("%s", message)
