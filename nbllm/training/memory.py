"""Fits a training run into memory, or says what would."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from nbllm import cluster
from nbllm.errors import NbllmError
from nbllm.evaluation.budget import Budget, Choice
from nbllm.evaluation.preparation import micro_batches
from nbllm.formats.model_file import ModelFile
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.network import Network
from nbllm.models.weights import Tuning
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_LORA_RANK
from nbllm.training.data import TrainingData
from nbllm.training.selection import choose_tuning, uses_lora
from nbllm.training.sharded_step import ShardedStep
from nbllm.training.step import DescentStep, LbfgsStep, TrainingStep
from nbllm.units import format_bytes


def ways_to_step(
    model: ModelFile,
    tuning: Tuning,
    data: TrainingData,
    settings: FinetuneSettings,
    earlier: tuple[int, bool] | None = None,
) -> Iterator[TrainingStep]:
    """They differ only by rounding. An `earlier` micro-batch comes first, and slow recomputation last."""
    ranks = cluster.current().size
    own_windows = -(-data.windows_per_step // ranks)
    sizes = micro_batches(settings, data.context, own_windows)
    if settings.micro_batch_size is None and settings.optimizer != "lbfgs":
        sizes.append(own_windows)  # more activations, but no sums of gradients
    recomputes = [False, True] if settings.recompute is None else [settings.recompute]
    if 0 < (settings.micro_batch_size or 0) < data.context:
        recomputes = recomputes[-1:]
    ways = [(windows, recompute) for recompute in recomputes for windows in sizes]
    if earlier and settings.micro_batch_size is None:
        ways = [(min(earlier[0], own_windows), each) for each in recomputes if each >= earlier[1]] + ways
    kind = LbfgsStep if settings.optimizer == "lbfgs" else ShardedStep if ranks > 1 else DescentStep
    for windows, recompute in dict.fromkeys(ways):
        network = Network(model, windows * data.window_length, tuning, data.context)
        yield kind(network, settings, windows, windows < own_windows, recompute)


def _leaner_settings(model: ModelFile, settings: FinetuneSettings) -> Iterator[tuple[str, dict[str, Any]]]:
    if settings.recompute is False:
        yield "--recompute", {"recompute": True}
    if settings.micro_batch_size is not None:
        yield "no -ub", {"micro_batch_size": None}
    if settings.grad_clip:
        yield "--grad-clip 0", {"grad_clip": 0}
    yield "--offload-optimizer", {"offload_optimizer": True}
    yield "--dtype bf16", {"dtype": "bf16"}
    if settings.optimizer == "adamw":
        yield "-opt adamw8bit", {"optimizer": "adamw8bit"}
        yield "--dtype bf16 -opt adamw8bit", {"dtype": "bf16", "optimizer": "adamw8bit"}
    yield "--dtype bf16 -opt sgd", {"dtype": "bf16", "optimizer": "sgd", "momentum": 0}
    quarter = max(1, (settings.last_layers or Hyperparameters(model).layers) // 4)
    yield f"--last-layers {quarter}", {"last_layers": quarter}
    rank = (settings.lora_rank or DEFAULT_LORA_RANK) // 4 if uses_lora(model, settings) else DEFAULT_LORA_RANK
    flags = f"--lora-rank {rank}" + " without --full" * settings.full
    yield flags, {"lora_rank": rank, "full": False, "out_type": None}


def ways_out(
    model: ModelFile,
    data: TrainingData,
    settings: FinetuneSettings,
    budget: Budget,
    refused: Choice[TrainingStep],
) -> str:
    """These change the result, so the choice is the user's. `settings` are as given, without defaults."""
    offers, sizes = [], set()
    for flags, changes in _leaner_settings(model, settings):
        try:
            leaner = replace(settings, **changes)
            leaner = leaner.with_defaults(uses_lora(model, leaner))
            choice = budget.choose(ways_to_step(model, choose_tuning(model, leaner), data, leaner))
        except NbllmError:  # it conflicts with another setting
            continue
        size = choice.bytes_in(refused.placed.refused)
        if size < refused.scarce_bytes and size not in sizes:
            sizes.add(size)
            offers.append(f"{flags} needs {format_bytes(size)}" + " and fits" * choice.runs)
    options = f"Leaner ways: {'; '.join(offers)}. " if offers else ""
    return f"{options}A lower -c cuts the activations, and LoRA on a quantized file cuts the weights."
