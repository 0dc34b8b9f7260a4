"""One optimizer step: its graphs, and how a step's windows go through them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nbllm.datasets.windows import Windows
from nbllm.dtypes import Array, DType
from nbllm.errors import Cancel
from nbllm.evaluation.scores import Score
from nbllm.evaluation.scoring import SCORE
from nbllm.graph import ops, passes
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Dot, Update
from nbllm.models.network import Network
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.text.batches import Batch, in_groups
from nbllm.training.lbfgs import Lbfgs, Status
from nbllm.training.optimizers import RATES, rates, rounding_key, update_for
from nbllm.training.schedule import learning_rate

GRADIENTS, NORM, UPDATE = "gradients", "norm", "update"


@dataclass(frozen=True)
class Task:
    """What one step is to do."""

    windows: Windows
    chosen: Sequence[int]
    done: int
    total: int
    steps_per_epoch: int
    #: Is told how a long step is going, with the windows done and their score, where it can be cancelled.
    on_batch: Callable[[int, Score], object]


@dataclass(frozen=True)
class Outcome:
    score: Score
    gradient_norm: float
    learning_rate: float


class OptimizerStoppedError(Exception):
    """It can take no further step. The argument is the run's status."""


class TrainingStep:
    """What every optimizer needs: the gradient of some windows' mean loss."""

    def __init__(
        self,
        network: Network,
        settings: FinetuneSettings,
        windows_at_once: int = 1,
        accumulate: bool = False,
        recompute: bool = False,
    ) -> None:
        self.network, self.windows_at_once, self.recompute = network, windows_at_once, recompute
        self._settings = settings
        self._loss_weights = network.losses.like("loss_weights", Role.INPUT)
        self.weights, self.at_head, self.graphs = network.weights, [network.losses], {SCORE: network.graph}
        #: What a checkpoint must hold beside the weights: tensors, and numbers.
        self.optimizer_state: list[Tensor] = []
        self.memory: dict[str, Any] = {}
        self.on_host: list[Tensor] = []
        self._build(accumulate)

    def _build(self, accumulate: bool) -> None:
        raise NotImplementedError

    def take(self, program: Program, task: Task) -> Outcome:
        raise NotImplementedError

    def _backward(self, summed: bool) -> tuple[Graph, Mapping[Tensor, Tensor]]:
        """Summed gradients are added to lasting tensors, which the optimizer must clear."""
        network, weights = self.network, self.network.weights.trained
        sums = {weight: weight.like(f"d({weight.name})", Role.STATE) for weight in weights if summed}
        graph, gradients = differentiate(network.graph, network.losses, self._loss_weights, weights, sums)
        if self.recompute:
            graph = passes.recompute(graph, network.block_spans, len(network.graph.nodes))
        return Graph([replace(node, trains=True) for node in graph.nodes]), gradients

    def read(self, program: Program, tensor: Tensor) -> Array:
        """A whole weight or tensor of `optimizer_state`. Every rank must ask, and the first gets it."""
        return program.read(tensor)

    def restore(self, program: Program, tensor: Tensor, values: Array | None) -> None:
        """The reverse. Only the first rank has the values."""
        assert values is not None
        program.write(tensor, values)

    def _weigh_targets(self, program: Program, task: Task) -> None:
        """One divisor for the whole step, so that its division into micro-batches and ranks cannot matter."""
        targets = task.windows.targets[task.chosen].sum()
        program.write(self._loss_weights, np.full(self.network.rows, 1 / targets, np.float32))

    def _run_batch(self, program: Program, graph: str, task: Task, windows: Sequence[int]) -> Score:
        return Score.of(
            *self.network.run(program, graph, Batch(task.windows.segments(windows), self.network.rows))
        )

    def _run_gradients(self, program: Program, task: Task, reports: bool = False) -> Score:
        self._weigh_targets(program, task)
        score, done = Score(), 0
        for group in in_groups(task.chosen, self.windows_at_once):
            score, done = score + self._run_batch(program, GRADIENTS, task, group), done + len(group)
            if reports:
                task.on_batch(done, score)
        return score

    def graph_order(self, windows: int) -> list[str]:
        """The graphs that a step of so many windows runs."""
        rest = [name for name in (NORM, UPDATE) if name in self.graphs]
        return [GRADIENTS] * math.ceil(windows / self.windows_at_once) + rest


