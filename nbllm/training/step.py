"""One training step: its graphs, and how the objective's batches go through them."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbllm import cluster
from nbllm.dtypes import Array
from nbllm.graph import ops, passes
from nbllm.graph.autodiff import differentiate
from nbllm.graph.banding import in_bands
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Dot
from nbllm.inference.scoring import Score, TokenLosses
from nbllm.models.body import Body
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch
from nbllm.training.objective import Objective, Runner
from nbllm.training.optimizers.base import NORM, UPDATE, Optimizer
from nbllm.training.replay import Joined, Replay, own_part

GRADIENTS = "gradients"


@dataclass(frozen=True)
class Outcome:
    """The loss and the score are those of the last gradient that the optimizer asked for."""

    loss: float
    score: Score
    tokens_read: int
    gradient_norm: float
    learning_rate: float
    #: The objective's own figures for the log.
    figures: Mapping[str, float]


class Step:
    """Each weight is updated inside the backward pass, unless the update must wait for the whole gradient."""

    def __init__(
        self,
        body: Body,
        objective: Objective,
        optimizer: Optimizer,
        windows_at_once: int = 1,
        accumulate: bool = False,
        recompute: bool = False,
        replay: Replay | None = None,
    ) -> None:
        """A step may have several batches only if it is to `accumulate`."""
        self.body = body
        self.weights = body.weights
        self.objective = objective
        self.optimizer = optimizer
        self.windows_at_once = windows_at_once
        self.recompute = recompute
        self.cross_entropy = TokenLosses(body)
        self._trained = objective.build(self.cross_entropy)
        self.held_out = objective.held_out(self.cross_entropy)
        self._replay = replay
        self._reads_losses = objective.reads_losses or self._replay is not None
        role = Role.RESULT if self._reads_losses else Role.INPUT
        self._token_weights = self._trained.losses.like("token_weights", role)
        #: What the running graph is to call once it has its losses.
        self._weighings: list[Callable[[], None]] = []
        self._reset = Node(ops.Zero(), (optimizer.squares,))
        self.graphs = {each.name: each.graph for each in (self.cross_entropy, self.held_out)}
        self.graphs |= objective.graphs | optimizer.graphs
        self.at_head = [*self.cross_entropy.at_head, *self._trained.at_head, *self.held_out.at_head]
        self.at_head += objective.at_head
        self.on_host = list(optimizer.tensors)
        #: What a checkpoint must hold beside the weights.
        self.optimizer_state = list(optimizer.tensors)
        self._build(accumulate or objective.varies_in_size or self._replay is not None)

    def _build(self, accumulate: bool) -> None:
        waits = accumulate or bool(self.optimizer.settings.grad_clip) or self.optimizer.is_full_batch
        graph, gradients = self._backward(summed=waits)
        updates = []
        for weight, gradient in gradients.items():
            nodes, state = self.optimizer.update(weight, gradient)
            updates.append(nodes)
            self.optimizer_state += state
            self._offload(state)
        if waits:
            self._update_afterwards(updates, list(gradients.values()))
            self.graphs[UPDATE].nodes += [Node(ops.Zero(), (x,)) for x in gradients.values()]
        else:
            # An offloaded update would copy the whole weight for each band.
            if self.recompute and not self.optimizer.settings.offload_optimizer:
                graph, updates = in_bands(graph, updates)
            graph = passes.interleave(graph, updates)
            firsts = {nodes[0] for nodes in updates}
            graph.nodes.insert(next(at for at, node in enumerate(graph.nodes) if node in firsts), self._reset)
        self.graphs[GRADIENTS] = passes.prune(graph)

    def _backward(self, summed: bool) -> tuple[Graph, Mapping[Tensor, Tensor]]:
        """Summed gradients are added to lasting tensors, which must be cleared after the update."""
        forward = self._trained
        weights = self.weights.trained
        sums = {weight: weight.like(f"d({weight.name})", Role.STATE) for weight in weights if summed}
        graph, gradients = differentiate(forward.graph, forward.losses, self._token_weights, weights, sums)
        if self.recompute:
            graph = passes.recompute(graph, self.body.blocks.spans, len(forward.graph.nodes))
        if self._reads_losses:
            weighing = Node(
                ops.WeighTokens(lambda *_: self._weigh_now), (self._token_weights,), (forward.losses,)
            )
            graph.nodes.insert(len(forward.graph.nodes), weighing)
        return passes.in_training(graph), gradients

    def _weigh_now(self) -> None:
        self._weighings.pop()()

    def _weigh(self, done: int, batch: Batch, runner: Runner) -> None:
        weights = np.zeros(self.body.rows, np.float32)
        own = own_part(batch)
        if own.count:
            weights[: own.count] = self.objective.weights(done, own, runner)
        if isinstance(batch, Joined) and batch.count > own.count:
            weights[own.count : batch.count] = batch.replay_weights(runner.losses(batch))
        runner.program.write(self._token_weights, weights)

    def runner(self, program: Program) -> Runner:
        return Runner(program, self.cross_entropy, self.body.rows, self.body.sharing_limit)

    def _offload(self, state: Sequence[Tensor]) -> None:
        if self.optimizer.settings.offload_optimizer:
            self.on_host += state

    def _summing_squares(self, gradients: Sequence[Tensor]) -> list[Node]:
        return [self._reset, *(Node(Dot(), (self.optimizer.squares,), (x, x)) for x in gradients)]

    def _update_afterwards(self, updates: Sequence[Sequence[Node]], gradients: Sequence[Tensor]) -> None:
        if self.optimizer.settings.grad_clip:
            self.graphs[NORM] = Graph(self._summing_squares(gradients))
        self.graphs[UPDATE] = Graph([self._reset, *(node for nodes in updates for node in nodes)])

    def take(self, program: Program, done: int, total: int, on_batch: Callable[[Score], object]) -> Outcome:
        """`on_batch` hears how a full-batch step is going, with the score so far, and may cancel it."""
        runner = self.runner(program)
        evaluations: list[tuple[float, Score, int]] = []

        def evaluate() -> float:
            score = Score()
            tokens_read = 0
            for graph, batch in self._batches(done, runner):
                if self._reads_losses:
                    self._weighings.append(functools.partial(self._weigh, done, batch, runner))
                else:
                    self._weigh(done, batch, runner)
                losses, hits = self._trained.run(program, graph, batch)
                self.objective.observe(done, own_part(batch), runner)
                count = own_part(batch).count
                score += Score.of(losses[:count], hits[:count])
                tokens_read += batch.inputs
                if self.optimizer.is_full_batch:
                    on_batch(score)
            scores, counts = zip(*cluster.current().gather((score, tokens_read)), strict=True)
            score = sum(scores, Score())
            evaluations.append((self.objective.loss(score), score, sum(counts)))
            return evaluations[-1][0]

        move = self.optimizer.step(program, evaluate, done, total)
        return Outcome(*evaluations[-1], *move, self.objective.figures())

    def _batches(self, done: int, runner: Runner) -> Iterator[tuple[str, Batch]]:
        """Gives each batch with the graph that it goes through."""
        return ((GRADIENTS, batch) for batch in self._own_batches(done, runner))

    def _own_batches(self, done: int, runner: Runner) -> Iterator[Batch]:
        batches = self.objective.batches(done, runner)
        if self._replay is None:
            return batches
        return self._replay.added_to(batches, done, runner.rows, runner.sharing_limit)

    def graph_order(self, windows: int) -> list[str]:
        """The graphs that a step of so many windows runs."""
        rest = [name for name in (NORM, UPDATE) if name in self.graphs]
        return [GRADIENTS] * math.ceil(windows / self.windows_at_once) + rest

    def read(self, program: Program, tensor: Tensor) -> Array:
        """A whole weight or tensor of `optimizer_state`. Every rank must ask, and the first gets it."""
        return program.read(tensor)

    def restore(self, program: Program, tensor: Tensor, values: Array | None) -> None:
        """Writes what `read` gave. Only the first rank has the values."""
        assert values is not None
        program.write(tensor, values)
