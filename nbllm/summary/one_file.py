"""After a run, rounds its result into one small file with the run's own data."""

import logging
import shlex
from contextlib import suppress
from dataclasses import replace

from nbllm.formats.file_types import with_tensors
from nbllm.models.loading import open_adapter, read_back
from nbllm.models.lora import merged_tensors
from nbllm.progress import OnProgress
from nbllm.settings.writing import SAME, RoundingSettings
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.merged_model import MergedModel, Merging, write_merged
from nbllm.training.inputs import Inputs
from nbllm.training.outputs import Outputs

log = logging.getLogger(__name__)


def write_one_file(
    inputs: Inputs, outputs: Outputs, models: BeforeAndAfter, on_progress: OnProgress | None
) -> MergedModel | None:
    """From what the run has left on disk. None if it asked for neither --merged nor a quantized type."""
    base = outputs.chat.applied_to(inputs.model)
    data = inputs.rounding_data
    if data.held_out:  # --max-time may have left some of it unscored
        data = replace(data, held_out=models.windows("held-out"))
    settings = RoundingSettings(threads=inputs.settings.threads, seed=inputs.settings.seed)
    if outputs.merged:
        tuned = merged_tensors(base, [open_adapter(inputs.model, outputs.result)])
        files = "-m", inputs.model_source, "--lora", str(outputs.result), "-o", str(outputs.merged)
        way_out = f"This keeps it, in a larger file: nbllm merge {shlex.join(files)}"
        merging = Merging(base, tuned, with_tensors(base, tuned, SAME), SAME, lambda _: way_out)
        return write_merged(merging, outputs.merged, data, settings, on_progress)
    if not (outputs.unrounded and outputs.out_type):
        return None
    tensors = read_back(outputs.unrounded, base).tensors
    tuned = {name: tensors[name] for name in inputs.weights.tuning.trained}
    plain = with_tensors(base, tuned, outputs.out_type)
    merging = Merging(base, tuned, plain, outputs.out_type, lambda _: "A wider --out-type keeps it.")
    try:
        result = write_merged(merging, outputs.result, data, settings, on_progress)
    except BaseException:
        log.warning(
            "The rounding did not end. The weights as they were trained are in %s.", outputs.unrounded
        )
        raise
    del tensors, tuned, plain, merging  # Windows removes no file that is still mapped
    with suppress(OSError):
        outputs.unrounded.unlink()
    return result
