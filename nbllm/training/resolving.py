"""Decides every default of a run. A resumed run takes them from its checkpoint."""

import logging
import math
import pkgutil
import statistics
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from nbllm import cluster
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.datasets.notices import RecordError
from nbllm.datasets.pack.preparation import sample_limit
from nbllm.datasets.pack.splitting import label_count
from nbllm.datasets.read.files import DataFile
from nbllm.dtypes import BLOCK_TYPES
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.chat_format import TEMPLATE_KEY
from nbllm.formats.model_file import ModelFile
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.selection import uses_lora
from nbllm.models.weights import Weights
from nbllm.runtime.precision import Products
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_REPLAY, METHODS
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.material import Material
from nbllm.training.optimizers.base import optimizer_class
from nbllm.training.replay import CALL_TOKENS, prompts_that_fit
from nbllm.training.run import Choices, Conventions, Length, Run

log = logging.getLogger(__name__)

#: For a width of 4,096 or more, and for the narrowest models.
WIDE_LORA_RATE = 2e-4
MOST_LORA_RATE = 2e-3
#: At four times this, a model with small weights lost skills that the replay could not hold.
MOST_RATE_OVER_WEIGHT = 0.01
SAMPLED_MATRICES = 9
#: For the weights themselves. Adafactor's is a share of each tensor's size.
FULL_RATE = 2e-5
ADAFACTOR_RATE = 3e-4
#: The shares of a run over which the rate rises.
LORA_WARMUP = 0.03
FULL_WARMUP = 0.1
#: An adapter does best at about so many times the rate of the weights themselves.
LORA_OVER_FULL = 70
SGD_GUESS = 1e-2
USUAL_LENGTH = Length(epochs=2, most_epochs=2)
FULL_BATCH_LENGTH = Length(epochs=100, most_epochs=100)
#: A few records get smaller steps, and then more epochs, until the run has about enough steps.
FEW_RECORDS_LENGTH = Length(epochs=2, most_epochs=8, enough_steps=120)
SMALLEST_CONTEXT = 128
#: An adapter needs about so many steps for each label. To get them it takes more epochs, and a higher rate.
STEPS_FOR_A_LABEL = 16
MOST_LABEL_EPOCHS = 4
MANY_LABELS_RATE = 1.5
#: With fewer rows in a window, packing them in random order would leave much of it empty.
FEWEST_MIXED_ROWS = 4
#: A template that needs more tokens to offer two tools would raise the memory of every step.
LONGEST_TOOL_REQUEST = 1024


def _weight_size(model: ModelFile) -> float:
    """Gives the typical size of a weight in the blocks, from the first rows of a few matrices."""
    matrices = [x for name, x in model.tensors.items() if name.startswith("blk.") and len(x.shape) > 1]
    sampled = matrices[:: math.ceil(len(matrices) / SAMPLED_MATRICES) or 1]
    return statistics.median([float(np.std(next(each.float_pieces()))) for each in sampled] or [0.0])


def default_lora_rate(model: ModelFile) -> float:
    """A narrower model learns best at a higher rate, unless its weights are small."""
    by_width = WIDE_LORA_RATE * 4096 / Hyperparameters(model).width
    rate = min(MOST_LORA_RATE, by_width, MOST_RATE_OVER_WEIGHT * _weight_size(model))
    return float(f"{max(WIDE_LORA_RATE, rate):.2g}")


def usual_rate(settings: FinetuneSettings, weights: Weights) -> float:
    """Gives the rate near which the best one tends to lie for such a run."""
    if settings.optimizer == "sgd":
        return SGD_GUESS
    if settings.optimizer == "adafactor" and not weights.tuning.adapters:
        return ADAFACTOR_RATE
    rate = default_lora_rate(weights.model)
    return rate if weights.tuning.adapters else rate / LORA_OVER_FULL


