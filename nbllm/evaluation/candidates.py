"""The models that a job scores: the given one, and those that are compared with it."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbllm import cluster
from nbllm.datasets.pack.windows import Windows
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.snapshot import content_digest
from nbllm.models.hf.peft import CONFIG_FILE
from nbllm.models.loading import checked_model, find_file, is_adapter, open_adapters, open_model
from nbllm.models.lora import chat_format_of
from nbllm.models.weights import Tuning
from nbllm.settings import ChoiceSettings, EvaluateSettings, GenerateSettings, PathLike, PerplexitySettings
from nbllm.settings.running import ModelSettings
from nbllm.text.tokenizer import shared_start

TOKENS = "tokenizer.ggml.tokens"


@dataclass(frozen=True)
class Candidate:
    name: str
    file: ModelFile
    tuning: Tuning

    @property
    def paths(self) -> list[Path]:
        return [*self.file.paths, *(path for each in self.tuning.adapters for path in each.file.paths)]

    @property
    def served(self) -> ModelFile:
        """With the chat template and the defaults that it and its adapters were trained with."""
        return chat_format_of(self.file, self.tuning.adapters).applied_to(self.file)

    @property
    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in set(self.paths))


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


def open_compared(name: PathLike, base: ModelFile, settings: ModelSettings, pairs_tokens: bool) -> Candidate:
    """Another model, or an adapter of `base`."""
    is_peft = os.path.isfile(Path(name, CONFIG_FILE))  # noqa: PTH113  (Path.is_file raises for a long name)
    if is_peft or is_adapter(file := find_file(name, settings)):
        return Candidate(os.fspath(name), base, Tuning(open_adapters(base, name)))
    checked_model(file)
    if pairs_tokens:
        _require_same_vocabulary(base, file)
    return Candidate(os.fspath(name), file, Tuning())


def open_candidates(
    model: PathLike,
    settings: PerplexitySettings | ChoiceSettings | EvaluateSettings | GenerateSettings,
    pairs_tokens: bool = True,
) -> list[Candidate]:
    """The first is the reference. To pair their tokens, all must have its vocabulary."""
    file = open_model(model, settings)
    tuning = Tuning(open_adapters(file, settings.lora))
    name = " + ".join([os.fspath(model), *(adapter.file.name for adapter in tuning.adapters)])
    others = [open_compared(each, file, settings, pairs_tokens) for each in settings.compare]
    return [Candidate(name, file, tuning), *others]


def require_same_work(candidates: Sequence[Candidate], windows: Windows) -> None:
    """Refuses ranks whose copies of the files differ."""

    def facts() -> dict[str, object]:
        data = zlib.crc32(windows.table.tobytes())
        for segment in map(windows.segment, windows.table):
            data = zlib.crc32(segment.tokens.tobytes() + segment.scored.tobytes(), data)
        return {
            "the model": [content_digest(each.file) for each in candidates],
            "the adapters": [each.tuning.adapter_digests() for each in candidates],
            "the data": data,
        }

    cluster.current().require_same(facts)
