"""Takes a slice of a split's rows, written as in `datasets`: [:100], [-100:] or [10%:20%]."""

import itertools
import re
from collections.abc import Iterable

from nbllm.datasets.notices import Tally
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.layouts import format_of, records_of
from nbllm.errors import NbllmError
from nbllm.settings import TextSettings
from nbllm.settings.running import asking_for_replies

_BOUND = r"(-?\d[\d_]{0,20}%?)?"


def _row(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    number = int(bound.removesuffix("%").replace("_", ""))
    return round(number * total / 100) if bound.endswith("%") else number


def sliced(files: Iterable[DataFile], text: str, settings: TextSettings) -> list[DataFile]:
    """Gives the files that have rows of the slice. Those after its end are not even opened, if it allows."""
    found = re.fullmatch(f"{_BOUND}:{_BOUND}", text)
    if not found:
        raise NbllmError(f"[{text}] is no slice of rows. Write it as [:100], [-100:] or [10%:20%].")
    needs_total = "%" in text or "-" in text or found[2] is None
    enough = None if needs_total else _row(found[2], 0)
    counted = []
    total = 0
    for file in files:
        _, records = records_of(file, format_of(file, settings), asking_for_replies(settings), Tally())
        count = sum(1 for _ in itertools.islice(records, enough))
        counted.append((file, total, count))
        total += count
        if enough is not None and total >= enough:
            break
    start, stop, _ = slice(_row(found[1], total), _row(found[2], total)).indices(total)
    if start >= stop:
        raise NbllmError(f"The slice [{text}] has no rows.")
    for file, first, count in counted:
        file.rows = range(max(0, start - first), min(count, stop - first))
    return [file for file, _, _ in counted if file.rows]
