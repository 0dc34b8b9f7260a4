"""Supervised fine-tuning: the mean loss over a step's targets."""

from collections.abc import Iterator

import numpy as np

from nbllm.dtypes import Array
from nbllm.text.batches import Batch
from nbllm.training.objectives.base import Objective, Runner


class CrossEntropy(Objective):
    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        own = self.data.own_windows(done)
        for batch, _ in self.data.training.batches(own, runner.rows, runner.sharing_limit):
            yield batch

    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        """One divisor for the whole step, so that its division into micro-batches and ranks cannot matter."""
        targets = self.data.training.targets[self.data.windows_of_step(done)].sum()
        return np.full(batch.count, 1 / targets)
