"""Tokenizes a job's files, and chooses the context that suits them and the model."""

import logging
import time
from collections.abc import Collection, Sequence
from datetime import date

import numpy as np

from nbllm import host
from nbllm.datasets.chat.questions import Question, question_of, read_questions
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.pack.corpus import Corpus, OnReading, load_corpus
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.datasets.read.values import quoted
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.progress import OnProgress, Progress
from nbllm.settings import InputSettings, TextSettings
from nbllm.settings.base import options_of
from nbllm.settings.running import DEFAULT_CONTEXT, LONGEST_DEFAULT_CONTEXT, MachineSettings
from nbllm.units import format_bytes

log = logging.getLogger(__name__)


def model_length(model: ModelFile) -> int:
    """Returns the model's context length, or a default for a vocabulary-only file that gives none."""
    return max(1, model.get(f"{model.architecture}.context_length", int, LONGEST_DEFAULT_CONTEXT))


def sample_limit(model: ModelFile, settings: InputSettings) -> int:
    """Returns the most inputs that a window can come to have."""
    return settings.context or model_length(model)


def _reporter(on_progress: OnProgress | None, settings: TextSettings) -> OnReading:
    """Makes the callback that reports progress and holds the reading to --max-memory.

    A limit that is passed already is left to the plan, which says how much is needed.
    """
    started = time.monotonic()
    limit = settings.max_memory if isinstance(settings, MachineSettings) else None
    if limit and host.resident_memory() > limit:
        limit = None

    def report(done: int, total: int, tokens: int) -> None:
        if limit and host.resident_memory() > limit:
            raise NbllmError(
                f"Reading the data takes more than the {format_bytes(limit)} that --max-memory allows. "
                "Raise it, or use less data."
            )
        seconds = max(1e-3, time.monotonic() - started)
        left = seconds * (total - done) / max(1, done)
        speed = tokens / seconds
        if on_progress:
            on_progress(
                Progress(phase="prepare", done=done, total=total, tokens_per_s=speed, seconds_left=left)
            )

    return report


def note_long_context(model: ModelFile, context: int) -> None:
    length = model_length(model)
    if context > length:
        log.warning(
            "A window of %d tokens is longer than the %d that the model was made for.", context, length
        )


def require_fields_applied(tallies: Sequence[Tally], settings: TextSettings) -> None:
    applied = {field for tally in tallies for field in tally.fields_applied}
    flags = [f"--field {field}={name}" for field, name in settings.fields.items() if field not in applied]
    if flags:
        names = next((tally.field_names for tally in tallies if tally.field_names), None)
        found = f"The data has the fields {quoted(names)}." if names else "The data is plain text."
        raise NbllmError(f"{' '.join(flags)} fits none of the files. {found}")


def _ordinary(reader: SampleReader, today: date) -> SampleReader:
    given = {name: getattr(reader.settings, name) for name in options_of(TextSettings)}
    return SampleReader(reader.model, TextSettings(**given), reader.limit, today, reader.is_earlier)


def prepare_data(
    model: ModelFile,
    groups: Sequence[Sequence[DataFile]],
    settings: TextSettings,
    on_progress: OnProgress | None,
    today: date | None = None,
    only_scored: int | None = None,
    is_earlier: bool = False,
) -> tuple[list[Corpus], SampleReader, int]:
    """Returns a corpus for each group that has files, their reader, and the context.

    The group with the number `only_scored` is ordinary data, whatever kind of record the job learns from.
    `is_earlier` is as for `SampleReader`.
    """
    context = sample_limit(model, settings)
    if is_earlier and settings.context is None:
        context = min(context, LONGEST_DEFAULT_CONTEXT)
    note_long_context(model, context)
    today = today or date.today()
    reader = SampleReader(model, settings, context, today, is_earlier)
    corpora = []
    for number, files in enumerate(groups):
        if files:
            own = _ordinary(reader, today) if number == only_scored else reader
            corpora.append(load_corpus(files, own, _reporter(on_progress, settings)))
    require_fields_applied([corpus.tally for corpus in corpora], settings)
    if settings.context is None:
        context = min(context, max(DEFAULT_CONTEXT, *(corpus.longest_record for corpus in corpora)))
    return corpora, reader, context


def questions_in(
    files: Sequence[DataFile], model: ModelFile, settings: TextSettings, today: date, reports: bool = True
) -> tuple[list[Question], SampleReader]:
    """Reads every record as a question. Without `reports`, those that are left out go unmentioned."""
    tally = Tally()
    reader = SampleReader(model, settings, sample_limit(model, settings), today)
    questions = read_questions(reader, files, tally)
    if reports or not questions:
        tally.report(name_of(files), bool(questions), settings)
    require_fields_applied([tally], settings)
    return questions, reader


def questions_among(
    samples: Collection[int], corpus: Corpus, reader: SampleReader, files: Sequence[DataFile]
) -> dict[int, Question]:
    """Returns the questions of some samples, by number. A corpus keeps only tokens, so they are reread."""
    if not corpus.tally.has_replies or not samples:
        return {}
    record_numbers = np.delete(np.arange(corpus.tally.read), corpus.tally.left_out)
    found = reader.read(files, Tally(), set(record_numbers[list(samples)].tolist()))
    numbered = zip(sorted(samples), found, strict=True)
    return {number: question_of(sample, reader) for number, sample in numbered if sample.last_reply}