class DescentStep(TrainingStep):
    """SGD and AdamW. The update happens inside the backward pass, unless accumulation or clipping forbids."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._rates = Tensor("rates", (RATES,), role=Role.INPUT)
        self._key = Tensor("rounding_key", (1,), DType.I32, Role.INPUT)
        self._squares = Tensor("gradient_squares", (1,), role=Role.RESULT)
        self._reset = Node(ops.Zero(), (self._squares,))
        super().__init__(*arguments, **options)

    def _build(self, accumulate: bool) -> None:
        summed, updates = accumulate or bool(self._settings.grad_clip), []
        graph, gradients = self._backward(summed)
        for weight, gradient in gradients.items():
            op = update_for(weight, self._settings)
            self.optimizer_state += (state := op.state(weight))
            updates.append(self._update(op, weight, state, gradient))
        if summed:
            self._plan_update(updates)
            self.graphs[UPDATE].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values()]
        else:
            graph = passes.interleave(graph, updates)
            first_update = next(at for at, node in enumerate(graph.nodes) if isinstance(node.op, Update))
            graph.nodes.insert(first_update, self._reset)
        self.graphs[GRADIENTS] = passes.prune(graph)

    def _update(self, op: Update, weight: Tensor, state: list[Tensor], gradient: Tensor) -> Node:
        self.on_host += state * self._settings.offload_optimizer
        return Node(op, (weight, *state, self._squares), (gradient, self._rates, self._key))

    def _plan_update(self, updates: Sequence[Node]) -> None:
        """For updates that wait until the whole gradient is there."""
        if self._settings.grad_clip:
            dots = (Node(Dot(), (self._squares,), update.inputs[:1] * 2) for update in updates)
            self.graphs[NORM] = Graph([self._reset, *dots])
        self.graphs[UPDATE] = Graph([self._reset, *updates])

    def take(self, program: Program, task: Task) -> Outcome:
        """The score is that before the update, and the gradient's norm that before clipping."""
        settings, number = self._settings, task.done + 1
        rate = learning_rate(settings, task.done, task.total, task.steps_per_epoch)
        program.write(self._rates, rates(number, rate, settings.weight_decay, clip=1))
        program.write(self._key, rounding_key(settings.seed, number))
        score = self._run_gradients(program, task)
        if settings.grad_clip:
            program.run(NORM)
            norm = self._norm(program)
            clip = settings.grad_clip / max(norm, settings.grad_clip)
            program.write(self._rates, rates(number, rate, settings.weight_decay, clip))
        if UPDATE in self.graphs:
            program.run(UPDATE)
        return Outcome(score, norm if settings.grad_clip else self._norm(program), rate)

    def _norm(self, program: Program) -> float:
        return math.sqrt(program.read(self._squares)[0])


class LbfgsStep(TrainingStep):
    """One iteration, in which every trial of the line search goes over all the windows."""

    def _build(self, accumulate: bool) -> None:
        graph, sums = self._backward(summed=True)
        self._lbfgs = lbfgs = Lbfgs(sums, self._settings)
        self.graphs |= {GRADIENTS: passes.prune(graph), **lbfgs.graphs}
        self.optimizer_state, self.on_host, self.memory = lbfgs.tensors, lbfgs.tensors, lbfgs.memory

    def take(self, program: Program, task: Task) -> Outcome:
        """The score is that of the accepted point, and the rate is the step's length along its direction."""
        scores: list[Score] = []

        def evaluate() -> float:
            scores.append(self._run_gradients(program, task, reports=True))
            return scores[-1].loss

        status = self._lbfgs.iterate(program, evaluate, task.total)
        if status is Status.CANCELLED:
            raise Cancel
        if status not in (Status.RUNNING, Status.ITERATION_LIMIT):
            raise OptimizerStoppedError(str(status))
        return Outcome(scores[-1], self._lbfgs.gradient_norm, self._lbfgs.step_length)
