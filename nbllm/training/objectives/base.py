"""What a step asks of an objective.

The gradient is that of Σ loss · weight over a step's tokens. So an objective that is any function of the
tokens' losses needs no kernel of its own: it scores a batch, and gives its derivatives as the weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from nbllm.dtypes import Array
from nbllm.evaluation.scoring import SCORE, Score, TokenLosses
from nbllm.graph.graph import Graph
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

    def score(self, batch: Batch) -> tuple[Array, Array]:
        """Each target's cross-entropy, and whether it was the top choice."""
        return self.cross_entropy.run(self.program, SCORE, batch)


class Objective(ABC):
    def __init__(self, data: TrainingData, settings: FinetuneSettings) -> None:
        self.data, self.settings = data, settings
        #: Any more that `build` wants in the program, such as a `Decoder`'s.
        self.graphs: dict[str, Graph] = {}

    def build(self, cross_entropy: TokenLosses) -> TokenLosses:
        """Each token's loss. Another than the cross-entropy is built on the same body."""
        return cross_entropy

    def held_out(self, cross_entropy: TokenLosses) -> TokenLosses:
        """What scores the held-out data. If it has figures, the run is judged by the last of them."""
        return cross_entropy

    @abstractmethod
    def batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        """This rank's share of the step that follows `done` others."""

    @abstractmethod
    def weights(self, done: int, batch: Batch, runner: Runner) -> Array:
        """For each of the batch's targets, the derivative of the step's loss by that token's."""

    def loss(self, score: Score) -> float:
        """The step's loss, once all its batches have run. `score` sums up their tokens' losses."""
        return score.loss
