"""The learning rate over a run."""

import math

from nbllm.settings import FinetuneSettings


class Schedule:
    def __init__(self, settings: FinetuneSettings, steps_per_epoch: int) -> None:
        self._settings = settings
        self._steps_per_epoch = steps_per_epoch

    def rate(self, done: int, steps: int) -> float:
        """Gives the rate of the step after `done` of all the `steps`. It is never zero."""
        settings = self._settings
        per_epoch = self._steps_per_epoch
        rate = settings.peak_rate
        warmup = settings.warmup
        assert rate is not None and warmup is not None, "the settings must have their defaults"
        warmup = round(warmup * steps if warmup < 1 else warmup)
        if settings.schedule == "exponential":
            rate = self._exponential(rate, done // per_epoch, math.ceil(steps / per_epoch))
        elif settings.schedule != "constant":
            end = min(steps, settings.decay_epochs * per_epoch) if settings.decay_epochs > 0 else steps
            fallen = min(1, max(0, done - warmup) / max(1, end - warmup))
            if settings.schedule == "cosine":
                fallen = (1 - math.cos(math.pi * fallen)) / 2
            rate += (max(0, settings.learning_rate_min) - rate) * fallen
        return rate * min(1, (done + 1) / (warmup + 1))

    def _exponential(self, first: float, epoch: int, epochs: int) -> float:
        """llama-finetune's rule, constant within an epoch."""
        last = self._settings.learning_rate_min
        span = self._settings.decay_epochs
        if last >= first:
            return first if epoch < span else last
        span = span if 0 < span < epochs else epochs
        return float(first * (last / first) ** (epoch / span)) if epoch < span else last
