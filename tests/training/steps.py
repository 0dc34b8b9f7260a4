"""A step's graphs, for the tests that look at them and train nothing."""

import nbllm
from nbllm.methods.supervised import CrossEntropy
from nbllm.models.body import Body
from nbllm.models.selection import choose_weights
from nbllm.training.optimizers.first_order import AdamW
from nbllm.training.step import Step


def adamw_step(model, rows, **settings):
    settings = nbllm.FinetuneSettings(**settings)
    weights = choose_weights(model, settings)
    optimizer = AdamW(weights.trained, settings, schedule=None)
    return Step(Body(weights, rows), CrossEntropy(None, settings), optimizer)
