"""L-BFGS with a backtracking line search. The host decides, and kernels do all the work on vectors."""

import enum
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbllm.errors import Cancel
from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Combine, Dot
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings

TRIALS = 20
#: The accepted point and its gradient, the search direction, and a trial point and then its gradient.
POSITION, GRADIENT, DIRECTION, TRIAL = WORKING = ("position", "gradient", "direction", "trial")


class Status(enum.StrEnum):
    RUNNING = enum.auto()
    CONVERGED = enum.auto()
    ITERATION_LIMIT = enum.auto()
    INVALID_PARAMETERS = enum.auto()
    SEARCH_FAILED = enum.auto()
    CANCELLED = enum.auto()


class _Vectors:
    """Named vectors with an element for every parameter, and a small graph for each operation on them."""

    def __init__(self, gradients: Mapping[Tensor, Tensor], names: list[str]) -> None:
        ends = list(itertools.accumulate(math.prod(weight.shape) for weight in gradients))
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
        for name, targets, sources in (
            ("trial += weights", parts, gradients),
            ("trial += gradients", parts, gradients.values()),
            ("weights += trial", gradients, parts),
        ):
            pairs = zip(targets, sources, strict=True)
            self.graphs[name] = Graph([Node(Combine(), (y,), (x, factors)) for y, x in pairs])
        self.graphs["trial += gradients"].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values()]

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


class Lbfgs:
    def __init__(self, gradients: Mapping[Tensor, Tensor], settings: FinetuneSettings) -> None:
        """`gradients` has, for each weight, the lasting tensor that an evaluation adds its gradient to."""
        self._settings = settings
        history = [f"{kind}{slot}" for slot in range(settings.lbfgs_history) for kind in "sy"]
        self._vectors = _Vectors(gradients, [*WORKING, *history])
        self.graphs, self.tensors = self._vectors.graphs, list(self._vectors.tensors.values())
        #: With the tensors, all that a checkpoint needs. `pairs` has each slot and its s·y, oldest first.
        self.memory: dict[str, Any] = {"loss": None, "iterations": 0, "pairs": []}
        self.step_length = self.gradient_norm = 0.0

    def iterate(self, program: Program, evaluate: Callable[[], float], limit: int) -> Status:
        """`evaluate` gives the loss at the weights as they are, and may raise `Cancel`.

        However this ends, the weights are the last that were accepted.
        """
        vectors, settings = self._vectors, self._settings
        if settings.line_search_problem():
            return Status.INVALID_PARAMETERS
        if self.memory["iterations"] >= limit:
            return Status.ITERATION_LIMIT
        vectors.set(program, TRIAL, "weights")
        vectors.set(program, POSITION, TRIAL)
        try:
            status = self._advance(program, evaluate)
        except Cancel:
            status = Status.CANCELLED
        finally:
            vectors.set(program, TRIAL, "gradients")  # clears what an unfinished evaluation has added
            vectors.set(program, TRIAL, POSITION)
            vectors.set(program, "weights", TRIAL)
        is_last = status is Status.RUNNING and self.memory["iterations"] >= limit
        return Status.ITERATION_LIMIT if is_last else status

    def _advance(self, program: Program, evaluate: Callable[[], float]) -> Status:
        vectors, memory = self._vectors, self.memory
        if memory["loss"] is None:
            memory["loss"] = evaluate()
            vectors.set(program, TRIAL, "gradients")
            vectors.set(program, GRADIENT, TRIAL)
        self.gradient_norm, size = (math.sqrt(vectors.dot(program, x, x)) for x in (GRADIENT, POSITION))
        if self.gradient_norm <= self._settings.lbfgs_tolerance * max(1, size):
            return Status.CONVERGED
        while not self._search(program, evaluate, self._choose_direction(program)):
            if not memory["pairs"]:
                return Status.SEARCH_FAILED
            memory["pairs"] = []  # the history may mislead, and straight downhill cannot
        memory["iterations"] += 1
        return Status.RUNNING

    def _choose_direction(self, program: Program) -> float:
        """The two-loop recursion. Gives the loss's slope along the direction."""
        vectors, pairs, shares = self._vectors, self.memory["pairs"], []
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
        vectors, settings, start = self._vectors, self._settings, self.memory["loss"]
        length, short, long = 1 if self.memory["pairs"] else 1 / self.gradient_norm, 0.0, math.inf
        for _ in range(TRIALS if slope < 0 else 0):
            vectors.set(program, TRIAL, POSITION)
            vectors.add(program, TRIAL, DIRECTION, length)
            vectors.set(program, "weights", TRIAL)
            loss = evaluate()
            vectors.set(program, TRIAL, "gradients")
            new_slope, flat = vectors.dot(program, TRIAL, DIRECTION), -settings.lbfgs_wolfe * slope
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
        vectors, pairs = self._vectors, self.memory["pairs"]
        if curvature > 0:
            slot = pairs.pop(0)[0] if len(pairs) == self._settings.lbfgs_history else len(pairs)
            vectors.set(program, f"s{slot}", DIRECTION, length)
            vectors.set(program, f"y{slot}", TRIAL)
            vectors.add(program, f"y{slot}", GRADIENT, -1)
            pairs.append([slot, curvature])
        else:  # Armijo's condition alone allows this, and the old pairs would only repeat the step
            pairs.clear()
        vectors.set(program, GRADIENT, TRIAL)
        vectors.add(program, POSITION, DIRECTION, length)
        self.memory["loss"], self.step_length = loss, length
