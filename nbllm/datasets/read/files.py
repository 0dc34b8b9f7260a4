"""A file of data, with what is known of it before it is read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from nbllm.datasets.notices import Notice
from nbllm.datasets.read.arrow import ARROW_MAGICS, PARQUET_MAGIC, Classes
from nbllm.settings import TextSettings
from nbllm.settings.running import encodings_by_file
from nbllm.text.reading import BinaryFileError, TextFile, uncompressed_name

log = logging.getLogger(__name__)

MOST_NAMES_LISTED = 10
#: The formats that hold records, by their suffixes.
RECORD_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "csv"),
}


@dataclass
class DataFile(TextFile):
    #: The format, where that is certain.
    layout: str | None = None
    #: The kind of document whose text the file holds, for messages.
    kind: str | None = None
    #: "train", "valid" or "test", if its folder has files for those.
    split: str | None = None
    notices: list[Notice] = field(default_factory=list)
    #: The reason why the file, or the folder that it begins, cannot be read rightly. `SampleReader` raises
    #: it, as only the reader knows whether a checkpoint needs the file as it is.
    refusal: str | None = None
    #: The classes that are described outside the file.
    classes: Classes = field(default_factory=dict)
    #: The numbers of the records to read, from 0, if not all are.
    rows: range | None = None


def suffix_of(name: str) -> str:
    return PurePath(uncompressed_name(name.lower())).suffix


def name_of(files: Sequence[TextFile]) -> str:
    return files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1:,} more"


def some_of(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES_LISTED
    return ", ".join(names[:MOST_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def data_file(name: str, path: Path, settings: TextSettings) -> DataFile:
    """Makes a `DataFile` with the encoding that the settings give for its name, or for all files."""
    encodings = encodings_by_file(settings.encoding)
    parts = PurePath(name).parts
    for named_file, encoding in encodings.items():
        ending = PurePath(named_file).parts
        if named_file and parts[-len(ending) :] == ending:
            return DataFile(name, path, encoding, settings.verbatim)
    return DataFile(name, path, encodings.get(""), settings.verbatim)


def require_data(file: TextFile, settings: TextSettings) -> None:
    """Refuses what would otherwise be read as text, and is none."""
    start = file.start()
    if start.startswith((PARQUET_MAGIC, *ARROW_MAGICS)):
        return
    file.require_text()
    if settings.verbatim or settings.data_format == "text":
        return
    if start.startswith(b"{\\rtf"):
        raise BinaryFileError(f"{file.name} is in Rich Text Format. Save it as plain text or as DOCX.")
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BinaryFileError(f"{file.name} is only a Git LFS pointer. Fetch the data with `git lfs pull`.")


def note_shared_encoding(files: Sequence[DataFile], settings: TextSettings) -> None:
    """Warns that one --encoding applies to several files, as a UTF-8 file among them is misread."""
    encoding = encodings_by_file(settings.encoding).get("")
    names = [file.name for file in files if encoding and file.codec() == encoding]
    if len(names) > 1:
        log.warning(
            "--encoding %s is applied to %s. To apply it to one file only, give --encoding %s=%s.",
            encoding,
            some_of(names),
            names[0],
            encoding,
        )
