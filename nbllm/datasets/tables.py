"""Reads the rows of CSV, TSV and Parquet files as records."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbllm.datasets.records import RecordError, Schema, plain_name
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: A title and notes may stand above the header.
LINES_SEARCHED = 20
_SEPARATORS = ",\t;|"
#: For a table of one column, whose commas are text.
_NO_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class Header:
    lines_above: int
    separator: str
    names: list[str]
    #: A space follows each separator.
    is_spaced: bool


def find_header(lines: list[str], schema: Schema) -> Header | None:
    """The line and separator that give a known kind with the most columns."""
    found = []
    for (above, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if len(line) < 10_000 and "\r" not in line:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if schema.kind_of(names := list(map(plain_name, cells))):
                is_spaced = line.count(f"{separator} ") == line.count(separator)
                found.append(Header(above, separator if len(names) > 1 else _NO_SEPARATOR, names, is_spaced))
    return max(found, key=lambda header: sum(map(bool, header.names)), default=None)


def _rows(file: TextFile, header: Header, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
    row_size, has_ended = 0, False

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


def table_records(file: TextFile, schema: Schema) -> Iterator[tuple[str, Any]]:
    top = list(itertools.islice(file.lines(), LINES_SEARCHED))
    if not "".join(top).strip():
        return
    header = find_header(top, schema)
    if header is None:
        first = next(line for line in top if line.strip()).strip()[:100]
        raise NbllmError(f"{file.name} begins with {first!r}, and its header needs {schema.expected()}.")
    names = header.names
    for name in filter(None, names):
        if names.count(name) > 1 and schema.kind_of(names) != schema.kind_of([x for x in names if x != name]):
            raise NbllmError(f"{file.name} has two columns named {name!r}. Rename one.")
    # Spreadsheets quote the cells of a tab-separated file, and most programs do not.
    quoted = header.separator != "\t" or all(isinstance(row, list) for _, row in _rows(file, header, True))
    last_name = max(at for at, name in enumerate(names) if name)
    for line, row in _rows(file, header, quoted):
        if isinstance(row, csv.Error):
            yield f"line {line}", RecordError(f"its quotes are out of place ({row})")
        elif not "".join(row).strip(" \t\x1a") or list(map(plain_name, row)) == names:
            continue  # a blank row, or the header again where files were joined
        elif len(row) <= last_name or "".join(row[len(names) :]).strip():
            cause = (
                f"it has {len(row)} cells and the header {len(names)}; a cell with a separator needs quotes"
            )
            yield f"line {line}", RecordError(cause)
        else:
            yield f"line {line}", dict(zip(names, row, strict=False))


def parquet_records(file: TextFile) -> Iterator[tuple[str, Any]]:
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
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise NbllmError(f"{file.name} is a truncated or damaged Parquet file ({error}).") from None
