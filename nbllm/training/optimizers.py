"""Chooses each weight's optimizer step, and gives the inputs that change from step to step."""

import zlib

import numpy as np

from nbllm.dtypes import Array
from nbllm.graph.tensor import Tensor
from nbllm.graph.updates import AdamW, AdamW8bit, Sgd, Update
from nbllm.settings import FinetuneSettings

RATES = 5


def update_for(weight: Tensor, settings: FinetuneSettings) -> Update:
    stream = zlib.crc32(weight.name.encode())
    if settings.optimizer == "sgd":
        return Sgd(stream, settings.momentum)
    # Vectors are too small for their moments to matter.
    return AdamW8bit(stream) if settings.optimizer == "adamw8bit" and len(weight.shape) > 1 else AdamW(stream)


def rates(step: int, learning_rate: float, decay: float, clip: float) -> Array:
    """Steps count from 1."""
    unbias = [1 / (1 - beta**step) for beta in (AdamW.beta1, AdamW.beta2)]
    return np.array([learning_rate, 1 - learning_rate * decay, clip, *unbias], np.float32)


def rounding_key(seed: int, step: int) -> Array:
    return np.random.SeedSequence([seed, step]).generate_state(1).view(np.int32)
