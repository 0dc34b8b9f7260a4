"""After a run, rounds its result into one small file with the run's own data."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.held_out_replies import HeldOutReplies
from nbllm.formats.adapter import with_merged
from nbllm.formats.file_types import with_tensors
from nbllm.formats.keeping_types import with_tuning_kept
from nbllm.formats.model_file import ModelFile
from nbllm.models.loading import open_adapter, read_back
from nbllm.models.lora import merged_tensors
from nbllm.models.weights import Tuning
from nbllm.planning.budget import PROCESS, Plan, host_limit
from nbllm.printing import shell_words
from nbllm.progress import OnProgress
from nbllm.quantizing.model import rounding_bytes
from nbllm.quantizing.stream import body_for
from nbllm.settings import FinetuneSettings
from nbllm.settings.writing import SAME, RoundingSettings
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.feedback import HeldOutFeedback
from nbllm.summary.merged_model import MergedModel, Merging, write_merged
from nbllm.training.checkpoints.store import first_values
from nbllm.training.inputs import Inputs
from nbllm.training.outputs import Outputs
from nbllm.training.step import Step
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


def one_file_bytes(inputs: Inputs, outputs: Outputs, plan: Plan[Step]) -> int:
    """The memory of the process while it rounds. It is 0 if the run ends with no rounding."""
    base = inputs.model
    data = inputs.rounding_data
    if outputs.merged and base.is_quantized:
        file_bytes = base.nbytes
    elif outputs.unrounded and outputs.out_type:
        file_bytes = with_tensors(base, inputs.weights.export(first_values), outputs.out_type).nbytes
    else:
        return 0
    body = body_for(base, data.context)
    return plan.on_host[PROCESS] + rounding_bytes(body, data.expected_tokens, file_bytes)


def check_one_file_fits(needed: int, settings: FinetuneSettings, dry_run: bool = False) -> bool:
    """Whether the rounding will fit. It is asked before the training, which often needs less."""
    limit, in_words = host_limit(settings)
    if needed <= limit:
        return True
    problem = (
        f"Rounding the result into one file needs about {format_bytes(needed)} of memory, and {in_words}."
    )
    if settings.merged is None:  # scripts rely on --modelfile and --out-type running in that memory
        log.warning("%s The training comes first, and its result is kept in any case.", problem)
        return False
    problem += (
        " Leave out --merged, and make the file afterwards with `nbllm merge --type same -f DATA --chunks N`."
        " A lower N needs less memory."
    )
    if settings.max_memory or not dry_run:  # a plan may be for a machine with more memory
        raise NbllmError(problem)
    log.warning("%s", problem)
    return False


def _write(
    merging: Merging,
    output: Path,
    unrounded: Candidate,
    inputs: Inputs,
    models: BeforeAndAfter,
    feedback: HeldOutFeedback | None,
    on_progress: OnProgress | None,
) -> MergedModel:
    data = inputs.rounding_data
    if feedback:
        way_out = merging.way_out(True)

        def check(result: MergedModel, on_disk: ModelFile) -> MergedModel:
            return feedback.kept(result, unrounded, Candidate(str(output), on_disk, Tuning()), way_out)

        data = replace(data, windows=feedback.rounding_windows(unrounded))
        merging = replace(merging, check=check)
    elif data.held_out:  # --max-time may have left some of it unscored
        data = replace(data, held_out=models.windows("held-out"))
    run = models.settings
    if run.check != "exact":  # the run scores the file by the user's check
        data = replace(data, replies=HeldOutReplies({}, inputs.data.held_out_sequences))
    settings = RoundingSettings(
        threads=run.threads,
        max_memory=run.max_memory,
        seed=run.seed,
        gpu_layers=run.gpu_layers,
        devices=run.devices,
    )
    return write_merged(merging, output, data, settings, on_progress)


def write_one_file(
    inputs: Inputs,
    outputs: Outputs,
    models: BeforeAndAfter,
    feedback: HeldOutFeedback | None,
    on_progress: OnProgress | None,
) -> MergedModel | None:
    """From what the run has left on disk. None if it asked for neither --merged nor a quantized type."""
    base = outputs.chat.applied_to(inputs.model)
    if outputs.merged:
        adapters = [open_adapter(inputs.model, outputs.staged(outputs.result))]
        base = with_merged(base, adapters)
        tuned = merged_tensors(base, adapters)
        files = "-m", inputs.model_source, "--lora", str(outputs.result), "-o", str(outputs.merged)
        way_out = f"To keep the tuning, in a larger file, run: nbllm merge {shell_words(files)}"
        plain = with_tensors(base, tuned, SAME) if base.is_quantized else with_tuning_kept(base, tuned)
        merging = Merging(base, tuned, plain, SAME, lambda _: way_out)
        return _write(
            merging, outputs.staged(outputs.merged), models.after, inputs, models, feedback, on_progress
        )
    if not (outputs.unrounded and outputs.out_type):
        return None
    unrounded = Candidate(str(outputs.unrounded), read_back(outputs.unrounded, base), Tuning())
    tuned = {name: unrounded.file.tensors[name] for name in inputs.weights.tuning.trained}
    plain = with_tensors(base, tuned, outputs.out_type)
    merging = Merging(
        base, tuned, plain, outputs.out_type, lambda _: "An --out-type with more bits would keep the tuning."
    )
    try:
        result = _write(
            merging, outputs.staged(outputs.result), unrounded, inputs, models, feedback, on_progress
        )
    except BaseException:
        log.warning(
            "The rounding was not finished. The weights as they were trained are in %s.", outputs.unrounded
        )
        raise
    del unrounded, tuned, plain, merging  # Windows removes no file that is still mapped
    with suppress(OSError):
        outputs.unrounded.unlink()
    return result
