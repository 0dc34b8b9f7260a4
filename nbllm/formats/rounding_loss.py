"""Measures, weight by weight, what storing a tuned model in a narrow type does to the tuning."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import DType
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

log = logging.getLogger(__name__)

WORTH_A_WARNING, MOST = 0.2, 0.5


@dataclass(frozen=True)
class RoundingLoss:
    """With the tuning Δ = tuned − base and the error e = written − tuned."""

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
        """Each triple is a tensor as it is in the base, as it was tuned, and as it is written."""
        squared_tuning = undone = squared_error = 0.0
        for triple in triples:
            pieces = (each.float_pieces() for each in triple)
            for before, after, rounded in zip(*pieces, strict=True):
                tuning, error = after - before, rounded - after
                squared_tuning += float(np.square(tuning).sum())
                undone -= float((error * tuning).sum())
                squared_error += float(np.square(error).sum())
        if not squared_tuning:
            return cls()
        return cls(max(0.0, undone / squared_tuning), math.sqrt(squared_error / squared_tuning))

    @property
    def loses_tuning(self) -> bool:
        return self.tuning_lost > WORTH_A_WARNING

    def warn(self, way_out: str) -> None:
        """For rounding to the nearest only. Error feedback keeps the outputs while it undoes most changes."""
        if self.loses_tuning:
            loses = "loses most" if self.tuning_lost > MOST else "may lose some"
            undone = f"rounding undid {self.tuning_lost:.0%} of the change to the weights"
            log.warning("The file %s of the tuning: %s. %s", loses, undone, way_out)
