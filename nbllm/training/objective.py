"""What a step asks of a method: its batches, and the weights of their tokens.

The gradient is that of Σ loss · weight over a step's tokens. So an objective that is any function of the
tokens' losses needs no kernel of its own: it reads the losses, and gives its derivatives as the weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Tensor
from nbllm.inference.scoring import SCORE, Score, TokenLosses
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Batch
from nbllm.training.data import TrainingData


@dataclass(frozen=True)
class Runner:
    """The model that is being trained, with its weights as they are now."""

    program: Program
    cross_entropy: TokenLosses
    #: What a `Batch` for this model is made with.
    rows: int
    sharing_limit: int

    def score(self, batch: Batch, graph: str = SCORE) -> tuple[Array, Array]:
        """Each target's cross-entropy, and whether it was the top choice."""
        return self.cross_entropy.run(self.program, graph, batch)

    def losses(self, batch: Batch) -> Array:
        """Each target's cross-entropy in the forward pass that has just run."""
        return self.program.read(self.cross_entropy.losses)[: batch.count].astype(np.float64)


class Objective(ABC):
    #: `weights` is called after the step's own forward pass, and can have its losses for nothing.
    reads_losses = False
    #: The number of batches in a step is not known beforehand, and may be 0.
    varies_in_size = False

    def __init__(self, data: TrainingData, settings: FinetuneSettings) -> None:
        self.data = data
        self.settings = settings
        #: Any more graphs that `build` wants in the program, such as a `Decoder`'s.
        self.graphs: dict[str, Graph] = {}
        self.at_head: list[Tensor] = []

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        """Each token's loss. Another than the cross-entropy is built on the same body."""
        return cross_entropy

    def held_out(self, cross_entropy: TokenLosses) -> TokenLosses:
        """What scores the held-out data. If it has figures, the run is judged by the last of them."""
        return cross_entropy

    @abstractmethod
    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        """Gives this rank's share of the step that follows `done` others."""

    @abstractmethod
    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        """Gives the derivative of the step's loss by the loss of each of the batch's targets."""

    def observe(self, done: int, batch: Batch, runner: Runner) -> None:
        """Hears of each of a step's batches once it has run."""
        return

    def loss(self, score: Score) -> float:
        """The step's loss, once all its batches have run. `score` sums up their tokens' losses."""
        return score.loss

    def figures(self) -> Mapping[str, float]:
        """What else the log is to say of that step. Every rank asks."""
        return {}

    def other_runs(self, batches: int) -> Mapping[str, float]:
        """About how often a step of so many batches runs each of `graphs`, for the estimate of its time."""
        return {}