def with_method(given: FinetuneSettings, first_file: DataFile) -> FinetuneSettings:
    """The data chooses the method if no flag does."""
    settings = given
    if given.has_default_objective:
        suited = (
            name for name, path in METHODS.items() if pkgutil.resolve_name(path).suits(first_file, given)
        )
        settings = replace(given, objective=next(suited, None))
    settings.method.check(settings)
    return settings


def _filled(settings: FinetuneSettings, values: Mapping[str, Any]) -> FinetuneSettings:
    """Gives each setting that is unset its value, unless that conflicts with a given one."""
    for name, value in values.items():
        if getattr(settings, name, True) is None:
            with suppress(SettingError, TypeError):
                settings = replace(settings, **{name: value})
    return settings


def as_it_began(given: FinetuneSettings, model: ModelFile, saved: Checkpoint | None) -> FinetuneSettings:
    """Fills in from a checkpoint what the user has left to the defaults."""
    settings = _filled(given, {"keep_best": None if given.patience is None else True})
    if saved is None:
        return settings
    chosen_by_others = ["objective"]
    if given.lora is not None or not uses_lora(model, given):
        chosen_by_others += ["lora_rank", "lora_alpha"]
    return _filled(
        settings, {name: x for name, x in saved.run.settings.items() if name not in chosen_by_others}
    )


def with_rates(settings: FinetuneSettings, model: ModelFile) -> FinetuneSettings:
    """Fills in the defaults that depend on the model and the method, and not on the data."""
    is_lora = uses_lora(model, settings)
    usual: dict[str, Any]
    if is_lora:
        rate = WIDE_LORA_RATE if settings.optimizer == "sgd" else default_lora_rate(model)
        usual = {"learning_rate": rate, "schedule": "linear", "warmup": LORA_WARMUP, "grad_clip": 1.0}
    else:
        rate = ADAFACTOR_RATE if settings.optimizer == "adafactor" else FULL_RATE
        usual = {"learning_rate": rate, "schedule": "linear", "warmup": FULL_WARMUP, "grad_clip": 0}
        if settings.learning_rate is not None:
            usual["warmup"] = 0
        if settings.learning_rate_min > 0:
            usual["schedule"] = "exponential"
        elif settings.learning_rate is not None:  # a given rate is used as it is, as in llama-finetune
            usual["schedule"] = "constant"
    return _filled(settings, settings.method.defaults(usual, settings, is_lora))


def _context_for_few_records(material: Material) -> int:
    """A step is one window, so this halves the context while the steps are too few and every sample fits."""
    context = material.context
    longest = max(int(corpus.sequences["tokens"].max()) for corpus in material.corpora.every)
    trained_tokens = FEW_RECORDS_LENGTH.epochs * len(material.corpora.training)
    while trained_tokens / context < FEW_RECORDS_LENGTH.enough_steps and context // 2 >= max(
        SMALLEST_CONTEXT, longest
    ):
        context //= 2
    return context


def _label_count(material: Material, settings: FinetuneSettings) -> int:
    """Counts the different replies that a new adapter is to learn, or gives 0 if they are no closed set."""
    is_new_adapter = material.weights.tuning.adapters and settings.lora is None
    return (
        label_count(material.corpora.training) if is_new_adapter and settings.chosen_objective == "sft" else 0
    )


def _epochs_for_labels(labels: int, steps_per_epoch: float) -> int:
    wanted_steps = STEPS_FOR_A_LABEL * labels
    if wanted_steps <= FEW_RECORDS_LENGTH.enough_steps:
        return FEW_RECORDS_LENGTH.epochs
    return int(
        np.clip(math.ceil(wanted_steps / steps_per_epoch), FEW_RECORDS_LENGTH.epochs, MOST_LABEL_EPOCHS)
    )


def _default_batch_size(context: int) -> int:
    ranks = cluster.current().size
    if ranks > 1:
        log.info("A step is one window for each rank. Give -b for a result that is the same on any number.")
    return ranks * context


