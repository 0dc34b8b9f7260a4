"""L-BFGS with a backtracking line search. The host decides, and kernels do all the work on vectors."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Combine, Dot
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.training.optimizers.base import UPDATE, Move, Optimizer, OptimizerStoppedError
from nbllm.training.optimizers.schedule import Schedule

TRIALS = 20
#: The accepted point and its gradient, the search direction, and a trial point and then its gradient.
POSITION, GRADIENT, DIRECTION, TRIAL = WORKING = ("position", "gradient", "direction", "trial")


class _Vectors:
    """Named vectors with an element for every parameter, and a small graph for each operation on them."""

    def __init__(self, weights: Sequence[Tensor], names: list[str]) -> None:
        ends = list(itertools.accumulate(weight.size for weight in weights))
        self.tensors = {name: Tensor(f"lbfgs.{name}", (1, ends[-1]), role=Role.STATE) for name in names}
        self._factors = factors = Tensor("factors", (2,), role=Role.INPUT)
        self._total = Tensor("dot", (1,), role=Role.RESULT)
        self.graphs: dict[str, Graph] = {}
        for (first, a), (second, b) in itertools.product(self.tensors.items(), repeat=2):
            if first in WORKING or second in WORKING or first == second:
                terms = [Node(ops.Zero(), (self._total,)), Node(Dot(), (self._total,), (a, b))]
                self.graphs[f"{first} · {second}"] = Graph(terms)
                self.graphs[f"{first} += {second}"] = Graph([Node(Combine(), (a,), (b, factors))])
        parts = [self.tensors[TRIAL].columns(*span) for span in itertools.pairwise([0, *ends])]
        self._part_of = dict(zip(weights, parts, strict=True))
        self.graphs["trial += weights"] = Graph([self.gathering(x, x) for x in weights])
        self.graphs["weights += trial"] = Graph(
            [Node(Combine(), (x,), (self._part_of[x], factors)) for x in weights]
        )

    def gathering(self, weight: Tensor, source: Tensor) -> Node:
        """Combines a tensor of the weight's shape into its part of the trial vector."""
        return Node(Combine(), (self._part_of[weight],), (source, self._factors))

    def gather_gradients(self, program: Program) -> None:
        """The trial vector becomes the gradient, whose sums are then cleared."""
        program.write(self._factors, np.array([0, 1], np.float32))
        program.run(UPDATE)

    def dot(self, program: Program, a: str, b: str) -> float:
        program.run(f"{a} · {b}")
        return float(program.read(self._total)[0])

    def add(self, program: Program, target: str, source: str, factor: float = 1, kept: float = 1) -> None:
        """target = kept · target + factor · source."""
        with np.errstate(over="ignore"):  # the loss then is not finite, which shortens the step
            program.write(self._factors, np.array([kept, factor], np.float32))
        program.run(f"{target} += {source}")

    def set(self, program: Program, target: str, source: str, factor: float = 1) -> None:
        self.add(program, target, source, factor, kept=0)


