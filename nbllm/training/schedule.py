"""The learning rate over a run."""

import math

from nbllm.settings import FinetuneSettings


def _exponential(settings: FinetuneSettings, first: float, epoch: int, epochs: int) -> float:
    """llama-finetune's rule, constant within an epoch."""
    last, span = settings.learning_rate_min, settings.decay_epochs
    if last >= first:
        return first if epoch < span else last
    span = span if 0 < span < epochs else epochs
    return float(first * (last / first) ** (epoch / span)) if epoch < span else last


def learning_rate(settings: FinetuneSettings, done: int, steps: int, steps_per_epoch: int) -> float:
    """For the step after `done` steps. Neither the first step nor the last has a rate of zero."""
    rate, warmup = settings.learning_rate, settings.warmup
    assert rate is not None and warmup is not None, "the settings must have their defaults"
    warmup = round(warmup * steps if warmup < 1 else warmup)
    if settings.schedule == "exponential":
        rate = _exponential(settings, rate, done // steps_per_epoch, math.ceil(steps / steps_per_epoch))
    elif settings.schedule != "constant":
        end = min(steps, settings.decay_epochs * steps_per_epoch) if settings.decay_epochs > 0 else steps
        fallen = min(1, max(0, done - warmup) / max(1, end - warmup))
        if settings.schedule == "cosine":
            fallen = (1 - math.cos(math.pi * fallen)) / 2
        rate += (max(0, settings.learning_rate_min) - rate) * fallen
    return rate * min(1, (done + 1) / (warmup + 1))
