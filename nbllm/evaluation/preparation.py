"""The choices that scoring and training make alike before they start."""

import logging
import time
from collections.abc import Sequence
from datetime import date

from nbllm.datasets.corpus import Corpus, OnReading, load_corpus
from nbllm.datasets.samples import SampleReader
from nbllm.dtypes import DECODED_TYPES, DType, byte_size
from nbllm.evaluation.scores import OnProgress, Progress, Score
from nbllm.formats.model_file import ModelFile
from nbllm.settings import InputSettings, MachineSettings, TextSettings
from nbllm.settings.running import DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT
from nbllm.text.reading import TextFile
from nbllm.text.tokenizer import Tokenizer
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

#: Fewer rows than this do not repay packing the weights; more only take memory.
EFFICIENT_ROWS = 512


def model_length(model: ModelFile) -> int:
    """A vocabulary-only file may not say."""
    return max(1, model.get(f"{model.architecture}.context_length", int, LONGEST_DEFAULT_CONTEXT))


def sample_limit(model: ModelFile, settings: InputSettings) -> int:
    """The most inputs that a window can come to have."""
    if settings.context is None:
        return min(LONGEST_DEFAULT_CONTEXT, model_length(model))
    return settings.context or model_length(model)


def _reporter(on_progress: OnProgress) -> OnReading:
    started = time.monotonic()

    def report(done: int, total: int, tokens: int) -> None:
        seconds = max(1e-3, time.monotonic() - started)
        left = seconds * (total - done) / max(1, done)
        on_progress(Progress.of("prepare", Score(), done, total, tokens / seconds, left))

    return report


def note_long_context(model: ModelFile, context: int) -> None:
    if context > (length := model_length(model)):
        log.warning(
            "A window of %d tokens is longer than the %d that the model was made for.", context, length
        )


def prepare_data(
    model: ModelFile,
    groups: Sequence[Sequence[TextFile]],
    settings: TextSettings,
    on_progress: OnProgress | None,
    today: date | None = None,
) -> tuple[list[Corpus], Tokenizer, int]:
    """A corpus for each group that has files, their tokenizer, and the context."""
    note_long_context(model, context := sample_limit(model, settings))
    reader = SampleReader(model, settings, context, today or date.today())
    corpora = [
        load_corpus(files, reader, on_progress and _reporter(on_progress)) for files in groups if files
    ]
    if settings.context is None:
        context = min(context, max(DEFAULT_CONTEXT, *(corpus.longest_record for corpus in corpora)))
    return corpora, reader.tokenizer, context


def micro_batches(settings: MachineSettings, context: int, available: int) -> list[int]:
    """How many of the `available` windows may go through the model at once, in order of preference."""

    def even(tokens: int) -> int:  # padding is not free
        batches = -(-available // max(1, tokens // context))
        return -(-available // batches)

    if settings.micro_batch_size == 0:  # llama.cpp's way to ask for the whole batch
        return [available]
    if settings.micro_batch_size is not None:
        return [even(settings.micro_batch_size)]
    return list(dict.fromkeys(even(EFFICIENT_ROWS // parts) for parts in (1, 2, 4, EFFICIENT_ROWS)))


def note_widened_types(model: ModelFile, dtype: DType = DType.F32) -> None:
    if widened := [tensor for tensor in model.tensors.values() if tensor.dtype not in DECODED_TYPES]:
        log.info(
            "No kernel reads %s, so the gguf package widens those tensors to %s, which takes %s.",
            " or ".join(sorted({tensor.dtype.name for tensor in widened})),
            dtype.name,
            format_bytes(sum(byte_size(tensor.shape, dtype) for tensor in widened)),
        )