def _cpu_products(weights: Weights, settings: FinetuneSettings) -> Products:
    if not settings.rounds_training_steps:
        return "f32"
    is_quantized = any(weight.dtype in BLOCK_TYPES for weight in weights.values())
    return cluster.current().agreed(fastest_products(is_quantized))


def _mixes_replay(weights: Weights, settings: FinetuneSettings) -> bool:
    """A model that is updated in the backward pass cannot sum two batches."""
    is_updated_at_once = not (weights.tuning.adapters or settings.grad_clip)
    takes_no_term = (
        is_updated_at_once or settings.optimizer == "lbfgs" or not settings.method.has_cross_entropies
    )
    return bool(settings.method.packs_windows and takes_no_term)


def _default_replay(
    settings: FinetuneSettings, material: Material, context: int, is_mixed: bool
) -> tuple[float, bool]:
    """Gives the share to replay, and whether it is 0 because the data is a style."""
    model = material.weights.model
    has_room = DEFAULT_REPLAY + sum(share for _, share in settings.mix) <= 0.99
    if not (has_room and (TEMPLATE_KEY in model.metadata or model.serving)):
        return 0.0, False
    if settings.method.learns_a_style(material):
        log.info("The data is ordinary chat, so its style is learnt for all prompts and nothing is replayed.")
        return 0.0, True
    try:
        prompts_that_fit(material.general_prompts, context, is_mixed)
    except (NbllmError, RecordError) as error:
        log.warning("Nothing is replayed, so the model may forget how to chat. %s", str(error))
        return 0.0, False
    return DEFAULT_REPLAY, False


def _replays_calls(settings: FinetuneSettings, material: Material) -> bool:
    """Data that offers tools shows by itself how they are to be called."""
    if material.corpora.training.tally.has_tools or not material.tool_requests:
        return False
    longest = max(len(prompt) for group in material.tool_requests for prompt in group)
    return longest + CALL_TOKENS <= min(LONGEST_TOOL_REQUEST, sample_limit(material.weights.model, settings))


def resolve(
    settings: FinetuneSettings, material: Material, conventions: Conventions, saved: Checkpoint | None
) -> Run:
    weights = material.weights
    has_default_rate = settings.learning_rate is None and settings.optimizer != "sgd"
    settings = with_rates(settings, weights.model)
    context = material.context
    corpus = material.corpora.training
    mixes_lengths = False
    length = USUAL_LENGTH
    batch_size = settings.batch_size
    if optimizer_class(settings).is_full_batch:
        length = FULL_BATCH_LENGTH
    elif settings.method.packs_windows:
        if corpus.tally.has_replies:
            length = FEW_RECORDS_LENGTH
            if settings.context is None and batch_size is None:
                context = _context_for_few_records(material)
        batch_size = batch_size or _default_batch_size(context)
        if labels := _label_count(material, settings):
            mixes_lengths = FEWEST_MIXED_ROWS * len(corpus) <= context * len(corpus.sequences)
            length = msgspec.structs.replace(
                length, epochs=_epochs_for_labels(labels, len(corpus) / batch_size)
            )
            if has_default_rate and length.epochs > FEW_RECORDS_LENGTH.epochs:
                rate = MANY_LABELS_RATE * usual_rate(settings, weights)
                settings = replace(settings, learning_rate=float(f"{rate:.2g}"))
    is_mixed = _mixes_replay(weights, settings)
    replay = settings.replay
    is_style = False
    if replay is None:
        replay, is_style = _default_replay(settings, material, context, is_mixed)
    replays_calls = bool(replay) and not is_mixed and _replays_calls(settings, material)
    settings = replace(
        settings, objective=settings.chosen_objective, context=context, batch_size=batch_size, replay=replay
    )
    if saved:
        return Run(settings, conventions, saved.run.choices)
    products = _cpu_products(weights, settings)
    rounds_scores = products == "int8"
    choices = Choices(products, length, is_style, is_mixed, rounds_scores, mixes_lengths, replays_calls)
    return Run(settings, conventions, choices)
