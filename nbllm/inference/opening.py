"""Opens the models that a job asks: the given one, and those that are compared with it."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from nbllm import cluster
from nbllm.datasets.pack.windows import Windows
from nbllm.errors import NbllmError, SettingError
from nbllm.formats.model_file import ModelFile
from nbllm.inference.loaded import LoadedModel, quick_precision
from nbllm.models.hf.peft import CONFIG_FILE
from nbllm.models.loading import checked_model, find_file, is_adapter, open_adapters, open_model
from nbllm.settings import (
    Adapters,
    ChoiceSettings,
    EvaluateSettings,
    GenerateSettings,
    MachineSettings,
    PathLike,
    PerplexitySettings,
)
from nbllm.settings.running import ModelSettings
from nbllm.text.tokenizer import shared_start

TOKENS = "tokenizer.ggml.tokens"
#: What a job takes as its model.
type Model = PathLike | LoadedModel


def vocabulary_difference(ours: list[str], theirs: list[str]) -> str | None:
    if len(ours) != len(theirs):
        return f"{len(theirs):,} tokens against {len(ours):,}"
    at = shared_start(ours, theirs)
    return None if ours == theirs else f"token {at:,} is {theirs[at]!r} against {ours[at]!r}"


def _require_same_vocabulary(reference: ModelFile, other: ModelFile) -> None:
    if cause := vocabulary_difference(reference.get_list(TOKENS, str), other.get_list(TOKENS, str)):
        raise NbllmError(
            f"{other.name} and {reference.name} have different vocabularies ({cause}), so their tokens "
            "cannot be paired. Score each by itself with --ppl-stride, and compare the bits per byte."
        )


def open_with_adapters(
    model: PathLike, lora: Adapters, reading: ModelSettings, machine: MachineSettings
) -> LoadedModel:
    file = open_model(model, reading)
    adapters = open_adapters(file, lora)
    name = " + ".join([os.fspath(model), *(adapter.file.name for adapter in adapters)])
    return LoadedModel(name, file, machine, adapters)


def open_compared(
    name: PathLike, base: LoadedModel, settings: ModelSettings, pairs_tokens: bool
) -> LoadedModel:
    """Opens another model, or an adapter of `base`, for the same devices."""
    is_peft = os.path.isfile(Path(name, CONFIG_FILE))  # noqa: PTH113  (Path.is_file raises for a long name)
    if is_peft or is_adapter(file := find_file(name, settings)):
        return LoadedModel(os.fspath(name), base.file, base.settings, open_adapters(base.file, name))
    checked_model(file)
    if pairs_tokens:
        _require_same_vocabulary(base.file, file)
    return LoadedModel(os.fspath(name), file, base.settings)


def open_models(
    model: Model,
    settings: PerplexitySettings | ChoiceSettings | EvaluateSettings | GenerateSettings,
    pairs_tokens: bool = True,
) -> list[LoadedModel]:
    """The first is the reference. To pair their tokens, all must have its vocabulary."""
    if isinstance(model, LoadedModel):
        for name in ("lora", "override_kv", "ignore_keys"):
            if getattr(settings, name):
                raise SettingError(
                    name, "cannot change a model that is loaded already. Give it to nbllm.load"
                )
        given = model.for_job(settings)
    else:
        given = open_with_adapters(model, settings.lora, settings, settings)
    models = [given, *(open_compared(each, given, settings, pairs_tokens) for each in settings.compare)]
    for each in models:
        each.cpu_default = quick_precision(each.file)
    return models


def require_same_work(models: Sequence[LoadedModel], windows: Windows) -> None:
    """Refuses ranks whose copies of the files differ."""

    def facts() -> dict[str, object]:
        data = zlib.crc32(windows.table.tobytes())
        for segment in map(windows.segment, windows.table):
            data = zlib.crc32(segment.tokens.tobytes() + segment.scored.tobytes(), data)
        return {
            "the model": [each.file_digest for each in models],
            "the adapters": [each.tuning.adapter_digests() for each in models],
            "the data": data,
        }

    cluster.current().require_same(facts)
