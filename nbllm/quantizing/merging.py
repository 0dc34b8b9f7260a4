"""Writes a tuned model as one file, and says how much of the tuning that file keeps."""

import copy
import gc
import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.comparison import score_against_first
from nbllm.evaluation.intervals import Interval, mean_score
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.right_answers import MATCHABLE_SHARE
from nbllm.formats.adapter import Adapter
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
from nbllm.quantizing.dithering import Dithering, can_dither
from nbllm.quantizing.layers import Task
from nbllm.quantizing.writing import NOTHING_HELD_OUT, Rounding, WrittenModel, describe_written, write_rounded
from nbllm.runtime.precision import EXACT
from nbllm.settings.writing import SAME, RoundingSettings

log = logging.getLogger(__name__)

#: With data, a merge is dithered only if that adds at most this share of the base's own rounding error.
#: Without any, the limit is about what rounding to new levels would add. docs/quantizing.md has the figures.
MOST_NOISE_WITH_DATA = 0.2
MOST_NOISE = 1.0
#: The dithered file must then keep this share of the gain, and may lose this share of the answers, or one.
LEAST_GAIN_KEPT = 0.97
MOST_ANSWERS_LOST = 0.01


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
    #: How the changed weights were quantized: "dithering", "error feedback" or "nearest".
    rounding: str = "nearest"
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

    @property
    def is_whole(self) -> bool:
        """Whether the file keeps so much that a slower merge has next to nothing to gain."""
        answers = self.answers
        lost = (answers.exact_unrounded - answers.exact) * answers.count if answers else 0
        allowed = max(1, MOST_ANSWERS_LOST * answers.count) if answers else 0
        return round(lost) <= allowed and (self.gain_kept is None or self.gain_kept >= LEAST_GAIN_KEPT)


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
    #: The quick way, which is tried first.
    dithering: Dithering | None = None
    #: The memory is too little for error feedback, so the quick way is the only one.
    only_dithers: bool = False
    #: Makes the text for error feedback, if that is not the data's own windows.
    rounding_windows: Callable[[], Windows] | None = None


def dithering_for(
    base: ModelFile, adapters: Sequence[Adapter], settings: RoundingSettings, most_noise: float
) -> Dithering | None:
    """Gives None unless a sample of the weights shows that dithering suits the tuning."""
    if not can_dither(base, (name for adapter in adapters for name in adapter.pairs)):
        return None
    dithering = Dithering(base, adapters, settings.threads, settings.seed)
    if most_noise == math.inf:
        return dithering
    loss = dithering.sampled_loss()
    return dithering if loss.noise <= most_noise and not loss.loses_tuning else None


def _described(merging: Merging, output: Path, loss: RoundingLoss, rounding: str) -> MergedModel:
    file_type = file_type_of(merging.base) if merging.file_type == SAME else merging.file_type
    written = describe_written(output, file_type, merging.plain.tensors)
    return MergedModel(
        **vars(written), tuning_lost=loss.tuning_lost, rounding_error=loss.rounding_error, rounding=rounding
    )


def _on_disk(merging: Merging, output: Path) -> LoadedModel:
    unrounded = merging.unrounded
    file = read_back(output, merging.base)
    return LoadedModel(
        str(output),
        file,
        unrounded.settings,
        is_side_work=True,
        tokenizer=unrounded.tokenizer,
        cpu_default=unrounded.cpu_default,
    )


def _checked(merging: Merging, output: Path, loss: RoundingLoss) -> Kept:
    if merging.data is None:
        loss.warn(merging.suggestion)
        return Kept((), loses_tuning=loss.loses_tuning)
    if not merging.data.held_out:
        return Kept((NOTHING_HELD_OUT,))
    log.info("Checking %s on the held-out data.", output)
    return merging.check(_on_disk(merging, output))


def _write_dithered(
    merging: Merging, dithering: Dithering, output: Path, on_progress: OnProgress | None
) -> MergedModel | None:
    """Gives None if the file loses something that error feedback may keep."""
    log.info("Merging into %s.", output)
    write_gguf(dithering.model(on_progress), output)
    kept = _checked(merging, output, dithering.loss)
    if merging.data and not (kept.is_whole or merging.only_dithers):
        log.info("The quick merge loses some of the tuning, so the file is made again with the data.")
        gc.collect()  # Windows removes no file that is still mapped
        output.unlink()
        return None
    return replace(_described(merging, output, dithering.loss, "dithering"), **vars(kept))


def _write_rounded(
    merging: Merging, output: Path, settings: RoundingSettings, on_progress: OnProgress | None
) -> MergedModel:
    base = merging.base
    plain = merging.plain
    data = merging.data
    task = Task(replace(base, tensors=base.tensors | dict(merging.tuned)), plain)
    general = None
    uses_data = data is not None and any(map(task.needs_rounding, task.exact.tensors))
    if data and uses_data:
        if merging.rounding_windows:
            data = replace(data, windows=merging.rounding_windows())
        writer = base if base.is_quantized else plain  # a tuned model may have forgotten how to answer
        is_merge = merging.file_type == SAME
        rounding = Rounding(task, writer, data, merging.memory_limit, merging.stopped_run, is_merge=is_merge)
        general = write_rounded(rounding, output, settings, on_progress)
    else:
        write_gguf(plain, output)
    loss = RoundingLoss.of(base, merging.tuned, read_back(output, base))
    result = _described(merging, output, loss, "error feedback" if uses_data else "nearest")
    result = replace(result, **vars(_checked(merging, output, loss)))
    if not (data and general):
        return result
    models = [copy.copy(merging.unrounded), _on_disk(merging, output)]
    for model in models:  # rounded products would add as much divergence as the merge has
        model.cpu_default = EXACT
    _, (paired,) = score_against_first(models, general, max(data.context, general.longest), phase="general")
    finding = f"On general text, its KL divergence from the unrounded model is {paired.mean_divergence:.3g}."
    return replace(result, general_kl_divergence=paired.mean_divergence, findings=(*result.findings, finding))


def write_merged(
    merging: Merging, output: Path, settings: RoundingSettings, on_progress: OnProgress | None
) -> MergedModel:
    """Takes the quickest way that keeps the tuning."""
    check_space(output, merging.plain.nbytes)
    result = _write_dithered(merging, merging.dithering, output, on_progress) if merging.dithering else None
    result = result or _write_rounded(merging, output, settings, on_progress)
    if merging.data and result.loses_tuning:
        log.warning("The file loses most of the tuning. %s", merging.suggestion)
    return result
