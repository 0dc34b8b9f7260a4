"""Turns paths, folders and streams into a list of files that can be read more than once."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from nbllm.errors import NbllmError
from nbllm.formats.output import writing
from nbllm.settings import DataSource, TextSettings, TextSource
from nbllm.text.reading import CHUNK_SIZE, BinaryFileError, TextFile

log = logging.getLogger(__name__)

PARQUET_MAGIC = b"PAR1"
MOST_NAMES_LISTED = 10
_TEXT_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")


def listed(source: DataSource | None) -> list[TextSource]:
    if isinstance(source, Sequence) and not isinstance(source, str):
        return list(source)
    return [] if source is None else [source]


def name_of(files: Sequence[TextFile]) -> str:
    return files[0].name if len(files) == 1 else f"{files[0].name} and {len(files) - 1:,} more"


def _require_text(file: TextFile) -> None:
    if not file.start().startswith(PARQUET_MAGIC):
        file.require_text()


def _in_folder(folder: Path, settings: TextSettings) -> list[TextFile]:
    def refuse(error: OSError) -> None:
        raise NbllmError(f"Cannot read {error.filename}: {error.strerror}.")

    files, skipped = [], []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:  # a link may lead back up
            folders.clear()
            continue
        seen.add(real)
        skipped += [f"{Path(parent, x)} (hidden)" for x in sorted(folders + names) if x.startswith(".")]
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.exists() and not path.is_file():
                skipped.append(f"{path} (not a regular file)")
                continue
            try:
                _require_text(TextFile(str(path), path, settings.encoding))
                files.append(TextFile(str(path), path, settings.encoding, settings.verbatim))
            except BinaryFileError as error:
                if path.name.lower().removesuffix(".gz").endswith(_TEXT_SUFFIXES):  # it was meant to be read
                    log.warning("%s It is left out.", error)
                skipped.append(f"{path} (binary)")
    if skipped:
        more = len(skipped) - MOST_NAMES_LISTED
        rest = f" and {more:,} more" if more > 0 else ""
        log.info("Skipped %s%s.", ", ".join(skipped[:MOST_NAMES_LISTED]), rest)
    if not files:
        raise NbllmError(f"The folder {folder} holds no text or data file.")
    return files


def _spooled(stream: IO[Any], name: str, path: Path, settings: TextSettings) -> TextFile:
    start = stream.read(CHUNK_SIZE)
    is_text = isinstance(start, str)
    file = TextFile(name, path, None if is_text else settings.encoding, is_text or settings.verbatim)
    with writing(path), path.open("wb") as copy:
        if is_text:  # a command-line argument can hold bytes that are not text, which reading then names
            copy.write((start + stream.read()).encode(errors="surrogatepass"))
            return file
        copy.write(start)
        copy.flush()
        if not start.startswith(b"\x1f\x8b"):  # an endless stream of binary must not fill the disk
            _require_text(file)
        shutil.copyfileobj(stream, copy)
    return file


@contextmanager
def opened(source: DataSource | None, settings: TextSettings) -> Iterator[list[TextFile]]:
    """A stream or a pipe is copied to a temporary file. A text stream is taken exactly as it is."""
    files: list[TextFile] = []
    with ExitStack() as stack:

        def spool(stream: IO[Any], name: str) -> None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="nbllm-"))
            files.append(_spooled(stream, name, Path(folder, "stream"), settings))

        for each in listed(source):
            if not isinstance(each, str | os.PathLike):
                spool(each, "Standard input" if each is getattr(sys.stdin, "buffer", None) else "The text")
            elif os.path.isdir(each):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
                files += _in_folder(Path(each), settings)
            elif os.path.isfile(each):  # noqa: PTH113
                files.append(TextFile(os.fspath(each), Path(each), settings.encoding, settings.verbatim))
                _require_text(files[-1])
            else:
                try:
                    spool(stack.enter_context(Path(each).open("rb")), os.fspath(each))
                except OSError as error:
                    raise NbllmError(f"Cannot read {os.fspath(each)}: {error.strerror}.") from None
        if source is not None and not files:
            raise NbllmError("No text was given.")
        yield files
