"""Fits a training run into memory, or says what would."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbllm import cluster
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.inference.scoring import with_room_to_share
from nbllm.models.body import Body
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.selection import choose_weights, uses_lora
from nbllm.models.weights import Weights
from nbllm.planning.budget import (
    Budget,
    Plan,
    micro_batches,
    note_compromises,
    pays_to_keep_packed,
)
from nbllm.planning.placement import Placed
from nbllm.planning.timing import graph_timer
from nbllm.settings import FinetuneSettings
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.settings.training import DEFAULT_LORA_RANK
from nbllm.training.data import TrainingData
from nbllm.training.distributed import ShardedStep
from nbllm.training.method import Method
from nbllm.training.optimizers.base import NORM, UPDATE, Optimizer, optimizer_class
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.resolving import with_rates
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


def _new_optimizer(weights: Weights, settings: FinetuneSettings, data: TrainingData) -> Optimizer:
    return optimizer_class(settings)(weights.trained, settings, Schedule(settings, data.steps_per_epoch))


def plan_training(
    training: Training, dry_run: bool = False, assumed_gpu_memory: int | None = None
) -> Plan[Step]:
    """A resumed run keeps its threads, micro-batch and recomputation where it can."""
    settings = training.settings
    saved = training.saved
    context = training.data.context
    machine = settings
    if saved and settings.threads <= 0 and saved.threads <= cluster.current().default_threads:
        machine = replace(settings, threads=saved.threads)
    budget = Budget(machine, assumed_gpu_memory, training.method.run.choices.cpu_precision)
    earlier = (saved.windows_at_once, saved.recompute) if saved else None
    plan = budget.choose(candidate_steps(training.weights, training.method, settings, earlier))
    _note_surprises(training, plan)

    def suggestions() -> str:
        leaner = memory_suggestions(training, budget, plan)
        if training.given.context is None and context > LONGEST_DEFAULT_CONTEXT:
            cause = f"The longest sample needs windows of {context:,} tokens."
            return f"{cause} -c {LONGEST_DEFAULT_CONTEXT} leaves out the samples that are longer. {leaner}"
        return leaner

    if not dry_run:
        return _made_faster(budget.checked(plan, suggestions), budget, training.data)
    problem = budget.refusal(plan, suggestions)
    if problem is None:
        note_compromises(plan)
    elif plan.placed.refused or settings.max_memory:
        raise NbllmError(problem)
    else:  # the plan may be for a machine with more memory
        log.warning("%s", problem)
    return _made_faster(plan, budget, training.data)


def _made_faster(plan: Plan[Step], budget: Budget, data: TrainingData) -> Plan[Step]:
    """A run that recomputes its activations is short of memory, or was asked to save it."""
    body = plan.work.body
    rows = body.rows * data.computed_share(body.rows, body.sharing_limit)
    pays = pays_to_keep_packed(rows, data.steps)
    return budget.with_packed_weights(plan) if pays and not plan.work.recompute else plan


def timer_for(data: TrainingData, placed: Placed, body: Body) -> Callable[[str], float] | None:
    """The expected seconds of a graph for a typical batch of the data. None if a card is only assumed."""
    computed = data.computed_share(body.rows, body.sharing_limit)
    scored = data.mean_targets / (computed * data.window_length)
    seconds = graph_timer(placed, data.training.mean_context, scored)
    if seconds is None:
        return None
    whole = NORM, UPDATE, "prompt", "decode"
    return lambda graph: seconds(graph) * (1 if graph.startswith(whole) else computed)


def step_seconds(data: TrainingData, step: Step, timer: Callable[[str], float]) -> float:
    graphs = step.graph_order(data.windows_per_step * data.replies_per_window)
    others = step.objective.other_runs(len([graph for graph in graphs if graph not in (NORM, UPDATE)]))
    seconds = sum(map(timer, graphs)) + sum(count * timer(graph) for graph, count in others.items())
    if data.replay:
        seconds *= 1 + data.replay.overhead
    return seconds * step.optimizer.gradients_per_step


def candidate_steps(
    weights: Weights,
    method: Method,
    settings: FinetuneSettings,
    earlier: tuple[int, bool] | None = None,
) -> Iterator[Step]:
    """Lays out a step in each way. An `earlier` micro-batch comes first, and slow recomputation last."""
    data = method.data
    optimizer = _new_optimizer(weights, settings, data)
    ranks = cluster.current().size
    own_windows = -(-data.windows_per_step // ranks) * data.replies_per_window
    sizes = micro_batches(settings, data.micro_batch_unit, own_windows)
    sizes = with_room_to_share(sizes, data.training, own_windows, settings)
    if settings.micro_batch_size is None and not (
        optimizer.is_full_batch or method.objective().varies_in_size
    ):
        sizes.append(own_windows)  # more activations, but no sums of gradients
    recomputes = [False, True] if settings.recompute is None else [settings.recompute]
    if 0 < (settings.micro_batch_size or 0) < data.context:
        recomputes = recomputes[-1:]
    layouts = [(windows, recompute) for recompute in recomputes for windows in sizes]
    if earlier and settings.micro_batch_size is None:
        layouts = [
            (min(earlier[0], own_windows), each) for each in recomputes if each >= earlier[1]
        ] + layouts
    step_class = ShardedStep if ranks > 1 else Step
    for windows, recompute in dict.fromkeys(layouts):
        rows = windows * data.window_length
        body = Body(weights, rows, data.longest_sequence, share_prefix=settings.share_prefix)
        objective = method.objective()
        yield step_class(body, objective, optimizer, windows, windows < own_windows, recompute, data.replay)


def _note_surprises(training: Training, plan: Plan[Step]) -> None:
    settings = training.settings
    saved = training.saved
    data = training.data
    step = plan.work
    if saved and (step.windows_at_once, plan.threads) != (saved.windows_at_once, saved.threads):
        log.info(
            "-ub or -t differs from the checkpoint's, so the result may differ in its last bits from "
            "that of an unbroken run."
        )
    if data.windows_per_step < cluster.current().size:
        log.warning("A step has fewer windows than there are ranks, so some are idle. %s.", data.larger_steps)
    if settings.offload_optimizer and not step.optimizer_state:
        log.info("SGD without momentum keeps no state, so there is nothing to offload.")
    if 0 < (settings.micro_batch_size or 0) < data.context:
        instead = ", and recomputes activations to save memory" if step.recompute else ""
        log.info("A micro-batch is whole windows, so it has %d tokens%s.", data.context, instead)
    elif step.recompute and not settings.recompute and plan.runs:
        log.info("Recomputing activations to fit in memory. The result stays the same.")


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
    yield "--dtype bf16 -opt adafactor", {"dtype": "bf16", "optimizer": "adafactor", "momentum": 0}
    quarter = max(1, (settings.last_layers or Hyperparameters(model).layers) // 4)
    yield f"--last-layers {quarter}", {"last_layers": quarter}
    rank = (settings.lora_rank or DEFAULT_LORA_RANK) // 4 if uses_lora(model, settings) else DEFAULT_LORA_RANK
    flags = f"--lora-rank {rank} without --full" if settings.full else f"--lora-rank {rank}"
    yield flags, {"lora_rank": rank, "full": False, "out_type": None}


def memory_suggestions(training: Training, budget: Budget, refused: Plan[Step]) -> str:
    """Lists leaner settings. They change the result, so the choice is the user's."""
    model = training.model
    settings = training.given
    offers = []
    sizes = set()
    for flags, changes in _leaner_settings(model, settings):
        try:
            leaner = with_rates(replace(settings, **changes), model)
            plan = budget.choose(candidate_steps(choose_weights(model, leaner), training.method, leaner))
        except NbllmError:  # it conflicts with another setting
            continue
        size = plan.bytes_in(refused.placed.refused)
        if size < refused.scarce_bytes and size not in sizes:
            sizes.add(size)
            offers.append(f"{flags} needs {format_bytes(size)}" + (" and fits" if plan.runs else ""))
    options = f"Leaner ways: {'; '.join(offers)}. " if offers else ""
    if settings.reward:
        options += "A lower -n, --generations or --batch-samples needs less memory for sampling replies. "
    return (
        f"{options}A lower -c needs less memory for activations, and LoRA on a quantized file needs "
        "less for weights."
    )
