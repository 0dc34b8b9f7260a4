"""What a step asks of an optimizer, and the common kind whose update is one op for each weight."""

import math
import pkgutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array, DType
from nbllm.graph import updates
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import OPTIMIZERS
from nbllm.training.optimizers.schedule import Schedule

#: The graphs that sum the gradient's squares, and that run the updates after the backward pass.
NORM = "norm"
UPDATE = "update"
#: With "elements", each of several ranks can update a part of every weight. With "tensors", an update needs
#: its weight's whole gradient. With "none", the optimizer runs in one process.
type Sharding = Literal["elements", "tensors", "none"]


class Move(NamedTuple):
    #: Before any clipping.
    gradient_norm: float
    learning_rate: float


class OptimizerStoppedError(Exception):
    """The optimizer can take no further step. The argument is the run's status."""


class Optimizer(ABC):
    sharding: Sharding = "none"
    #: A step goes over all the data, as often as it likes, and its updates wait for the whole gradient.
    is_full_batch = False
    #: How many gradients a step usually takes, for the estimate of a run's time.
    gradients_per_step = 1.0

    def __init__(self, weights: Sequence[Tensor], settings: FinetuneSettings, schedule: Schedule) -> None:
        self.settings = settings
        self.schedule = schedule
        #: The updates add Σg² to this.
        self.squares = Tensor("gradient_squares", (1,), role=Role.RESULT)
        #: Its own graphs, and state that belongs to no one weight: tensors on the host, and numbers.
        self.graphs: dict[str, Graph] = {}
        self.tensors: list[Tensor] = []
        self.memory: dict[str, Any] = {}

    @abstractmethod
    def update(self, weight: Tensor, gradient: Tensor) -> tuple[list[Node], list[Tensor]]:
        """The nodes that move a weight, and their state, which checkpoints keep."""

    def scalars(self, step: int, rate: float, clip: float) -> Mapping[Tensor, Array]:
        """The inputs of those nodes. Steps count from 1, and the gradient is to be multiplied by `clip`."""
        return {}

    def step(self, program: Program, evaluate: Callable[[], float], done: int, total: int) -> Move:
        """`evaluate` computes the loss and its gradient. Updates that need not wait run within it."""
        rate = self.schedule.rate(done, total)
        limit = self.settings.grad_clip
        self._write_scalars(program, done + 1, rate, clip=1)
        evaluate()
        if limit:
            program.run(NORM)
            norm = self._gradient_norm(program)
            self._write_scalars(program, done + 1, rate, clip=limit / max(norm, limit))
        if program.has(UPDATE):
            program.run(UPDATE)
        return Move(norm if limit else self._gradient_norm(program), rate)

    def restore(self, memory: Mapping[str, Any]) -> bool:
        """Takes the numbers from a checkpoint, and says whether they can be its own."""
        is_own = memory.keys() == self.memory.keys()
        self.memory.update(memory)
        return is_own

    def _write_scalars(self, program: Program, step: int, rate: float, clip: float) -> None:
        for tensor, values in self.scalars(step, rate, clip).items():
            program.write(tensor, values)

    def _gradient_norm(self, program: Program) -> float:
        return math.sqrt(sum(cluster.current().gather(float(program.read(self.squares)[0]))))


class OneOp(Optimizer):
    """An optimizer whose update is one of the ops in `graph.updates`."""

    sharding: Sharding = "tensors"

    def __init__(self, weights: Sequence[Tensor], settings: FinetuneSettings, schedule: Schedule) -> None:
        super().__init__(weights, settings, schedule)
        self._rates = Tensor("rates", (5,), role=Role.INPUT)
        self._key = Tensor("rounding_key", (1,), DType.I32, Role.INPUT)

    @abstractmethod
    def op(self, weight: Tensor) -> updates.Update: ...

    def state(self, weight: Tensor, part: range | None = None) -> list[Tensor]:
        """Gives the state of the whole weight, or of a `part` of its elements."""
        covered = weight if part is None else Tensor(weight.name, (len(part),), role=Role.WEIGHT)
        return [replace(tensor, beside=weight) for tensor in self.op(weight).state(covered)]

    def update(
        self, weight: Tensor, gradient: Tensor, part: range | None = None
    ) -> tuple[list[Node], list[Tensor]]:
        op = replace(
            self.op(weight), stream=zlib.crc32(weight.name.encode()), first=part.start if part else 0
        )
        state = self.state(weight, part)
        return [Node(op, (weight, *state, self.squares), (gradient, self._rates, self._key))], state

    def scalars(self, step: int, rate: float, clip: float) -> Mapping[Tensor, Array]:
        kept = 1 - rate * self.settings.weight_decay
        key = np.random.SeedSequence([self.settings.seed, step]).generate_state(1).view(np.int32)
        return {
            self._rates: np.array([rate, kept, clip, *self.step_factors(step)], np.float32),
            self._key: key,
        }

    def step_factors(self, step: int) -> list[float]:
        """The last two of the op's rates."""
        return [1 / (1 - beta**step) for beta in (updates.AdamW.beta1, updates.AdamW.beta2)]


class ElementWise(OneOp):
    """An optimizer whose op treats each element by itself."""

    sharding = "elements"


def optimizer_class(settings: FinetuneSettings) -> type[Optimizer]:
    named: type[Optimizer] = pkgutil.resolve_name(OPTIMIZERS[settings.optimizer])
    return named
