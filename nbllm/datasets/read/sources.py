"""Turns paths, folders, streams, hub ids and Python's records into files that can be read more than once."""

import datetime
import itertools
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nbllm import file_guards
from nbllm.datasets.notices import Notice, reinterpreted
from nbllm.datasets.read import documents, folders, hub, workbooks
from nbllm.datasets.read.arrow import Classes, classes_in
from nbllm.datasets.read.cards import BY_CARD, CARD, Card
from nbllm.datasets.read.files import (
    RECORD_SUFFIXES,
    DataFile,
    data_file,
    note_shared_encoding,
    require_data,
    some_of,
    suffix_of,
)
from nbllm.datasets.read.messages import is_turn
from nbllm.datasets.read.slices import sliced
from nbllm.datasets.read.values import without_padding
from nbllm.errors import NbllmError
from nbllm.formats.output import writing
from nbllm.settings import DataSource, TextSettings
from nbllm.text.reading import CHUNK_SIZE, BinaryFileError, compression_of

log = logging.getLogger(__name__)

#: A file with one of these was meant to be read, so leaving it out deserves a warning.
_DATA_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".md", ".rtf", ".pdf", ".docx")
_OTHERS_SKIPPED = reinterpreted(
    "is from a folder whose other splits or descriptions do not train", logging.DEBUG, "file"
)


def _is_record(value: object) -> bool:
    is_turns = isinstance(value, list) and bool(value) and is_turn(value[0])
    return isinstance(value, Mapping) or is_turns


def listed(source: DataSource | None) -> list[Any]:
    """Lists the sources without consuming an iterator. A list of records is one source."""
    if isinstance(source, list | tuple) and not (source and _is_record(source[0])):
        return list(source)
    return [] if source is None else [source]


