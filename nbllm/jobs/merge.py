"""Folds adapters into their model."""

import logging
import os
from pathlib import Path

from nbllm import file_guards
from nbllm.datasets.chat.template import given_format
from nbllm.datasets.read.sources import listed, opened_with_held_out
from nbllm.errors import NbllmError, SettingError
from nbllm.evaluation.measures import Measure
from nbllm.formats.adapter import with_merged
from nbllm.formats.file_types import file_type_of, with_tensors
from nbllm.formats.keeping_types import with_tuning_kept
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import claim_outputs, staging_path
from nbllm.inference.loaded import LoadedModel, quick_precision
from nbllm.models.loading import open_adapters, open_model
from nbllm.models.lora import chat_format_of, merged_tensors, with_head_for
from nbllm.models.serving import modelfile_for, write_modelfile
from nbllm.printing import shell_words
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import read_rounding_data
from nbllm.quantizing.kept import Kept, kept_of_loss
from nbllm.quantizing.merging import (
    MOST_NOISE,
    MOST_SHAPED_NOISE,
    MergedModel,
    Merging,
    dithering_for,
    settle_merged,
    write_merged,
)
from nbllm.quantizing.writing import stopped_run_of
from nbllm.runtime.precision import EXACT
from nbllm.settings import Adapters, DataSource, MergeSettings, PathLike
from nbllm.settings.writing import ADAPTER_TYPES, SAME

log = logging.getLogger(__name__)


@file_guards.job()
def merge(
    model: PathLike,
    lora: Adapters,
    output: PathLike,
    settings: MergeSettings | None = None,
    *,
    text: DataSource | None = None,
    on_progress: OnProgress | None = None,
) -> MergedModel:
    """Writes the model with the adapters folded in. It is rounded with `text`, and checked on part of it."""
    settings = settings or MergeSettings()
    if text is None and settings.val_file is not None:
        raise SettingError("val_file", "needs data to round with too: give -f")
    outputs = [output, settings.modelfile]
    sources = [*listed(text), *listed(settings.val_file)]
    claim_outputs(outputs, [model, *sources, settings.chat_template, *_paths_of(lora)], sources)
    given = given_format(settings)
    with opened_with_held_out(text, settings.val_file, settings.val_split, settings) as files:
        file = open_model(model, settings)
        if not (adapters := open_adapters(file, lora)):
            raise NbllmError("There is no adapter to merge. Give one with --lora.")
        inputs = [*file.paths, *(path for each in adapters for path in each.file.paths)]
        claim_outputs(outputs, inputs + [each.path for group in files for each in group])
        chat = chat_format_of(file, adapters).updated(given)
        base = with_merged(with_head_for(chat.applied_to(file), adapters), adapters)
        data = read_rounding_data(base, adapters, files, settings, on_progress) if files[0] else None
    modelfile = None if settings.modelfile is None else Path(settings.modelfile)
    context = data.context if data else 0
    for_ollama = modelfile_for(file, chat, context, Path(output), modelfile) if modelfile else ""
    note_other_parts(file)

    tuned = merged_tensors(base, adapters)
    file_type = settings.type or SAME
    suggestion = _suggestion(model, lora, output, file_type, had_data=data is not None)
    stopped_run = stopped_run_of(Path(output), settings)
    dithering = None
    # Dithering gives a tensor that is replaced the type that keeps it, which --type same does not allow.
    if file_type == SAME and not stopped_run and not (settings.type and any(x.whole for x in adapters)):
        dithering = dithering_for(base, adapters, settings, MOST_SHAPED_NOISE if data else MOST_NOISE)
    keeps_types = dithering or (data and base.is_quantized)  # data helps only to quantize
    if settings.type is None and not keeps_types:
        plain = with_tuning_kept(base, tuned)
        file_type = file_type_of(plain)
    else:
        plain = with_tensors(base, tuned if file_type == SAME else base.tensors | tuned, file_type)
    quick = quick_precision(base) if base.is_quantized else EXACT
    untuned = LoadedModel(file.name, base, settings, is_side_work=True, cpu_default=quick)
    unrounded = LoadedModel(file.name, base, settings, adapters, is_side_work=True, cpu_default=quick)

    def check(written: LoadedModel) -> Kept:
        assert data
        scores = [
            each.scorer(data.held_out, data.context).run(None, phase="held-out")
            for each in (untuned, unrounded, written)
        ]
        return kept_of_loss(
            written.name, *(Measure.of_text(each, data.replies.rights(each)) for each in scores)
        )

    merging = Merging(
        base,
        tuned,
        plain,
        file_type,
        unrounded,
        data,
        check,
        suggestion,
        settings.max_memory,
        stopped_run,
        dithering,
    )
    staged = write_merged(merging, staging_path(Path(output)), settings, on_progress)
    result = settle_merged(staged, Path(output))
    if modelfile and not result.loses_tuning:
        write_modelfile(modelfile, for_ollama)
    if settings.type is None and base.is_quantized and not keeps_types and plain.nbytes > 1.05 * base.nbytes:
        log.info("The file is larger than its base, to keep the tuning. With -f DATA it keeps the size too.")
    return result


def _paths_of(lora: Adapters) -> list[PathLike]:
    listed_adapters = [lora] if isinstance(lora, str | os.PathLike) else lora
    return [each[0] if isinstance(each, tuple) else each for each in listed_adapters]


def _suggestion(model: PathLike, lora: Adapters, output: PathLike, file_type: str, had_data: bool) -> str:
    words = ["nbllm", "merge", "-m", os.fspath(model)]
    for each in [lora] if isinstance(lora, str | os.PathLike) else lora:
        words += (
            ["--lora-scaled", ":".join(map(str, each))] if isinstance(each, tuple) else ["--lora", str(each)]
        )
    command = shell_words([*words, "-o", os.fspath(output)])
    if file_type in ADAPTER_TYPES:  # data does not change how a float is rounded
        return f"To keep the tuning, in the smallest type that does, run: {command}"
    if had_data:
        larger = "f16" if file_type == "q8_0" else "q8_0"
        return f"To keep the tuning, in a larger file, run: {command} --type {larger}"
    return f"To keep the tuning, merge with its training data: {command} --type {file_type} -f DATA"
