"""One optimizer step: its graphs, and how a step's windows go through them."""

import math
from collections.abc import Sequence

import numpy as np

from nbllm.dtypes import DType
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
from nbllm.text.batches import Batch, Window, in_groups
from nbllm.training.optimizers import RATES, rates, rounding_key, update_for

GRADIENTS, NORM, UPDATE = "gradients", "norm", "update"


class TrainingStep:
    """Where it can, the update happens inside the backward pass.

    Accumulation and clipping need the whole gradient first. It is then summed in lasting tensors, and a graph
    of its own applies and clears them.
    """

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
        self._rates = Tensor("rates", (RATES,), role=Role.INPUT)
        self._key = Tensor("rounding_key", (1,), DType.I32, Role.INPUT)
        self._squares = Tensor("gradient_squares", (1,), role=Role.RESULT)

        weights, separate = network.weights.trained, accumulate or settings.grad_clip
        sums = {weight: weight.like(f"d({weight.name})", Role.STATE) for weight in weights if separate}
        graph, gradients = differentiate(network.graph, network.losses, self._loss_weights, weights, sums)
        if recompute:
            graph = passes.recompute(graph, network.block_spans, len(network.graph.nodes))
        updates = [self._update(weight, gradient) for weight, gradient in gradients.items()]
        self.optimizer_state = [tensor for update in updates for tensor in update.outputs[1:-1]]
        self.on_host = self.optimizer_state if settings.offload_optimizer else []

        reset = Node(ops.Zero(), (self._squares,))
        self.graphs = {SCORE: network.graph}
        if separate:
            self.graphs[GRADIENTS] = passes.prune(graph)
            if settings.grad_clip:
                terms = [Node(Dot(), (self._squares,), (total, total)) for total in sums.values()]
                self.graphs[NORM] = Graph([reset, *terms])
            self.graphs[UPDATE] = Graph([reset, *updates, *(Node(ops.Zero(), (x,)) for x in sums.values())])
        else:
            fused = passes.interleave(graph, updates)
            first_update = next(at for at, node in enumerate(fused.nodes) if isinstance(node.op, Update))
            fused.nodes.insert(first_update, reset)
            self.graphs[GRADIENTS] = passes.prune(fused)

    def _update(self, weight: Tensor, gradient: Tensor) -> Node:
        op = update_for(weight, self._settings)
        return Node(op, (weight, *op.state(weight), self._squares), (gradient, self._rates, self._key))

    def graph_order(self, windows: int) -> list[str]:
        """The graphs that a step of so many windows runs."""
        rest = [name for name in (NORM, UPDATE) if name in self.graphs]
        return [GRADIENTS] * math.ceil(windows / self.windows_at_once) + rest

    def run(
        self, program: Program, windows: Sequence[Window], step: int, learning_rate: float
    ) -> tuple[Score, float]:
        """The windows' score before the update, and the norm of the gradient before clipping."""
        settings = self._settings
        program.write(self._rates, rates(step, learning_rate, settings.weight_decay, clip=1))
        program.write(self._key, rounding_key(settings.seed, step))
        # One divisor for the whole step, so that the way it is cut into micro-batches cannot matter.
        tokens = sum(window.scored for window in windows)
        program.write(self._loss_weights, np.full(self.network.rows, 1 / tokens, np.float32))
        score = Score()
        for group in in_groups(windows, self.windows_at_once):
            score += Score.of(*self.network.run(program, GRADIENTS, Batch(group, self.network.rows)))
        if settings.grad_clip:
            program.run(NORM)
            norm = self._norm(program)
            clip = settings.grad_clip / max(norm, settings.grad_clip)
            program.write(self._rates, rates(step, learning_rate, settings.weight_decay, clip))
        if UPDATE in self.graphs:
            program.run(UPDATE)
        return score, norm if settings.grad_clip else self._norm(program)

    def _norm(self, program: Program) -> float:
        return math.sqrt(program.read(self._squares)[0])
