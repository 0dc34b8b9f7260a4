"""Writes a tuned model as one file, and says how much of the tuning that file keeps."""

import copy
import gc
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.comparison import score_against_first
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
from nbllm.quantizing.kept import Kept, KeptAnswers
from nbllm.quantizing.layers import Task
from nbllm.quantizing.shaping import Sketches, sketch_inputs
from nbllm.quantizing.writing import NOTHING_HELD_OUT, Rounding, WrittenModel, describe_written, write_rounded
from nbllm.runtime.precision import EXACT
from nbllm.settings.writing import SAME, RoundingSettings

log = logging.getLogger(__name__)

#: The noise that dithering adds, as a share of the base's own rounding error. Past the first it is shaped.
#: Past the second, a merge without data takes larger types. Past the third, error feedback is worth its time.
MOST_PLAIN_NOISE = 0.2
MOST_NOISE = 1.0
MOST_SHAPED_NOISE = 1.5
#: Beside training on so many tokens, noise shaping takes next to no time.
ALWAYS_SHAPED_TOKENS = 30_000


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
    #: How the changed weights were quantized: "dithering", "noise shaping", "error feedback" or "nearest".
    rounding: str = "nearest"
    findings: tuple[str, ...] = ()

    def moved_to(self, path: Path) -> "MergedModel":
        findings = tuple(each.replace(self.output, str(path)) for each in self.findings)
        return replace(self, output=str(path), findings=findings)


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
    #: For the quick ways, which are tried first.
    dithering: Dithering | None = None
    #: The memory is too little for error feedback, so there are only the quick ways.
    only_dithers: bool = False
    #: Makes the text for error feedback, if that is not the data's own windows.
    rounding_windows: Callable[[], Windows] | None = None


def dithering_for(
    base: ModelFile, adapters: Sequence[Adapter], settings: RoundingSettings, most_noise: float
) -> Dithering | None:
    """Gives None unless a sample of the weights shows that dithering suits the tuning."""
    if not can_dither(base, adapters):
        return None
    dithering = Dithering(base, adapters, settings.threads, settings.seed)
    if most_noise == math.inf:
        return dithering
    loss = dithering.sampled_loss
    return dithering if loss.noise <= most_noise and not loss.loses_tuning else None


def _described(
    merging: Merging, model: ModelFile, output: Path, loss: RoundingLoss, rounding: str
) -> MergedModel:
    file_type = file_type_of(model) if merging.file_type == SAME else merging.file_type
    written = describe_written(output, file_type, model.tensors)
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


def _write_quickly(
    merging: Merging, output: Path, settings: RoundingSettings, on_progress: OnProgress | None
) -> MergedModel | None:
    """Gives None if the file loses something that error feedback may keep."""
    dithering = merging.dithering
    assert dithering
    log.info("Merging into %s.", output)
    has_much_data = merging.data and merging.data.windows.lengths.sum() >= ALWAYS_SHAPED_TOKENS
    starts_shaped = has_much_data or dithering.sampled_loss.noise > MOST_PLAIN_NOISE
    for is_shaped in (True,) if starts_shaped else (False, True):
        sketches: Sketches = {}
        if is_shaped:
            own = _with_its_windows(merging).windows if merging.data else None
            sketches = sketch_inputs(merging.unrounded, own, settings.seed, on_progress)
        model = dithering.model(sketches, on_progress)
        write_gguf(model, output)
        kept = _checked(merging, output, dithering.loss)
        if kept.is_whole or (is_shaped and merging.only_dithers):
            rounding = "noise shaping" if sketches else "dithering"
            return replace(_described(merging, model, output, dithering.loss, rounding), **kept.reported)
        log.info("That file loses some of the tuning, so it is made again in a slower way.")
        gc.collect()  # Windows removes no file that is still mapped
        output.unlink()
    return None


def _with_its_windows(merging: Merging) -> RoundingData:
    assert merging.data
    if merging.rounding_windows is None:
        return merging.data
    return replace(merging.data, windows=merging.rounding_windows())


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
        data = _with_its_windows(merging)
        writer = base if base.is_quantized else plain  # a tuned model may have forgotten how to answer
        is_merge = merging.file_type == SAME
        rounding = Rounding(task, writer, data, merging.memory_limit, merging.stopped_run, is_merge=is_merge)
        general = write_rounded(rounding, output, settings, on_progress)
    else:
        write_gguf(plain, output)
    loss = RoundingLoss.of(base, merging.tuned, read_back(output, base))
    result = _described(merging, plain, output, loss, "error feedback" if uses_data else "nearest")
    result = replace(result, **_checked(merging, output, loss).reported)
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
    result = _write_quickly(merging, output, settings, on_progress) if merging.dithering else None
    result = result or _write_rounded(merging, output, settings, on_progress)
    if merging.data and result.loses_tuning:
        log.warning("The file loses most of the tuning. %s", merging.suggestion)
    return result
