import io
from pathlib import Path

import numpy as np
import pytest

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.graph.graph import Graph, Node
from nbllm.graph.ops import Zero
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.settings.training import LINE_SEARCHES
from nbllm.training.optimizers.base import UPDATE, OptimizerStoppedError
from nbllm.training.optimizers.lbfgs import Lbfgs
from tests.peers.tools import import_peer
from tests.support import TINY, logged

START = np.array([-1.2, 1, -0.5, 0.7, 1.4])


def rosenbrock(x):
    rise = x[1:] - x[:-1] ** 2
    gradient = np.append(-400 * x[:-1] * rise - 2 * (1 - x[:-1]), 0) + np.append(0, 200 * rise)
    return (100 * rise**2 + (1 - x[:-1]) ** 2).sum(), gradient


class Problem:
    """A function of a vector that lies in two tensors."""

    def __init__(self, function=rosenbrock, start=START, **settings):
        self.function, self.settings = function, nbllm.FinetuneSettings(optimizer="lbfgs", **settings)
        self.weights = [Tensor("x", x.shape, role=Role.WEIGHT, load=x.copy) for x in np.split(start, [1])]
        self.gradients = [weight.like("gradient", Role.STATE) for weight in self.weights]
        self.lbfgs = Lbfgs(self.weights, self.settings, schedule=None)
        updates = [nodes[0] for nodes, _ in map(self.lbfgs.update, self.weights, self.gradients)]
        graphs = self.lbfgs.graphs | {UPDATE: Graph(updates + [Node(Zero(), (x,)) for x in self.gradients])}
        self.program = Program(plan_memory(schedule(graphs, Placement([CpuBackend()]))))

    @property
    def x(self):
        return np.concatenate(list(map(self.program.read, self.weights))).astype(np.float64)

    def evaluate(self):
        loss, gradient = self.function(self.x)
        for tensor, part in zip(self.gradients, np.split(gradient, [1]), strict=True):
            self.program.write(tensor, self.program.read(tensor) + part)
        return float(loss)

    def iterate(self):
        """Gives the status with which it stops, if it does."""
        try:
            self.lbfgs.step(self.program, self.evaluate, done=0, total=0)
        except (OptimizerStoppedError, nbllm.Cancel) as stop:
            return str(stop) or "cancelled"
        return None

    def minimize(self, limit=500):
        return next(filter(None, (self.iterate() for _ in range(limit))), None)


@pytest.mark.parametrize("size", [2, 5])
@pytest.mark.parametrize("line_search", LINE_SEARCHES)
def test_rosenbrock_ends_at_scipys_answer(line_search, size):
    optimize = import_peer("scipy.optimize")
    expected = optimize.minimize(
        optimize.rosen, START[:size], jac=optimize.rosen_der, method="L-BFGS-B", tol=1e-12
    )
    problem = Problem(start=START[:size], line_search=line_search)
    assert problem.minimize() == "converged"
    assert problem.x == pytest.approx(expected.x, abs=1e-4)
    assert problem.lbfgs.memory["iterations"] < 2 * expected.nit


@pytest.mark.parametrize("line_search", LINE_SEARCHES)
def test_every_accepted_step_meets_its_conditions(line_search):
    problem, ratios = Problem(line_search=line_search, lbfgs_armijo=0.05, lbfgs_wolfe=0.3), []
    for _ in range(15):
        before = problem.x
        problem.iterate()
        (loss, gradient), (new_loss, new_gradient), step = (
            rosenbrock(before),
            rosenbrock(problem.x),
            problem.x - before,
        )
        assert new_loss < loss + 0.05 * gradient @ step
        ratios.append(new_gradient @ step / (gradient @ step))
    assert (max(ratios) <= 0.3) == (line_search != "armijo")
    assert min(ratios) >= -0.3 or line_search != "strong-wolfe"


def test_the_iteration_limit_and_invalid_parameters(tune):
    result = tune(optimizer="lbfgs", steps=3)
    assert (result.status, result.steps) == ("iteration_limit", 3)
    with pytest.raises(nbllm.NbllmError, match="lbfgs_wolfe must be between 0 and 1"):
        tune(optimizer="lbfgs", lbfgs_wolfe=1.5)


def test_a_loss_that_is_not_finite_only_shortens_the_step():
    def fenced(x):
        return (np.nan, x * np.nan) if abs(x - 1).max() > 0.25 else rosenbrock(x)

    problem = Problem(fenced, np.array([1.1, 0.9]))
    assert problem.minimize() == "converged"
    assert problem.x == pytest.approx([1, 1], abs=1e-4)


def cancel(_):
    raise nbllm.Cancel


@pytest.mark.parametrize(
    ("function", "status"), [(cancel, "cancelled"), (lambda x: (np.nan, x), "search_failed")]
)
def test_a_search_that_ends_badly_restores_the_accepted_weights(function, status):
    problem = Problem()
    problem.minimize(limit=4)
    accepted, problem.function = problem.x, function
    assert problem.iterate() == status
    assert (problem.x == accepted).all()


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 8, "model": TINY}], ids=["full", "lora"])
def test_it_fits_a_tiny_model(tune, tmp_path, settings):
    text = io.StringIO("The keeper lit the lamp at dusk and wound the clock.")
    result = tune(text=text, optimizer="lbfgs", val_split=0, context=64, **settings)
    losses = logged(tmp_path / "log.jsonl", "loss")
    assert losses == sorted(losses, reverse=True)
    assert logged(tmp_path / "log.jsonl", "accuracy")[-1] == 1
    assert losses[-1] < 0.05 or settings  # the frozen head bounds how sure an adapter can make the model
    assert result.status in ("converged", "iteration_limit", "search_failed")


def test_cancelling_inside_a_search_loses_nothing(tune):
    common, trials = {"optimizer": "lbfgs", "steps": 6, "micro_batch_size": 128}, []

    def on_progress(progress):
        trials.append(progress.phase)
        if trials.count("train") == 3 and trials[-2:] == ["search"] * 2:
            raise nbllm.Cancel

    whole = tune(output="whole.gguf", **common)
    assert (whole.status, tune(on_progress=on_progress, **common).steps) == ("iteration_limit", 3)
    assert Path(tune(resume=True, **common).output).read_bytes() == Path(whole.output).read_bytes()