class Lbfgs(Optimizer):
    is_full_batch = True
    #: The first trial is usually accepted.
    gradients_per_step = 1.2

    def __init__(self, weights: Sequence[Tensor], settings: FinetuneSettings, schedule: Schedule) -> None:
        super().__init__(weights, settings, schedule)
        history = [f"{kind}{slot}" for slot in range(settings.lbfgs_history) for kind in "sy"]
        self._vectors = _Vectors(weights, [*WORKING, *history])
        self.graphs, self.tensors = self._vectors.graphs, list(self._vectors.tensors.values())
        #: `pairs` has each slot and its s·y, oldest first.
        self.memory = {"loss": None, "iterations": 0, "pairs": []}
        self.step_length = self.gradient_norm = 0.0

    def update(self, weight: Tensor, gradient: Tensor) -> tuple[list[Node], list[Tensor]]:
        """Only gathers the gradient. The weights move in the line search."""
        return [self._vectors.gathering(weight, gradient)], []

    def restore(self, memory: Mapping[str, Any]) -> bool:
        return super().restore(memory) and len(memory["pairs"]) <= self.settings.lbfgs_history

    def step(self, program: Program, evaluate: Callable[[], float], done: int, total: int) -> Move:
        """One iteration, whose rate is the accepted step's length along its direction.

        However this ends, the weights are the last that were accepted.
        """
        vectors = self._vectors
        vectors.set(program, TRIAL, "weights")
        vectors.set(program, POSITION, TRIAL)
        try:
            self._advance(program, evaluate)
        finally:
            vectors.gather_gradients(program)  # clears what an unfinished evaluation has added
            vectors.set(program, TRIAL, POSITION)
            vectors.set(program, "weights", TRIAL)
        return Move(self.gradient_norm, self.step_length)

    def _advance(self, program: Program, evaluate: Callable[[], float]) -> None:
        vectors = self._vectors
        memory = self.memory
        if memory["loss"] is None:
            memory["loss"] = evaluate()
            vectors.gather_gradients(program)
            vectors.set(program, GRADIENT, TRIAL)
        self.gradient_norm, size = (math.sqrt(vectors.dot(program, x, x)) for x in (GRADIENT, POSITION))
        if self.gradient_norm <= self.settings.lbfgs_tolerance * max(1, size):
            raise OptimizerStoppedError("converged")
        while not self._search(program, evaluate, self._choose_direction(program)):
            if not memory["pairs"]:
                raise OptimizerStoppedError("search_failed")
            memory["pairs"] = []  # the history may mislead, and straight downhill cannot
        memory["iterations"] += 1

    def _choose_direction(self, program: Program) -> float:
        """The two-loop recursion. Gives the loss's slope along the direction."""
        vectors = self._vectors
        pairs = self.memory["pairs"]
        shares = []
        vectors.set(program, DIRECTION, GRADIENT, -1)
        for slot, curvature in reversed(pairs):
            shares.append(vectors.dot(program, f"s{slot}", DIRECTION) / curvature)
            vectors.add(program, DIRECTION, f"y{slot}", -shares[-1])
        for slot, curvature in pairs[-1:]:
            if squares := vectors.dot(program, f"y{slot}", f"y{slot}"):  # which can underflow
                vectors.set(program, DIRECTION, DIRECTION, curvature / squares)
        for slot, curvature in pairs:
            correction = shares.pop() - vectors.dot(program, f"y{slot}", DIRECTION) / curvature
            vectors.add(program, DIRECTION, f"s{slot}", correction)
        return vectors.dot(program, GRADIENT, DIRECTION)

    def _search(self, program: Program, evaluate: Callable[[], float], slope: float) -> bool:
        """Halves a step that is too long and doubles one that is too short, within what is known of both."""
        vectors = self._vectors
        settings = self.settings
        start = self.memory["loss"]
        length = 1 if self.memory["pairs"] else 1 / self.gradient_norm
        short = 0.0
        long = math.inf
        for _ in range(TRIALS if slope < 0 else 0):
            vectors.set(program, TRIAL, POSITION)
            vectors.add(program, TRIAL, DIRECTION, length)
            vectors.set(program, "weights", TRIAL)
            loss = evaluate()
            vectors.gather_gradients(program)
            new_slope = vectors.dot(program, TRIAL, DIRECTION)
            flat = -settings.lbfgs_wolfe * slope
            has_fallen = loss < start + settings.lbfgs_armijo * length * slope and math.isfinite(new_slope)
            if not has_fallen or (settings.line_search == "strong-wolfe" and new_slope > flat):
                long = length
            elif settings.line_search != "armijo" and new_slope < -flat:
                short = length
            else:
                self._accept(program, loss, length, curvature=length * (new_slope - slope))
                return True
            length = min(2 * length, (short + long) / 2)
        return False

    def _accept(self, program: Program, loss: float, length: float, curvature: float) -> None:
        vectors = self._vectors
        pairs = self.memory["pairs"]
        if curvature > 0:
            slot = pairs.pop(0)[0] if len(pairs) == self.settings.lbfgs_history else len(pairs)
            vectors.set(program, f"s{slot}", DIRECTION, length)
            vectors.set(program, f"y{slot}", TRIAL)
            vectors.add(program, f"y{slot}", GRADIENT, -1)
            pairs.append([slot, curvature])
        else:  # Armijo's condition alone allows this, and the old pairs would only repeat the step
            pairs.clear()
        vectors.set(program, GRADIENT, TRIAL)
        vectors.add(program, POSITION, DIRECTION, length)
        self.memory["loss"] = loss
        self.step_length = length
