"""A step's graphs, for the tests that look at them and train nothing."""

import nbllm
from nbllm.models.body import Body
from nbllm.training.objectives.cross_entropy import CrossEntropy
from nbllm.training.optimizers.adamw import AdamW
from nbllm.training.selection import choose_weights
from nbllm.training.step import Step


def adamw_step(model, rows, **settings):
    settings = nbllm.FinetuneSettings(**settings)
    weights = choose_weights(model, settings)
    optimizer = AdamW(weights.trained, settings, schedule=None)
    return Step(Body(weights, rows), CrossEntropy(None, settings), optimizer)
