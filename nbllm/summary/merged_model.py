"""Writes a tuned model as one file, and says how much of the tuning that file keeps."""

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import Change, Interval, mean_score
from nbllm.evaluation.scoring import Scored
from nbllm.formats.adapter import Adapter
from nbllm.formats.file_types import file_type_of
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.keeping_types import RoundingLoss
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_space, settle
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.loading import read_back
from nbllm.models.weights import Tuning
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData
from nbllm.quantizing.checking import mean_divergence, score_against_first
from nbllm.quantizing.layers import Task
from nbllm.settings.writing import SAME, RoundingSettings
from nbllm.summary.right_answers import MATCHABLE_SHARE
from nbllm.summary.rounded_file import RoundedFile, Rounding, write_rounded
from nbllm.summary.wording import NOTHING_HELD_OUT
from nbllm.summary.written_model import WrittenModel, describe_written
from nbllm.training.distilling import Distilled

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
    #: None without `steps`.
    distillation: Distilled | None = None
    findings: tuple[str, ...] = ()

    def moved_to(self, path: Path) -> "MergedModel":
        findings = tuple(each.replace(self.output, str(path)) for each in self.findings)
        return replace(self, output=str(path), findings=findings)


def _kept_answers(data: RoundingData, passes: Sequence[Scored]) -> KeptAnswers | None:
    before, unrounded, after = ([float(x) for x in data.replies.rights(each)] for each in passes)
    if not after:
        return None
    share, interval = mean_score(after)
    return KeptAnswers(
        exact_before=statistics.fmean(before),
        exact_unrounded=statistics.fmean(unrounded),
        exact=share,
        interval=interval,
        count=len(after),
    )


def _describe_answers(output: str, answers: KeptAnswers) -> str:
    bounds = " (95% interval {:.1%} to {:.1%})".format(*answers.interval) if answers.interval else ""
    return (
        f"Right answers of {output}: {answers.exact:.1%}{bounds}, on {answers.count:,} held-out replies. "
        f"It had {answers.exact_unrounded:.1%} before rounding, and the base has {answers.exact_before:.1%}."
    )


def with_lost_tuning(result: MergedModel, way_out: str) -> MergedModel:
    """Warns that the file loses the tuning, and records it."""
    log.warning("The file loses most of the tuning. %s", way_out)
    return replace(result, loses_tuning=True)


def settle_merged(result: MergedModel, final: Path) -> MergedModel:
    """Moves a staged file to `final` unless it loses the tuning. The result names it as it is then."""
    return result.moved_to(settle(Path(result.output), final, is_good=not result.loses_tuning))


def _with_held_out(
    result: MergedModel, data: RoundingData, passes: Sequence[Scored], wider: str
) -> MergedModel:
    """The passes are the base's, the unrounded model's and the file's."""
    base, unrounded, written = (each.score for each in passes)
    answers = _kept_answers(data, passes)
    gain = base.loss - unrounded.loss
    kept = (base.loss - written.loss) / gain if gain > 0 else None
    figures = (
        f"The perplexity is {written.perplexity:.5g}, against {unrounded.perplexity:.5g} before rounding "
        f"and {base.perplexity:.5g} for the base."
    )
    if kept is None:
        findings = [f"The tuning does not lower the held-out loss, so there is no gain to keep. {figures}"]
    else:
        share = f"{kept:.1%}" if kept > 0 else "none"
        findings = [f"{result.output} keeps {share} of the tuning's fall in held-out loss. {figures}"]
    is_clear = Change.between(passes[0].by_unit, passes[1].by_unit).verdict == "better"
    loses_most = is_clear and kept is not None and kept < 0.5
    if answers and answers.exact_unrounded >= MATCHABLE_SHARE:
        findings.insert(0, _describe_answers(result.output, answers))
        halfway = (answers.exact_before + answers.exact_unrounded) / 2
        loses_most |= answers.interval is not None and answers.interval[1] < halfway
    if loses_most:
        result = with_lost_tuning(result, wider)
    return replace(result, gain_kept=kept, answers=answers, findings=tuple(findings))


@dataclass(frozen=True)
class Merging:
    base: ModelFile
    #: The tensors that the tuning has changed, as floats.
    tuned: Mapping[str, StoredTensor]
    #: The tuned model in its new types, rounded to the nearest.
    plain: ModelFile
    file_type: str
    #: What to do about a file that loses the tuning. It is told whether data was used.
    way_out: Callable[[bool], str]
    #: Those that `tuned` has folded in. With the base, they are the teacher of any steps.
    adapters: Sequence[Adapter] = ()
    started: float | None = None
    #: For a tuning that was not to lower the held-out loss. It adds its findings of the file on disk.
    check: Callable[[MergedModel, ModelFile], MergedModel] | None = None


def write_merged(
    merging: Merging,
    output: Path,
    data: RoundingData | None,
    settings: RoundingSettings,
    on_progress: OnProgress | None,
) -> MergedModel:
    base = merging.base
    model = merging.plain
    exact = replace(base, tensors=base.tensors | dict(merging.tuned))
    task = Task(exact, model)
    file = RoundedFile(data)
    check_space(output, model.nbytes)
    if settings.steps or (data and any(map(task.needs_rounding, exact.tensors))):
        writer = base if base.is_quantized else model  # a tuned model may have forgotten how to answer
        teacher = Candidate(f"{base.name} with its adapter", base, Tuning(merging.adapters))
        rounding = Rounding(task, teacher, writer, started=merging.started)
        file = write_rounded(rounding, data, output, settings, on_progress)
    else:
        write_gguf(model, output)
    data = file.data
    general = file.general
    file_type = file_type_of(base) if merging.file_type == SAME else merging.file_type
    written = describe_written(output, file_type, model.tensors)
    on_disk = read_back(output, base)
    loss = RoundingLoss.of(base, merging.tuned, on_disk)
    result = MergedModel(**vars(written), **vars(loss), distillation=file.distilled)
    if data is None:
        loss.warn(merging.way_out(False))
        return replace(result, loses_tuning=loss.loses_tuning)

    cpu = CpuBackend(settings.threads)
    if merging.check:
        log.info("Checking %s on the held-out data.", output)
        result = merging.check(result, on_disk)
    elif data.held_out:
        log.info("Checking %s on the held-out data.", output)
        passes = score_against_first([base, exact, on_disk], data.held_out, data.context, cpu)
        result = _with_held_out(result, data, passes, merging.way_out(True))
    else:
        result = replace(result, findings=(NOTHING_HELD_OUT,))
    if general:
        divergence = mean_divergence(score_against_first([exact, on_disk], general, data.context, cpu)[1])
        finding = f"On general text, its KL divergence from the unrounded model is {divergence:.3g}."
        result = replace(result, general_kl_divergence=divergence, findings=(*result.findings, finding))
    return replace(result, findings=(*result.findings, *file.findings))
