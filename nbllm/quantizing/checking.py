"""What `quantize` reports: how far the file lies from its original, beside plain rounding."""

import gc
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.datasets.pack.windows import Windows
from nbllm.errors import TooLittleMemoryError
from nbllm.evaluation.comparison import score_against_first
from nbllm.evaluation.intervals import Change, describe_change
from nbllm.formats.gguf_writer import write_gguf
from nbllm.inference.loaded import LoadedModel
from nbllm.models.loading import read_back
from nbllm.quantizing.calibration import RoundingData
from nbllm.quantizing.layers import Task
from nbllm.quantizing.writing import NOTHING_HELD_OUT, WrittenModel
from nbllm.settings import BatchSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class QuantizedModel(WrittenModel):
    #: From the original, on the held-out data: the file's, and that of the same types rounded to the nearest.
    kl_divergence: float | None = None
    kl_divergence_plain: float | None = None
    perplexity_ratio: float | None = None
    #: The same on the model's own replies to general prompts.
    general_kl_divergence: float | None = None
    general_kl_divergence_plain: float | None = None
    findings: tuple[str, ...] = ()


def _finding(place: str, ours: float, plain: float) -> str:
    return f"KL divergence from the original, on {place}: {ours:.3g}. Plain rounding gives {plain:.3g}."


def _measured(
    written: WrittenModel,
    task: Task,
    data: RoundingData | None,
    general: Windows | None,
    settings: BatchSettings,
) -> QuantizedModel:
    log.info("Checking %s.", written.output)
    files = task.exact, read_back(Path(written.output), task.exact), task.plain
    models = [LoadedModel(file.name, file, settings) for file in files]
    result = QuantizedModel(**vars(written))
    findings = []
    if data and data.held_out:
        original, (ours, nearest) = score_against_first(models, data.held_out, data.context, phase="held-out")
        change = Change.between(original.by_unit, ours.scored.by_unit)
        result = replace(
            result,
            kl_divergence=ours.mean_divergence,
            kl_divergence_plain=nearest.mean_divergence,
            perplexity_ratio=change.perplexity_ratio,
        )
        findings.append(
            _finding(f"{change.tokens:,} held-out tokens", ours.mean_divergence, nearest.mean_divergence)
        )
        findings.append(f"Held-out perplexity: {describe_change(change)}.")
    elif data:
        findings.append(NOTHING_HELD_OUT)
    if general:
        _, (ours, nearest) = score_against_first(models, general, general.longest, phase="general")
        result = replace(
            result,
            general_kl_divergence=ours.mean_divergence,
            general_kl_divergence_plain=nearest.mean_divergence,
        )
        findings.append(_finding("general text", ours.mean_divergence, nearest.mean_divergence))
    return replace(result, findings=tuple(findings))


def check_quantized(
    written: WrittenModel,
    task: Task,
    data: RoundingData | None,
    general: Windows | None,
    settings: BatchSettings,
) -> QuantizedModel:
    """If plain rounding does better on all that was checked, that takes the file's place."""
    try:
        result = _measured(written, task, data, general, settings)
    except TooLittleMemoryError:
        finding = (
            "The file is not checked, as the original does not fit in memory. "
            "On a larger machine, `nbllm perplexity --compare` checks it."
        )
        return QuantizedModel(**vars(written), findings=(finding,))
    pairs = [
        (result.kl_divergence, result.kl_divergence_plain),
        (result.general_kl_divergence, result.general_kl_divergence_plain),
    ]
    is_worse = [ours > plain for ours, plain in pairs if ours is not None and plain is not None]
    if not (is_worse and all(is_worse)):
        return result
    gc.collect()  # Windows replaces no file that is still mapped
    write_gguf(task.plain, Path(written.output))
    result = _measured(written, task, data, general, settings)
    finding = "Plain rounding did better, so the file has that. More data, or more varied data, may beat it."
    return replace(result, findings=(finding, *result.findings))
