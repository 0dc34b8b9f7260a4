"""What a run would do, for --dry-run."""

import math
from dataclasses import dataclass

from nbllm import cluster, file_guards
from nbllm.formats.model_file import block_of
from nbllm.graph import ops
from nbllm.inference.scoring import SCORE
from nbllm.jobs.finetune import open_run
from nbllm.planning.budget import Plan
from nbllm.planning.timing import float32_speed
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.training.method import Preparation
from nbllm.training.one_file import check_one_file_fits, may_dither, one_file_bytes
from nbllm.training.outputs import Outputs, result_bytes
from nbllm.training.pace import (
    EVALUATION_SHARE,
    WRITTEN_BYTES_PER_S,
    evaluation_intervals,
    general_check_seconds,
)
from nbllm.training.plan import plan_training, step_seconds, timer_for
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.units import parse_duration

#: The check for forgetting takes about as long as training on so many tokens.
GENERAL_CHECK_TOKENS = 5000
#: What merging costs for each weight, as so many float32 operations on the CPU. Only the trained adapter
#: shows whether dithering (1,000) or noise shaping (3,000) is needed, so a quick merge counts as their mean.
QUICK_MERGE_COST = 2000
#: Error feedback has a cost for each token of its data, and one for each column of the weight's matrix.
FEEDBACK_COST_PER_TOKEN = 7.5
FEEDBACK_COST_PER_COLUMN = 20


@dataclass(frozen=True, kw_only=True)
class FinetunePlan:
    status: str
    output: str
    steps: int
    tokens_trained: int
    trainable_parameters: int
    #: Up to the verdict, with a merge by dithering or noise shaping. None if a card is only assumed.
    estimated_seconds: float | None
    #: What that merge adds if the tuning turns out to need error feedback.
    error_feedback_seconds: float
    #: All buffers, and the process around them. A teacher or the closing rounding counts if it needs more.
    planned_memory_mib: float
    fits: bool
    #: How many tokens are processed at once. Fewer need less memory.
    micro_batch_size: int
    recompute: bool
    devices: list[str]
    gpu_layers: int
    #: The names of the weights in each buffer type.
    placement: dict[str, list[str]]
    #: In one step: the device of each run of ops between two changes of device.
    splits: list[str]
    #: In one step.
    copies: int
    copied_bytes: int
    #: Bytes by buffer type and purpose.
    buffers: dict[str, dict[str, int]]


@file_guards.job(dry_run=True)
def plan_finetune(
    model: PathLike,
    text: DataSource,
    output: PathLike | None = None,
    settings: FinetuneSettings | None = None,
    *,
    assume_gpu: int | None = None,
    on_progress: OnProgress | None = None,
) -> FinetunePlan:
    """What `finetune` would do. `assume_gpu` plans for one card of so many bytes, present or not."""
    with cluster.together("plan", settings := settings or FinetuneSettings()):
        training, outputs = open_run(model, text, output, settings, on_progress)
        plan = plan_training(training, dry_run=True, assumed_gpu_memory=assume_gpu)
        return _outline(training, plan, training.method.preparation(plan, assume_gpu), outputs)


