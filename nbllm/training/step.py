"""One optimizer step: its graphs, and how a step's windows go through them."""

import math
from collections.abc import Sequence

import numpy as np

from nbllm.evaluation.scores import Score
from nbllm.evaluation.scoring import SCORE
from nbllm.graph import ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node
from nbllm.graph.passes import interleave, prune
from nbllm.graph.tensor import Role, Tensor
from nbllm.models.network import Network
from nbllm.runtime.program import Program
from nbllm.text.batches import Batch, Window, in_groups
from nbllm.training.optimizers import Optimizer

GRADIENTS, UPDATE = "gradients", "update"


class TrainingStep:
    """With one micro-batch in a step, the update happens inside the backward pass.

    With several, the gradients are summed in lasting tensors, and a graph of its own applies and clears them.
    """

    def __init__(
        self, network: Network, optimizer: Optimizer, windows_at_once: int, accumulate: bool
    ) -> None:
        self.network, self.optimizer, self._windows_at_once = network, optimizer, windows_at_once
        self._loss_weights = network.losses.like("loss_weights", Role.INPUT)
        self._rates = Tensor("rates", (len(optimizer.rates(1, 0, 0)),), role=Role.INPUT)
        self._squares = Tensor("gradient_squares", (1,), role=Role.RESULT)

        weights = list(network.weights.values())
        sums = {weight: weight.like(f"d({weight.name})", Role.STATE) for weight in weights if accumulate}
        graph, gradients = differentiate(network.graph, network.losses, self._loss_weights, weights, sums)
        reset = Node(ops.Zero(), (self._squares,))
        updates = [
            Node(optimizer.op, (weight, *optimizer.state(weight), self._squares), (gradient, self._rates))
            for weight, gradient in gradients.items()
        ]
        self.optimizer_state = [tensor for update in updates for tensor in update.outputs[1:-1]]
        self.graphs = {SCORE: network.graph}
        if accumulate:
            clears = [Node(ops.Zero(), (total,)) for total in sums.values()]
            self.graphs |= {GRADIENTS: prune(graph), UPDATE: Graph([reset, *updates, *clears])}
        else:
            fused = interleave(graph, updates)
            first_update = next(at for at, node in enumerate(fused.nodes) if node.op is optimizer.op)
            fused.nodes.insert(first_update, reset)
            self.graphs |= {GRADIENTS: prune(fused)}

    def graph_order(self, windows: int) -> list[str]:
        """The graphs that a step of so many windows runs."""
        return [GRADIENTS] * math.ceil(windows / self._windows_at_once) + [UPDATE] * (UPDATE in self.graphs)

    def run(
        self, program: Program, windows: Sequence[Window], step: int, learning_rate: float, decay: float
    ) -> tuple[Score, float]:
        """The windows' score before the update, and the norm of the gradient."""
        program.write(self._rates, np.array(self.optimizer.rates(step, learning_rate, decay), np.float32))
        # One divisor for the whole step, so that the way it is cut into micro-batches cannot matter.
        tokens = sum(window.scored for window in windows)
        program.write(self._loss_weights, np.full(self.network.rows, 1 / tokens, np.float32))
        score = Score()
        for group in in_groups(windows, self._windows_at_once):
            score += Score.of(*self.network.run(program, GRADIENTS, Batch(group, self.network.rows)))
        if UPDATE in self.graphs:
            program.run(UPDATE)
        return score, math.sqrt(program.read(self._squares)[0])
