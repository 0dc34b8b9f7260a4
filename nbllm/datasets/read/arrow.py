"""Reads the rows of Parquet and Arrow files, and the names of classes that `datasets` keeps beside them."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from nbllm.datasets.notices import Note, NoteAt, Notice, RecordError
from nbllm.datasets.read.values import plain_name, without_padding
from nbllm.errors import NbllmError
from nbllm.text.reading import LONGEST_RECORD, TextFile, too_long

#: By the plain name of a column of numbers, the name of each number.
type Classes = dict[str, list[str]]

PARQUET_MAGIC = b"PAR1"
#: An Arrow file for random access, and an Arrow stream, which `save_to_disk` writes.
ARROW_MAGICS = b"ARROW1", b"\xff\xff\xff\xff"
ROWS_AT_A_TIME = 64
_NAMED = Notice("has a class's number, which is read as its name", logging.INFO, since_reading=3)
_UNLABELLED = Notice("has the class -1, which stands for no label", since_reading=3)


@contextmanager
def _opened(file: TextFile) -> Iterator[tuple[Any, Iterator[tuple[Any, float]]]]:
    """Gives the schema, and each batch of rows with the share of the file that has then been read."""
    start = file.start()
    kind = "Arrow" if start.startswith(ARROW_MAGICS) else "Parquet"
    try:
        import pyarrow
        from pyarrow import ipc, parquet
    except ImportError:
        raise NbllmError(f"{file.name} is {kind}, which needs the extra: pip install '.[parquet]'") from None
    try:
        with pyarrow.OSFile(str(file.path)) as source:
            if kind == "Parquet":
                table = parquet.ParquetFile(source)
                batches = enumerate(table.iter_batches(batch_size=ROWS_AT_A_TIME))
                yield (
                    table.schema_arrow,
                    ((x, at * ROWS_AT_A_TIME / table.metadata.num_rows) for at, x in batches),
                )
            elif start.startswith(ARROW_MAGICS[0]):
                table = ipc.open_file(source)
                count = table.num_record_batches
                yield table.schema, ((table.get_batch(at), at / count) for at in range(count))
            else:
                stream = ipc.open_stream(source)
                yield stream.schema, ((batch, source.tell() / source.size()) for batch in stream)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise NbllmError(f"{file.name} is a truncated or damaged {kind} file ({error}).") from None


def arrow_records(file: TextFile, note: NoteAt) -> Iterator[tuple[str, Any]]:
    size = file.path.stat().st_size
    number = 0
    with _opened(file) as (_, batches):
        for batch, share in batches:
            file.position = int(size * share)
            for start in range(0, len(batch), ROWS_AT_A_TIME):
                for row in batch.slice(start, ROWS_AT_A_TIME).to_pylist():
                    number += 1
                    place = f"row {number}"
                    if len(str(row)) > LONGEST_RECORD:
                        raise too_long(f"{file.name}, {place}")
                    yield place, without_padding(row, lambda notice: note(notice, place))  # noqa: B023


def _names_in(feature: Any) -> list[str] | None:
    """Finds a ClassLabel, or a list of them, as a file's metadata or a data set's card describes it."""
    if isinstance(feature, list) and len(feature) == 1:
        return _names_in(feature[0])
    if not isinstance(feature, dict):
        return None
    names = feature.get("names")
    if isinstance(names, dict):  # a card has them by number
        names = [names.get(str(at), names.get(at)) for at in range(len(names))]
    if isinstance(names, list) and None not in names:
        return list(map(str, names))
    inner = (
        feature[key] for key in ("feature", "dtype", "sequence", "list", "class_label") if key in feature
    )
    return _names_in(next(inner, None))


def classes_in(features: Mapping[str, Any]) -> Classes:
    return {plain_name(column): names for column, each in features.items() if (names := _names_in(each))}


def stored_classes(file: TextFile) -> Classes:
    # Another program's metadata may have any shape.
    with _opened(file) as (schema, _), suppress(AttributeError, LookupError, TypeError, ValueError):
        return classes_in(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _named(value: Any, names: list[str], note: Note) -> Any:
    if isinstance(value, list):
        return [name for each in value if (name := _named(each, names, note)) is not None]
    is_digits = isinstance(value, str) and value not in names and value.removeprefix("-").isdecimal()
    number = int(value) if is_digits and len(value) < 10 else value
    if type(number) is not int:
        return value
    if number == -1:
        note(_UNLABELLED)
        return None
    if not 0 <= number < len(names):
        raise RecordError(f"its class is {number}, and the data set has only {len(names)} classes")
    note(_NAMED)
    return names[number]


def with_class_names(record: Any, classes: Classes, note: Note) -> Any:
    """Gives the record with names for its classes' numbers, or its `RecordError`."""
    if not (classes and isinstance(record, dict)):
        return record
    try:
        for key in record:
            if names := classes.get(plain_name(key)):
                named = _named(record[key], names, note)
                record[key] = "" if named is None else named
    except RecordError as error:
        return error
    return record