def _steps_and_seconds(
    training: Training, plan: Plan[Step], preparation: Preparation, outputs: Outputs
) -> tuple[int, float | None]:
    """Gives the steps, and their seconds with the checks."""
    data = training.data
    settings = training.settings
    work = plan.work
    seconds = timer_for(data, plan.placed, work.body)
    if seconds is None:
        return data.steps, None
    step = step_seconds(data, work, seconds)
    batches = sum(math.ceil(len(windows) / work.windows_at_once) for windows in data.scored.values())
    scoring = min(batches * seconds(work.held_out.name), EVALUATION_SHARE * settings.max_seconds)
    preparing = min(
        len(data.held_out) * preparation.held_out_seconds, EVALUATION_SHARE * settings.max_seconds
    )
    intervals = evaluation_intervals(settings, data)
    apart = [each * step if isinstance(each, int) else parse_duration(each) for each in intervals]
    between = min(filter(None, apart), default=math.inf)
    closing = training.closing_passes
    left_over = settings.max_seconds - (1 + closing) * scoring - preparing
    scored_step = step + scoring * step / between
    prepared_step = data.windows_per_step * preparation.window_seconds
    affordable = max(  # the preparation ends with the first epoch
        left_over / (scored_step + prepared_step),
        (left_over - data.steps_per_epoch * prepared_step) / scored_step,
    )
    steps = max(1, int(min(data.steps, affordable)))
    left = steps - (training.saved.steps_done if training.saved else 0)
    passes = closing + max(1, math.ceil(left * step / between - 1e-6))
    in_steps = left * step
    if not training.saved:  # or else it is cached
        preparing += len(data.first_windows(steps)) * preparation.window_seconds
    trained_token = step / (data.windows_per_step * data.replies_per_window * data.window_length)
    scored_token = (
        seconds(SCORE) / work.body.rows / data.computed_share(work.body.rows, work.body.sharing_limit)
    )
    if data.replay:
        preparing += data.replay.rows_to_write(steps) * scored_token
    if outputs.is_quantized_next:
        passes += 1
    total = preparing + in_steps + passes * scoring
    if training.checks_forgetting:
        total += min(general_check_seconds(settings, in_steps), GENERAL_CHECK_TOKENS * trained_token)
    return steps, total


def _merging_seconds(training: Training, outputs: Outputs) -> tuple[float, float]:
    """Gives the seconds of a quick merge and of error feedback. Both run on the CPU, whatever trains."""
    matrices = [x.shape for name, x in training.model.tensors.items() if block_of(name) is not None]
    weights = sum(map(math.prod, matrices))
    tokens = training.rounding_data.expected_tokens(bool(outputs.merged))
    solving = FEEDBACK_COST_PER_COLUMN * sum(math.prod(shape) * shape[-1] for shape in matrices)
    speed = float32_speed(training.settings.threads)
    return QUICK_MERGE_COST * weights / speed, (FEEDBACK_COST_PER_TOKEN * tokens * weights + solving) / speed


def _outline(
    training: Training, plan: Plan[Step], preparation: Preparation, outputs: Outputs
) -> FinetunePlan:
    other = preparation.plan
    memory = plan.placed.memory
    weights = plan.work.weights
    homes = memory.schedule.homes
    placement = dict[str, list[str]]()
    for name, weight in weights.items():
        placement.setdefault(homes[weight].name, []).append(name)
    graphs = plan.work.graph_order(training.data.windows_per_step * training.data.replies_per_window)
    splits = [split for graph in graphs for split in memory.schedule.splits[graph]]
    nodes = [node for split in splits for node in split.nodes]
    copied = [node.outputs[0].nbytes for node in nodes if isinstance(node.op, ops.Transfer)]
    steps, seconds = _steps_and_seconds(training, plan, preparation, outputs)
    rounding = one_file_bytes(training, outputs, plan)
    dithers_first = may_dither(training, outputs)
    feedback_seconds = 0.0
    if seconds is not None:
        written = result_bytes(weights, outputs) + (training.model.nbytes if outputs.merged else 0)
        seconds += written / WRITTEN_BYTES_PER_S
        if dithers_first or rounding:
            quick_seconds, feedback_seconds = _merging_seconds(training, outputs)
            seconds += quick_seconds if dithers_first else feedback_seconds
    one_file_fits = cluster.current().on_first(
        lambda: check_one_file_fits(rounding, training.settings, dry_run=True)
    )
    return FinetunePlan(
        status="planned",
        output=str(outputs.result),
        steps=steps,
        tokens_trained=training.data.tokens_trained(steps),
        estimated_seconds=seconds,
        error_feedback_seconds=feedback_seconds if rounding and dithers_first else 0,
        trainable_parameters=weights.trainable_parameters,
        planned_memory_mib=max(plan.planned_bytes, other.planned_bytes if other else 0, rounding) / 2**20,
        fits=plan.runs and (other is None or other.runs) and one_file_fits,
        micro_batch_size=plan.work.body.rows,
        recompute=plan.work.recompute,
        devices=list(map(str, plan.placed.backends)),
        gpu_layers=plan.placed.gpu_layers,
        placement=placement,
        splits=[split.backend.name for split in splits],
        copies=len(copied),
        copied_bytes=sum(copied),
        buffers={buffer.name: dict(+usage) for buffer, usage in memory.usage.items()},
    )
