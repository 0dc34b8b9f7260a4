"""What `quantize` reports: how far the file lies from its original, beside plain rounding."""

import gc
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.evaluation.intervals import Change
from nbllm.formats.gguf_writer import write_gguf
from nbllm.models.loading import read_back
from nbllm.quantizing.checking import mean_divergence, score_against_first
from nbllm.quantizing.layers import Task
from nbllm.summary.rounded_file import RoundedFile
from nbllm.summary.wording import NOTHING_HELD_OUT, describe_change
from nbllm.summary.written_model import WrittenModel
from nbllm.training.distilling import Distilled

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
    #: None without `steps`.
    distillation: Distilled | None = None
    findings: tuple[str, ...] = ()


def _finding(place: str, ours: float, plain: float) -> str:
    return f"KL divergence from the original, on {place}: {ours:.3g}. Plain rounding gives {plain:.3g}."


def _measured(written: WrittenModel, task: Task, file: RoundedFile, threads: int) -> QuantizedModel:
    log.info("Checking %s.", written.output)
    data = file.data
    general = file.general
    cpu = CpuBackend(threads)
    models = [task.exact, read_back(Path(written.output), task.exact), task.plain]
    result = QuantizedModel(**vars(written), distillation=file.distilled)
    findings = file.findings
    if data and data.held_out:
        original, *others = score_against_first(models, data.held_out, data.context, cpu)
        ours, nearest = map(mean_divergence, others)
        change = Change.between(original.by_unit, others[0].by_unit)
        result = replace(
            result, kl_divergence=ours, kl_divergence_plain=nearest, perplexity_ratio=change.perplexity_ratio
        )
        findings.append(_finding(f"{change.tokens:,} held-out tokens", ours, nearest))
        findings.append(f"Held-out perplexity: {describe_change(change)}.")
    elif data:
        findings.append(NOTHING_HELD_OUT)
    if general:
        ours, nearest = map(mean_divergence, score_against_first(models, general, general.longest, cpu)[1:])
        result = replace(result, general_kl_divergence=ours, general_kl_divergence_plain=nearest)
        findings.append(_finding("general text", ours, nearest))
    return replace(result, findings=tuple(findings))


def check_quantized(written: WrittenModel, task: Task, file: RoundedFile, threads: int) -> QuantizedModel:
    """If plain rounding does better on all that was checked, that takes the file's place."""
    result = _measured(written, task, file, threads)
    pairs = [
        (result.kl_divergence, result.kl_divergence_plain),
        (result.general_kl_divergence, result.general_kl_divergence_plain),
    ]
    is_worse = [ours > plain for ours, plain in pairs if ours is not None and plain is not None]
    if not (is_worse and all(is_worse)):
        return result
    gc.collect()  # Windows replaces no file that is still mapped
    write_gguf(task.plain, Path(written.output))
    result = _measured(written, task, file, threads)
    finding = "Plain rounding did better, so the file has that. More data, or more varied data, may beat it."
    return replace(result, findings=(finding, *result.findings))
