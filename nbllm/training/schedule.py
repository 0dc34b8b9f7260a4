"""The learning rate over a run."""

from nbllm.settings import FinetuneSettings


def learning_rate(settings: FinetuneSettings, epoch: int, epochs: int) -> float:
    """llama-finetune's rule, constant within an epoch. Epochs count from 0 here."""
    first, last, span = settings.learning_rate, settings.learning_rate_min, settings.decay_epochs
    if last <= 0:
        return first
    if last >= first:
        return first if epoch < span else last
    span = span if 0 < span < epochs else epochs
    return float(first * (last / first) ** (epoch / span)) if epoch < span else last