def _to_json_type(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


class _Opener:
    def __init__(self, settings: TextSettings, splits: Collection[str]) -> None:
        self._settings = settings
        self._splits = splits
        self.scratch: tempfile.TemporaryDirectory[str] | None = None
        self._numbers = itertools.count()

    def _new_path(self) -> Path:
        if self.scratch is None:
            self.scratch = tempfile.TemporaryDirectory(prefix="nbllm-", ignore_cleanup_errors=True)
        return Path(self.scratch.name, str(next(self._numbers)))

    def open(self, source: Any) -> list[DataFile]:
        if hasattr(source, "read"):
            is_stdin = source is getattr(sys.stdin, "buffer", None)
            return self._stream(source, "Standard input" if is_stdin else "The text")
        if not isinstance(source, str | os.PathLike):
            return self._iterable(source)
        if hub.is_on_hub(source):
            return self._hub(str(source))
        if os.path.isdir(source):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
            return self._folder(Path(source))
        if os.path.isfile(source):  # noqa: PTH113
            return self._files(os.fspath(source), Path(source))
        try:
            with Path(source).open("rb") as pipe:
                return self._stream(pipe, os.fspath(source))
        except OSError as error:
            raise NbllmError(f"Cannot read {os.fspath(source)}: {error.strerror}.") from None

    def _files(
        self, name: str, path: Path, split: str | None = None, classes: Classes | None = None
    ) -> list[DataFile]:
        """Opens one file. Only a workbook can give several."""
        file = data_file(name, path, self._settings)
        if not self._settings.verbatim and workbooks.is_workbook(file):
            files = self._sheets(file)
        else:
            files = [documents.as_text(file, self._settings, self._new_path)]
            require_data(files[0], self._settings)
        for each in files:
            each.split = split or each.split
            each.classes = classes or {}
        return files

    def _sheets(self, workbook: DataFile) -> list[DataFile]:
        sheets = workbooks.sheets_of(workbook, self._settings, self._new_path)
        selected, others = folders.choose(list(sheets), self._splits)
        if others:
            log.info("Skipped %s.", some_of([f"{sheets[name].name} ({why})" for name, why in others.items()]))
        for name, split in selected.items():
            sheets[name].split = split
        files = [sheets[name] for name in selected]
        self._refuse_stray_held_out(files[0], workbook.name, selected, "Name the sheet to train on train.")
        return files

    def _stream(self, stream: IO[Any], name: str) -> list[DataFile]:
        start = stream.read(CHUNK_SIZE)
        path = self._new_path()
        with writing(path), path.open("wb") as copy:
            if isinstance(start, str):
                # An argument can hold bytes that are not text, which reading then names.
                copy.write((start + stream.read()).encode(errors="surrogatepass"))
                return [DataFile(name, path, verbatim=True)]
            copy.write(start)
            copy.flush()
            if not (compression_of(start) or start.startswith((b"%PDF-", b"PK\x03\x04"))):
                # An endless stream of binary must not fill the disk.
                require_data(data_file(name, path, self._settings), self._settings)
            shutil.copyfileobj(stream, copy)
        return self._files(name, path)

    def _folder(self, folder: Path) -> list[DataFile]:
        files = []
        skipped = list[str]()
        unreadable = []
        names = folders.walk(folder, skipped)
        records = [name for name in names if suffix_of(name) in RECORD_SUFFIXES]
        card = Card(str(folder), folder / CARD if records and CARD in names else None, records)
        selected, others = folders.choose(names, self._splits)
        classes = card.classes()
        if card.configurations:
            choice = card.choose(None, self._splits, "Give the files of one of")
            selected = choice.files
            others = {name: "not chosen by the card" for name in names if name not in selected}
            classes = card.classes(choice.configuration)
        skipped += [f"{folder / name} ({reason})" for name, reason in others.items()]
        for name, split in selected.items():
            try:
                files += self._files(str(folder / name), folder / name, split, classes)
            except BinaryFileError as error:
                if suffix_of(name) in _DATA_SUFFIXES:
                    unreadable.append(str(error))
                skipped.append(f"{folder / name} (binary)")
        if skipped:
            log.info("Skipped %s.", some_of(skipped))
        if not files:
            raise NbllmError(" ".join([f"The folder {folder} holds no text or data file.", *unreadable[:1]]))
        if self._settings.skip_invalid or self._settings.verbatim:  # choice tasks have no such flag
            for cause in unreadable:
                log.warning("%s It is left out.", cause)
        elif unreadable:
            files[0].refusal = f"{unreadable[0]} --skip-invalid leaves such files out."
        self._refuse_stray_held_out(files[0], str(folder), selected, "Give each file with -f or --val-file.")
        if others:
            files[0].notices.append(BY_CARD if card.configurations else _OTHERS_SKIPPED)
        return files

    def _hub(self, source: str) -> list[DataFile]:
        skipped: list[str] = []
        found = hub.download(source, self._splits, self._settings.offline, skipped)
        if skipped:
            log.info("Skipped %s.", some_of(skipped))
        if found.rows is not None and not found.is_named:
            raise NbllmError(f"{source} needs a split before its slice, as in :train[{found.rows}].")
        each_file = (
            file
            for (name, split), path in zip(found.selected.items(), found.paths, strict=True)
            for file in self._files(f"{found.repository}/{name}", path, split, found.classes)
        )
        files = list(each_file) if found.rows is None else sliced(each_file, found.rows, self._settings)
        if found.is_by_card:
            files[0].notices.append(BY_CARD)
        if not found.is_named:
            advice = f"Choose a file, as in {source}:FILE."
            self._refuse_stray_held_out(files[0], source, found.selected, advice)
        return files

    def _refuse_stray_held_out(
        self, first: DataFile, source: str, selected: Mapping[str, str | None], advice: str
    ) -> None:
        if "train" in self._splits and (stray := folders.stray_held_out(selected)):
            first.refusal = (
                f"{source} has no file that is named for training, so {some_of(stray)} would be trained on "
                f"with the rest. {advice}"
            )

    def _iterable(self, source: Any) -> list[DataFile]:
        """Opens an iterable of records, or of other sources, such as the paths that a glob finds."""
        if isinstance(source, Mapping) and any(hasattr(each, "features") for each in source.values()):
            splits = dict(source)
            raise NbllmError(f"The data has the splits {', '.join(splits)}. Give one, as in data['train'].")
        if hasattr(source, "itertuples"):  # a pandas DataFrame would give its column names
            source = source.to_dict("records")
        if isinstance(source, bytes) or not isinstance(source, Iterable):
            raise NbllmError(f"Data is a path, a stream or records, and this is {type(source).__name__}.")
        items = iter([source] if isinstance(source, Mapping) else source)
        first = list(itertools.islice(items, 1))
        if first and not _is_record(first[0]):
            return [file for each in itertools.chain(first, items) for file in self.open(each)]
        # A datasets.Dataset is held in Arrow.
        file = self._records(itertools.chain(first, items), is_padded=hasattr(source, "features"))
        if hasattr(features := getattr(source, "features", None), "to_dict"):
            file.classes = classes_in(features.to_dict())  # type: ignore[union-attr]
        return [file]

    def _records(self, records: Iterable[Any], is_padded: bool) -> DataFile:
        path = self._new_path()
        notices = list[Notice]()
        with path.open("w", encoding="ascii", newline="\n") as file:
            for number, record in enumerate(records, 1):
                try:
                    plain = without_padding(record, notices.append) if is_padded else record
                    line = json.dumps(plain, default=_to_json_type)
                except (TypeError, ValueError, RecursionError) as error:
                    raise NbllmError(f"The data, record {number} cannot be read: {error}.") from None
                with writing(path):
                    print(line, file=file)
        return DataFile("The data", path, layout="records", notices=notices)


@contextmanager
def opened(
    source: DataSource | None, settings: TextSettings, splits: Sequence[str] = ("train",)
) -> Iterator[list[DataFile]]:
    """Opens sources as files. A stream is copied to a temporary file, and a text stream is taken verbatim.

    A folder or a hub data set that has splits gives only the files of `splits`.
    """
    opener = _Opener(settings, splits)
    try:
        files = [file for each in listed(source) for file in opener.open(each)]
        if source is not None and not files:
            raise NbllmError("No text was given.")
        note_shared_encoding(files, settings)
        with file_guards.watching([(file.name, file.path) for file in files]):
            yield files
    finally:
        if opener.scratch:
            opener.scratch.cleanup()


@contextmanager
def opened_with_held_out(
    text: DataSource | None, val_file: DataSource | None, val_split: float | None, settings: TextSettings
) -> Iterator[tuple[list[DataFile], list[DataFile]]]:
    """Opens the training files and the held-out ones: `val_file`, or the data's validation split."""
    splits = ("train", "valid") if val_file is None and val_split != 0 else ("train",)
    with opened(text, settings, splits) as given, opened(val_file, settings, ("valid",)) as named:
        own = [file for file in given if file.split == "valid"]
        yield [file for file in given if file.split != "valid"], named or own
