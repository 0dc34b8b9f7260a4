"""Reads the rows of CSV, TSV and Parquet files as records."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbllm.datasets.notices import NoteAt, Notice, RecordError, reinterpreted
from nbllm.datasets.read.records import Row, Schema
from nbllm.datasets.read.values import plain_name, without_padding
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: A title and notes may stand above the header.
LINES_SEARCHED = 20
_SEPARATORS = ",\t;|"
#: For a table of one column, whose commas are text.
_NO_SEPARATOR = "\x1f"
_ABOVE_HEADER = Notice("is above the header, and is skipped", logging.INFO, subject="line")
_QUOTES_AS_TEXT = reinterpreted(
    "has quotes that would join rows. As every line is a whole row, they are read as text",
    logging.WARNING,
    "file",
)
_JOINED_ROWS = Notice(
    "has quotes that join rows, though every line is a whole row. If the quotes are text, double them",
    subject="file",
)
_SPILLED = Notice(
    "has a space at the start of an unused cell. If the cell before it has a comma, it needs quotes",
    subject="row",
)


@dataclass(frozen=True)
class Header:
    lines_above: int
    separator: str
    names: list[str]
    #: A space follows each separator.
    is_spaced: bool


def is_named(column: str) -> bool:
    return not re.fullmatch(r"(column|unnamed:)_\d+|", column)


def _possible_headers(lines: list[str]) -> Iterator[Header]:
    for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if len(line) < 10_000 and "\r" not in line:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            is_spaced = line.count(f"{separator} ") == line.count(separator)
            yield Header(
                above, separator if len(cells) > 1 else _NO_SEPARATOR, list(map(plain_name, cells)), is_spaced
            )


def find_header(lines: list[str], schema: Schema) -> Header | None:
    """The line and separator that give a known kind with the most columns."""
    known = (header for header in _possible_headers(lines) if schema.knows(header.names))
    return max(known, key=lambda header: sum(map(bool, header.names)), default=None)


def _header_of_two(lines: list[str]) -> Header | None:
    """The first line with several names, if they are two. A title has a space after its comma."""
    several = [header for header in _possible_headers(lines) if sum(map(is_named, header.names)) > 1]
    if not several:
        return None
    first = several[0]
    later = [header for header in several if header.lines_above > first.lines_above]
    if first.is_spaced and len(later) > 1 and not any(header.is_spaced for header in later[:3]):
        first = later[0]
    return first if sum(map(is_named, first.names)) == 2 else None


def _rows(file: TextFile, header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
    row_size = 0
    has_ended = False

    def lines() -> Iterator[str]:
        """Notes what csv has asked for, since its errors are all of one type."""
        nonlocal row_size, has_ended
        for line in itertools.islice(file.lines(), header.lines_above + 1, None):
            row_size += len(line)
            yield line
        has_ended = True

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    reader = csv.reader(
        lines(),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        line = header.lines_above + reader.line_num + 2
        row_size = 0
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if row_size > LONGEST_RECORD:
                raise too_long(f"{file.name}, line {line}") from None
            if has_ended and header.separator != "\t":
                raise NbllmError(
                    f"{file.name}, line {line}: a quote is never closed, so the rows after it cannot be read."
                ) from None
            yield line, error


def _uses_quotes(file: TextFile, header: Header, note: NoteAt) -> bool:
    """Spreadsheets quote the cells of a tab-separated file, and most programs do not."""
    is_tsv = header.separator == "\t"
    if is_tsv and not all(isinstance(row, list) for _, row in _rows(file, header, True)):
        return False
    lines = (row for _, row in _rows(file, header, False) if row)
    if len(header.names) == 1 or any(not isinstance(x, list) or len(x) != len(header.names) for x in lines):
        return True
    for line, row in _rows(file, header, True):
        if isinstance(row, list) and any("\n" in cell for cell in row):
            note(_QUOTES_AS_TEXT if is_tsv else _JOINED_ROWS, f"line {line}")
            return not is_tsv
    return True


def _header_of(file: TextFile, top: list[str], schema: Schema) -> Header:
    header = find_header(top, schema) or _header_of_two(top)
    if header is None:
        first = next(line for line in top if line.strip()).strip()[:100]
        raise NbllmError(f"{file.name} begins with {first!r}, and its header needs {schema.expected()}.")
    for name in schema.fitted(header.names).names_read(header.names):
        if header.names.count(name) > 1:
            raise NbllmError(f"{file.name} has two columns named {name!r}. Rename one.")
    return header


def table_records(file: TextFile, schema: Schema, note: NoteAt) -> Iterator[tuple[str, Any]]:
    top = list(itertools.islice(file.lines(), LINES_SEARCHED))
    if not "".join(top).strip():
        return
    header = _header_of(file, top, schema)
    for line, text in enumerate(top[: header.lines_above], 1):
        if text.strip(_SEPARATORS + " \n"):
            note(_ABOVE_HEADER, f"line {line}")
    names = header.names
    keys = [x if x and x not in names[:at] else f"column {at + 1}" for at, x in enumerate(names)]
    read = schema.fitted(names).names_read(names)
    after_read = [at for at in range(1, len(names)) if names[at - 1] in read and names[at] not in read]
    last_name = max(at for at, name in enumerate(names) if name)
    for line, row in _rows(file, header, _uses_quotes(file, header, note)):
        if isinstance(row, csv.Error):
            yield f"line {line}", RecordError(f"its quotes are out of place ({row})")
        elif not "".join(row).strip(" \t\x1a") or _is_header(row, names):
            continue  # a blank row, or the header again where files were joined
        elif len(row) <= last_name or "".join(row[len(names) :]).strip():
            cause = (
                f"it has {len(row)} cells and the header {len(names)}; a cell with a separator needs quotes"
            )
            yield f"line {line}", RecordError(cause)
        else:
            if header.separator == "," and any(
                re.match(r" \S", row[at]) for at in after_read if at < len(row)
            ):
                note(_SPILLED, f"line {line}")
            yield f"line {line}", Row(zip(keys, row, strict=False))


def _is_header(row: list[str], names: list[str]) -> bool:
    return len(row) == len(names) and all(
        len(x) < 200 and plain_name(x) == y for x, y in zip(row, names, strict=True)
    )


def parquet_records(file: TextFile, note: NoteAt) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise NbllmError(f"{file.name} is Parquet, which needs the extra: pip install '.[parquet]'") from None
    try:
        with parquet.ParquetFile(file.path) as table:
            rows = (row for batch in table.iter_batches(batch_size=64) for row in batch.to_pylist())
            size = file.path.stat().st_size
            for number, row in enumerate(rows, 1):
                file.position = size * number // table.metadata.num_rows
                if len(str(row)) > LONGEST_RECORD:
                    raise too_long(f"{file.name}, row {number}")
                place = f"row {number}"
                yield place, without_padding(row, lambda notice: note(notice, place))  # noqa: B023
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise NbllmError(f"{file.name} is a truncated or damaged Parquet file ({error}).") from None
