"""A new optimizer is one class and its row in the table."""

from pathlib import Path

import numpy as np
import pytest

from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Combine, Dot
from nbllm.settings.training import OPTIMIZERS
from nbllm.training.optimizers.base import Optimizer
from tests.support import changes, relative_error
from tests.training.test_resuming import cancel_at

BETA = 0.75


class MovingAverage(Optimizer):
    """Steps along an exponential moving average of the gradient."""

    def __init__(self, weights, settings, schedule):
        super().__init__(weights, settings, schedule)
        self.mixing, self.moving = (Tensor(name, (2,), role=Role.INPUT) for name in ("mixing", "moving"))

    def update(self, weight, gradient):
        average = weight.like(f"{weight.name}.average", Role.STATE)
        nodes = [
            Node(Dot(), (self.squares,), (gradient, gradient)),
            Node(Combine(), (average,), (gradient, self.mixing)),
            Node(Combine(), (weight,), (average, self.moving)),
        ]
        return nodes, [average]

    def scalars(self, step, rate, clip):
        return {self.mixing: np.float32([BETA, (1 - BETA) * clip]), self.moving: np.float32([1, -rate])}


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "average", f"{__name__}:MovingAverage")


@pytest.mark.parametrize(
    "more", [{}, {"grad_clip": 0.1}, {"batch_size": 64, "micro_batch_size": 32}], ids=str
)
def test_it_trains_as_sgd_with_momentum_does(tune, small_model, more):
    toy = changes(tune(optimizer="average", learning_rate=0.4, steps=5, **more), small_model)
    sgd = tune(optimizer="sgd", momentum=BETA, learning_rate=0.4 * (1 - BETA), steps=5, **more)
    for name, expected in changes(sgd, small_model).items():
        assert relative_error(toy[name], expected) < 1e-3


def test_its_state_is_kept_in_checkpoints(tune):
    settings = {"optimizer": "average", "learning_rate": 0.4, "steps": 5}
    whole = tune(output="whole.gguf", **settings)
    assert tune(on_progress=cancel_at(2), **settings).steps == 2
    assert Path(tune(resume=True, **settings).output).read_bytes() == Path(whole.output).read_bytes()
