"""Writes a tuned model as one file, and says how much of the tuning that file keeps."""

import logging
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.evaluation.comparison import score_against_first
from nbllm.evaluation.intervals import Interval, mean_score
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.right_answers import MATCHABLE_SHARE
from nbllm.formats.file_types import file_type_of
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.keeping_types import RoundingLoss
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_space, settle
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.inference.loaded import LoadedModel
from nbllm.models.loading import read_back
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData
from nbllm.quantizing.layers import Task
from nbllm.quantizing.writing import NOTHING_HELD_OUT, Rounding, WrittenModel, describe_written, write_rounded
from nbllm.settings.writing import SAME, RoundingSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class KeptAnswers:
    #: The shares of the held-out replies that the base, the tuned model and the file have exactly right.
    exact_before: float
    exact_unrounded: float
    exact: float
    interval: Interval | None
    count: int


@dataclass(frozen=True, kw_only=True)
class MergedModel(WrittenModel):
    #: The share of the change to the weights that rounding undid.
    tuning_lost: float
    #: The size of the rounding error, relative to that change.
    rounding_error: float
    #: Judged by the held-out data, or without data by `tuning_lost`.
    loses_tuning: bool = False
    #: The share of the tuning's fall in held-out loss that the file keeps. None if no fall was measured.
    gain_kept: float | None = None
    answers: KeptAnswers | None = None
    #: From the unrounded model, on the base's own replies to general prompts.
    general_kl_divergence: float | None = None
    findings: tuple[str, ...] = ()

    def moved_to(self, path: Path) -> "MergedModel":
        findings = tuple(each.replace(self.output, str(path)) for each in self.findings)
        return replace(self, output=str(path), findings=findings)


def _describe_answers(output: str, answers: KeptAnswers) -> str:
    bounds = " (95% interval {:.1%} to {:.1%})".format(*answers.interval) if answers.interval else ""
    return (
        f"Right answers of {output}: {answers.exact:.1%}{bounds}, on {answers.count:,} held-out replies. "
        f"It had {answers.exact_unrounded:.1%} before rounding, and the base has {answers.exact_before:.1%}."
    )


@dataclass(frozen=True)
class Kept:
    """What held-out data says of a merged file. The fields are those of `MergedModel`."""

    findings: tuple[str, ...]
    gain_kept: float | None = None
    answers: KeptAnswers | None = None
    loses_tuning: bool = False


def _kept_answers(base: Measure, unrounded: Measure, written: Measure) -> KeptAnswers | None:
    if not written.rights:
        return None
    share, interval = mean_score(written.rights)
    return KeptAnswers(
        exact_before=statistics.fmean(base.rights),
        exact_unrounded=statistics.fmean(unrounded.rights),
        exact=share,
        interval=interval,
        count=len(written.rights),
    )


def kept_of_loss(output: str, base: Measure, unrounded: Measure, written: Measure) -> Kept:
    """Judges a file by the held-out loss and the right answers."""
    tuning = base.change_to(unrounded)
    merged = base.change_to(written)
    gain = tuning.loss_before - tuning.loss
    kept = (merged.loss_before - merged.loss) / gain if gain > 0 else None
    figures = (
        f"The perplexity is {merged.perplexity:.5g}, against {tuning.perplexity:.5g} before rounding "
        f"and {tuning.perplexity_before:.5g} for the base."
    )
    if kept is None:
        findings = [f"The tuning does not lower the held-out loss, so there is no gain to keep. {figures}"]
    else:
        share = f"{kept:.1%}" if kept > 0 else "none"
        findings = [f"{output} keeps {share} of the tuning's fall in held-out loss. {figures}"]
    loses_most = tuning.verdict == "better" and kept is not None and kept < 0.5
    answers = _kept_answers(base, unrounded, written)
    if answers and answers.exact_unrounded >= MATCHABLE_SHARE:
        findings.insert(0, _describe_answers(output, answers))
        halfway = (answers.exact_before + answers.exact_unrounded) / 2
        loses_most |= answers.interval is not None and answers.interval[1] < halfway
    return Kept(tuple(findings), kept, answers, loses_most)


def settle_merged(result: MergedModel, final: Path) -> MergedModel:
    """Moves a staged file to `final` unless it loses the tuning. The result names it as it is then."""
    return result.moved_to(settle(Path(result.output), final, is_good=not result.loses_tuning))


@dataclass(frozen=True)
class Merging:
    base: ModelFile
    #: The tensors that the tuning has changed, as floats.
    tuned: Mapping[str, StoredTensor]
    #: The tuned model in its new types, rounded to the nearest.
    plain: ModelFile
    file_type: str
    #: The tuned model before any rounding.
    unrounded: LoadedModel
    data: RoundingData | None
    #: Judges the file on the held-out data.
    check: Callable[[LoadedModel], Kept]
    #: What to do about a file that loses the tuning.
    suggestion: str
    #: These two are as in `Rounding`.
    memory_limit: int | None = None
    stopped_run: Path | None = None


def write_merged(
    merging: Merging, output: Path, settings: RoundingSettings, on_progress: OnProgress | None
) -> MergedModel:
    base = merging.base
    plain = merging.plain
    data = merging.data
    task = Task(replace(base, tensors=base.tensors | dict(merging.tuned)), plain)
    general = None
    check_space(output, plain.nbytes)
    if data and any(map(task.needs_rounding, task.exact.tensors)):
        writer = base if base.is_quantized else plain  # a tuned model may have forgotten how to answer
        rounding = Rounding(task, writer, data, merging.memory_limit, merging.stopped_run)
        general = write_rounded(rounding, output, settings, on_progress)
    else:
        write_gguf(plain, output)
    file_type = file_type_of(base) if merging.file_type == SAME else merging.file_type
    on_disk = read_back(output, base)
    loss = RoundingLoss.of(base, merging.tuned, on_disk)
    result = MergedModel(**vars(describe_written(output, file_type, plain.tensors)), **vars(loss))
    if data is None:
        loss.warn(merging.suggestion)
        return replace(result, loses_tuning=loss.loses_tuning)

    unrounded = merging.unrounded
    written = LoadedModel(
        str(output), on_disk, unrounded.settings, is_side_work=True, tokenizer=unrounded.tokenizer
    )
    kept = Kept((NOTHING_HELD_OUT,))
    if data.held_out:
        log.info("Checking %s on the held-out data.", output)
        kept = merging.check(written)
    if kept.loses_tuning:
        log.warning("The file loses most of the tuning. %s", merging.suggestion)
    result = replace(result, **vars(kept))
    if not general:
        return result
    _, (paired,) = score_against_first(
        [unrounded, written], general, max(data.context, general.longest), phase="general"
    )
    finding = f"On general text, its KL divergence from the unrounded model is {paired.mean_divergence:.3g}."
    return replace(result, general_kl_divergence=paired.mean_divergence, findings=(*result.findings, finding))
