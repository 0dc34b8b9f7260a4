"""Turns the sheets of an Excel or OpenDocument workbook into CSV files, which are read like any other."""

import csv
import datetime
import itertools
import logging
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbllm.datasets.read.files import DataFile, some_of, suffix_of
from nbllm.datasets.read.folders import split_of
from nbllm.datasets.read.records import Schema
from nbllm.datasets.read.tables import LINES_SEARCHED, find_header
from nbllm.errors import NbllmError
from nbllm.formats.output import writing
from nbllm.settings import TextSettings
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

#: The most bytes in a workbook when it is unpacked. The library holds a whole sheet in memory.
LARGEST_WORKBOOK = 2**30
OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_OPEN_DOCUMENT = b"application/vnd.oasis.opendocument.spreadsheet"


def is_workbook(file: DataFile) -> bool:
    start = file.start()
    if start.startswith(OLD_OFFICE_MAGIC):  # old Word files and encrypted workbooks begin so too
        return suffix_of(file.name).startswith(".xls")
    if not start.startswith(b"PK\x03\x04"):
        return False
    try:
        with zipfile.ZipFile(file.path) as archive:
            parts = archive.infolist()
    except zipfile.BadZipFile:
        return suffix_of(file.name).startswith((".xls", ".ods"))
    if not (_OPEN_DOCUMENT in start[:100] or any(each.filename.startswith("xl/") for each in parts)):
        return False
    if sum(each.file_size for each in parts) > LARGEST_WORKBOOK:
        raise NbllmError(
            f"{file.name} unpacks to more than {format_bytes(LARGEST_WORKBOOK)}. Save it as CSV."
        )
    return True


def _text_of(cell: Any) -> str:
    """Spells a cell as a spreadsheet's general format does. Every number is stored as a float."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


def _visible_sheets(file: DataFile) -> Iterator[tuple[str, list[list[Any]]]]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            for sheet in workbook.sheets_metadata:
                if (sheet.typ, sheet.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible):
                    cells = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                    yield sheet.name, cells.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise NbllmError(
            f"{file.name} is a damaged, encrypted or oversized workbook ({error!s:.200})."
        ) from None


def _as_csv(name: str, rows: list[list[Any]], path: Path) -> DataFile:
    with writing(path), path.open("w", encoding="utf-8", errors="replace", newline="") as stream:
        csv.writer(stream).writerows(map(_text_of, row) for row in rows)
    return DataFile(name, path, layout="csv")


def _has_known_header(sheet: DataFile, settings: TextSettings) -> bool:
    return find_header(list(itertools.islice(sheet.lines(), LINES_SEARCHED)), Schema(settings)) is not None


def sheets_of(file: DataFile, settings: TextSettings, new_path: Callable[[], Path]) -> dict[str, DataFile]:
    """Gives the sheets that hold the data, each by a file's name that stands for it in a folder.

    Of several, they are those with known columns, or else those that are named for a split.
    """
    sheets = {
        f"{name}.csv": _as_csv(f"{file.name}, sheet {name}", rows, new_path())
        for name, rows in _visible_sheets(file)
        if any(cell != "" for row in rows for cell in row)
    }
    if not sheets:
        raise NbllmError(f"{file.name} has no visible sheet with anything in it.")
    if len(sheets) == 1:
        return sheets
    known = {name: sheet for name, sheet in sheets.items() if _has_known_header(sheet, settings)}
    chosen = known or {name: sheet for name, sheet in sheets.items() if split_of(name)}
    others = some_of([name.removesuffix(".csv") for name in sheets if name not in chosen])
    if not chosen:
        raise NbllmError(
            f"{file.name} has the sheets {others}, and none has columns that nbllm knows. "
            "Name the data's columns, as in --field prompt=NAME --field completion=NAME."
        )
    if others:
        log.warning("Skipped the sheets %s of %s, which do not have the data's columns.", others, file.name)
    return chosen
