"""What `quantize` reports: how far the file lies from its original, beside plain rounding."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.windows import Windows
from nbllm.evaluation.intervals import Change
from nbllm.formats.model_file import ModelFile
from nbllm.models.loading import read_back
from nbllm.quantizing.calibration import RoundingData
from nbllm.quantizing.checking import mean_divergence, score_against_first
from nbllm.summary.wording import NOTHING_HELD_OUT, describe_change
from nbllm.summary.written_model import WrittenModel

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
    if ours > 1.1 * plain > 0:
        log.warning("On %s, plain rounding does better. Give more data, or more varied data.", place)
    return f"KL divergence from the original, on {place}: {ours:.3g}. Plain rounding gives {plain:.3g}."


def check_quantized(
    written: WrittenModel,
    exact: ModelFile,
    plain: ModelFile,
    data: RoundingData | None,
    general: Windows | None,
    threads: int,
) -> QuantizedModel:
    log.info("Checking %s.", written.output)
    models, cpu = [exact, read_back(Path(written.output), exact), plain], CpuBackend(threads)
    result, findings = QuantizedModel(**vars(written)), []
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
