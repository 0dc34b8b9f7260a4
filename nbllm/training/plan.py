"""Fits a training run into memory, or says what would."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbllm import cluster
from nbllm.errors import NbllmError
from nbllm.evaluation.scoring import with_room_to_share
from nbllm.formats.model_file import ModelFile
from nbllm.models.body import Body
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.weights import Weights
from nbllm.planning.budget import Budget, Plan, micro_batches, note_compromises
from nbllm.planning.placement import Placed
from nbllm.planning.timing import graph_timer
from nbllm.settings import FinetuneSettings
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT
from nbllm.settings.training import DEFAULT_LORA_RANK, OBJECTIVES
from nbllm.training.data import TrainingData
from nbllm.training.distributed import ShardedStep
from nbllm.training.inputs import Inputs
from nbllm.training.optimizers.base import NORM, UPDATE, Optimizer, optimizer_class
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.selection import choose_weights, uses_lora
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


def plan_training(
    inputs: Inputs,
    optimizer: Optimizer,
    given: FinetuneSettings,
    dry_run: bool = False,
    assumed_gpu_memory: int | None = None,
) -> Plan[Step]:
    """A resumed run keeps its threads, micro-batch and recomputation where it can."""
    settings = inputs.settings
    resumed = inputs.resumed
    if resumed and settings.threads <= 0 and resumed["threads"] <= cluster.current().default_threads:
        settings = replace(settings, threads=resumed["threads"])
    budget = Budget(settings, assumed_gpu_memory, inputs.cpu_products)
    earlier = (resumed["windows_at_once"], resumed["recompute"]) if resumed else None
    plan = budget.choose(candidate_steps(inputs.weights, optimizer, inputs.data, settings, earlier))
    _note_surprises(inputs, plan)

    def suggestions() -> str:
        if inputs.weights.tuning.keeps_types:
            return "A lower -c needs less memory for activations. Without --steps, the model is only rounded."
        as_given = replace(given, objective=settings.objective)  # the data may have chosen it
        leaner = memory_suggestions(inputs.model, inputs.data, as_given, budget, plan)
        if given.context is None and inputs.data.context > LONGEST_DEFAULT_CONTEXT:
            cause = f"The longest sample needs windows of {inputs.data.context:,} tokens."
            return f"{cause} -c {LONGEST_DEFAULT_CONTEXT} leaves out the samples that are longer. {leaner}"
        return leaner

    if not dry_run:
        return budget.checked(plan, suggestions)
    problem = budget.refusal(plan, suggestions)
    if problem is None:
        note_compromises(plan)
    elif plan.placed.refused or settings.max_memory:
        raise NbllmError(problem)
    else:  # the plan may be for a machine with more memory
        log.warning("%s", problem)
    return plan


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
        seconds /= 1 - (step.objective.settings.replay or 0)
    return seconds * step.optimizer.gradients_per_step


def candidate_steps(
    weights: Weights,
    optimizer: Optimizer,
    data: TrainingData,
    settings: FinetuneSettings,
    earlier: tuple[int, bool] | None = None,
) -> Iterator[Step]:
    """They differ only by rounding. An `earlier` micro-batch comes first, and slow recomputation last."""
    ranks = cluster.current().size
    own_windows = -(-data.windows_per_step // ranks) * data.replies_per_window
    sizes = micro_batches(
        settings, data.window_length if settings.learns_from_feedback else data.context, own_windows
    )
    sizes = with_room_to_share(sizes, data.training, own_windows, settings)
    if settings.micro_batch_size is None and not (optimizer.is_full_batch or settings.reward):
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
        body = Body(weights, windows * data.window_length, data.context, share_prefix=settings.share_prefix)
        objective = pkgutil.resolve_name(OBJECTIVES[settings.chosen_objective])(data, settings)
        yield step_class(body, objective, optimizer, windows, windows < own_windows, recompute, data.replay)


def _note_surprises(inputs: Inputs, plan: Plan[Step]) -> None:
    settings = inputs.settings
    resumed = inputs.resumed
    data = inputs.data
    step = plan.work
    if resumed and (step.windows_at_once, plan.threads) != (resumed["windows_at_once"], resumed["threads"]):
        log.info(
            "-ub or -t differs from the checkpoint's, so the result may differ in its last bits from "
            "that of an unbroken run."
        )
    if data.windows_per_step < cluster.current().size:
        way_out = "Raise --batch-samples" if settings.learns_from_feedback else "Raise -b or lower -c"
        log.warning("A step has fewer windows than there are ranks, so some are idle. %s.", way_out)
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


def memory_suggestions(
    model: ModelFile, data: TrainingData, settings: FinetuneSettings, budget: Budget, refused: Plan[Step]
) -> str:
    """These change the result, so the choice is the user's. `settings` are as given, without defaults."""
    offers = []
    sizes = set()
    for flags, changes in _leaner_settings(model, settings):
        try:
            leaner = replace(settings, **changes)
            leaner = leaner.with_defaults(uses_lora(model, leaner))
            weights = choose_weights(model, leaner)
            optimizer = optimizer_class(leaner)(
                weights.trained, leaner, Schedule(leaner, data.steps_per_epoch)
            )
            plan = budget.choose(candidate_steps(weights, optimizer, data, leaner))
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
