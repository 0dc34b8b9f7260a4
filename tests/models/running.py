"""A model's forward and backward passes on some samples, in nbllm and in float64 NumPy."""

from dataclasses import asdict

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.graph import ops, passes
from nbllm.graph.autodiff import differentiate
from nbllm.graph.tensor import Role
from nbllm.inference.scoring import TokenLosses
from nbllm.models.body import Body
from nbllm.models.weights import Tuning, Weights
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.precision import EXACT
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.text.batches import Batch, Segment
from tests.backends.cases import REFERENCES


class Passes:
    """The samples are packed into one batch with some padding. Gradients are of Σ losses · upstream."""

    def __init__(self, model, samples, context=1, precision=EXACT):
        count = sum(len(sample) - 1 for sample in samples)
        self.batch = Batch([Segment(x, np.ones(len(x) - 1, bool)) for x in samples], count + 3)
        self.weights = Weights(model, Tuning(trained=frozenset(model.tensors)))
        self.forward = forward = TokenLosses(Body(self.weights, count + 3, context))
        self.upstream = np.random.default_rng(0).normal(size=count).astype(np.float32)
        upstream = forward.losses.like("upstream", Role.INPUT)
        loss = forward.graph.nodes[-1]
        sums = {weight: weight.like("gradient", Role.STATE) for weight in self.weights.values()}
        graph, _ = differentiate(forward.graph, forward.losses, upstream, list(sums), sums)
        logits = graph.apply(ops.Linear(), *loss.inputs[:2], name="logits")
        logits.role = Role.RESULT
        program = Program(
            plan_memory(schedule({"both": passes.in_training(graph)}, Placement([CpuBackend(0, precision)])))
        )
        program.write(upstream, np.pad(self.upstream, (0, 3)))
        self.losses, _ = forward.run(program, "both", self.batch)
        self.logits = program.read(logits)[:count]
        cap = loss.op.cap
        self.logits = cap * np.tanh(self.logits / cap) if cap else self.logits
        self.gradients = {x.name: program.read(sums[x]).reshape(model.tensors[x.name].shape) for x in sums}

    def slope(self, directions):
        """A finite difference with an imaginary step, through the reference ops. Also the losses."""
        values = {tensor: self.batch.input(*key) for key, tensor in self.forward.body.blocks.inputs.items()}

        def value(x):
            if (whole := x.root).load:
                step = 1e-30j * directions[whole.name].reshape(whole.shape) if whole.name in directions else 0
                return (whole.load().astype(np.float64) + step)[x.index]
            return values[x.root][x.index]

        for node in self.forward.graph.nodes:
            results = REFERENCES[type(node.op)](*map(value, node.inputs), **asdict(node.op))
            values.update(zip(node.outputs, results, strict=True))
        losses = values[self.forward.losses][: self.batch.count]
        return losses.imag @ self.upstream / 1e-30, losses.real
