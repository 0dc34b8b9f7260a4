"""After a run, rounds its result into one small file with the run's own data."""

import functools
import gc
import logging
import math
from contextlib import suppress
from dataclasses import replace

from nbllm.errors import NbllmError
from nbllm.formats.adapter import with_merged
from nbllm.formats.file_types import with_tensors
from nbllm.formats.keeping_types import with_tuning_kept
from nbllm.formats.rounds import rounds_of, with_rounds
from nbllm.inference.loaded import LoadedModel
from nbllm.models.lora import merged_tensors
from nbllm.planning.budget import PROCESS, Plan, host_limit
from nbllm.printing import shell_words
from nbllm.progress import OnProgress
from nbllm.quantizing.dithering import can_dither
from nbllm.quantizing.kept import Kept
from nbllm.quantizing.merging import (
    MOST_SHAPED_NOISE,
    MergedModel,
    Merging,
    dithering_for,
    write_merged,
)
from nbllm.quantizing.model import rounding_bytes
from nbllm.quantizing.stream import body_for
from nbllm.settings import FinetuneSettings
from nbllm.settings.writing import QUANTIZED_TYPES, SAME, RoundingSettings
from nbllm.training.checkpoints.store import first_values
from nbllm.training.judging import Models
from nbllm.training.outputs import Outputs
from nbllm.training.setup import Training
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


def may_dither(training: Training, outputs: Outputs) -> bool:
    return bool(outputs.merged) and can_dither(training.model, training.weights.tuning.adapters)


def one_file_bytes(training: Training, outputs: Outputs, plan: Plan[Step]) -> int:
    """Gives the memory of the process while it rounds with data, or 0 if the run cannot come to that."""
    base = training.model
    data = training.rounding_data
    if outputs.merged and base.is_quantized:
        file_bytes = base.nbytes
    elif outputs.unrounded and outputs.out_type:
        file_bytes = with_tensors(base, training.weights.export(first_values), outputs.out_type).nbytes
    else:
        return 0
    body = body_for(base, data.context)
    needed = plan.on_host[PROCESS] + rounding_bytes(
        body, data.expected_tokens(bool(outputs.merged)), file_bytes, plan.threads
    )
    return 0 if may_dither(training, outputs) and needed > host_limit(training.settings)[0] else needed


def check_one_file_fits(needed: int, settings: FinetuneSettings, dry_run: bool = False) -> bool:
    """Whether the rounding will fit. It is asked before the training, which often needs less."""
    limit, in_words = host_limit(settings)
    if needed <= limit:
        return True
    problem = (
        f"Rounding the result into one file needs about {format_bytes(needed)} of memory, and {in_words}."
    )
    if settings.out_type in QUANTIZED_TYPES:
        problem += (
            " Leave out --out-type, and make the file afterwards with `nbllm quantize -f DATA --chunks N`."
        )
    else:
        flag = "--modelfile" if settings.merged is None else "--merged"
        command = "nbllm merge --type same -f DATA --chunks N"
        problem += f" Leave out {flag}, and make the file afterwards with `{command}`."
    problem += " A lower N needs less memory."
    if settings.max_memory or not dry_run:  # a plan may be for a machine with more memory
        raise NbllmError(problem)
    log.warning("%s", problem)
    return False


def _write(
    training: Training, outputs: Outputs, plan: Plan[Step], models: Models, on_progress: OnProgress | None
) -> MergedModel:
    base = outputs.chat.applied_to(training.model)
    method = training.method
    unrounded = models.tuned
    if outputs.merged:
        base = with_merged(base, unrounded.tuning.adapters)
        tuned = merged_tensors(base, unrounded.tuning.adapters)
        file_type = SAME
        plain = with_tensors(base, tuned, SAME) if base.is_quantized else with_tuning_kept(base, tuned)
    else:
        assert outputs.out_type
        base = with_rounds(base, rounds_of(unrounded.file)[-1:])
        tuned = {name: unrounded.file.tensors[name] for name in training.weights.tuning.trained}
        file_type = outputs.out_type
        plain = with_tensors(base, tuned, file_type)

    def check(written: LoadedModel) -> Kept:
        models.forget(written)  # an earlier file may have had its name
        return method.kept(written.name, *map(models.measure, (models.before, unrounded, written)))

    data = training.rounding_data
    given = training.settings
    settings = RoundingSettings(
        threads=given.threads,
        max_memory=given.max_memory,
        seed=given.seed,
        gpu_layers=given.gpu_layers,
        devices=given.devices,
    )
    merging = Merging(
        base, tuned, plain, file_type, unrounded, data, check, way_to_keep_tuning(training, outputs)
    )
    if may_dither(training, outputs):
        only_dithers = not one_file_bytes(training, outputs, plan)
        most_noise = math.inf if only_dithers else MOST_SHAPED_NOISE
        dithering = dithering_for(base, unrounded.tuning.adapters, settings, most_noise)
        merging = replace(merging, dithering=dithering, only_dithers=only_dithers)
    windows = functools.cache(lambda: method.rounding_windows(unrounded, on_progress))
    merging = replace(merging, rounding_windows=windows)
    return write_merged(merging, outputs.staged(outputs.merged or outputs.result), settings, on_progress)


def way_to_keep_tuning(training: Training, outputs: Outputs) -> str:
    if not outputs.merged:
        return "An --out-type with more bits would keep the tuning."
    files = "-m", training.model_source, "--lora", str(outputs.result), "-o", str(outputs.merged)
    return f"To keep the tuning, in a larger file, run: nbllm merge {shell_words(files)}"


def write_one_file(
    training: Training, outputs: Outputs, plan: Plan[Step], models: Models, on_progress: OnProgress | None
) -> MergedModel | None:
    """Works from what the run has left on disk. Gives None without --merged or a quantized type."""
    if not outputs.is_quantized_next:
        return None
    try:
        result = _write(training, outputs, plan, models, on_progress)
    except BaseException:
        if outputs.unrounded:
            log.warning(
                "The rounding was not finished. The weights as they were trained are in %s.",
                outputs.unrounded,
            )
        raise
    if outputs.unrounded:
        gc.collect()  # Windows removes no file that is still mapped
        with suppress(OSError):
            outputs.unrounded.unlink()
    return result
