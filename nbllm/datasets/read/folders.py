"""Chooses among the files of a folder, on disk or on the hub: their splits, and which are not data."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from nbllm.datasets.read.files import RECORD_SUFFIXES, suffix_of
from nbllm.errors import NbllmError
from nbllm.text.reading import uncompressed_name

#: The names that the hub and mlx-lm go by.
_SPLIT_NAMES = {
    "train": "train training",
    "valid": "valid validation val dev",
    "test": "test testing eval evaluation",
}
SPLITS = {name: split for split, names in _SPLIT_NAMES.items() for name in names.split()}
_SYSTEM_FILES = re.compile(r"desktop\.ini|thumbs\.db|~\$.*", re.IGNORECASE)
_DESCRIPTIONS = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
#: What `datasets` keeps beside the rows that it saves.
_BOOKKEEPING = re.compile(r"state\.json|dataset_dict\.json|cache-\w+\.arrow")


def walk(folder: Path, skipped: list[str]) -> list[str]:
    """Lists the regular files within a folder, in order. The others are added to `skipped`."""

    def refuse(error: OSError) -> None:
        raise NbllmError(f"Cannot read {error.filename}: {error.strerror}.")

    files = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        if real in seen:  # a link may lead back up
            folders.clear()
            continue
        seen.add(real)
        skipped += [f"{Path(parent, x)} (hidden)" for x in sorted(folders + names) if x.startswith(".")]
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.exists() and not path.is_file():
                skipped.append(f"{path} (not a regular file)")
            else:
                files.append(path.relative_to(folder).as_posix())
    return files


def split_of(name: str) -> str | None:
    """Finds the split in a file's name. A text's name must be the word alone, unlike the-night-train.txt."""
    path = PurePosixPath(uncompressed_name(name.lower()))
    between_words = r"[-_. \d]+" if path.suffix in RECORD_SUFFIXES else r"[-_ ]?\d+|\."
    words = re.split(between_words, path.stem)
    return next((SPLITS[word] for word in (*words, *reversed(path.parent.parts)) if word in SPLITS), None)


def stray_held_out(selected: Mapping[str, str | None]) -> list[str]:
    """Lists the validation and test files that would train, since no file is named for training."""
    if any(selected.values()):
        return []
    records = [name for name in selected if suffix_of(name) in RECORD_SUFFIXES]
    held_out = [name for name in records if split_of(name) in ("valid", "test")]
    return held_out if len(held_out) < len(records) else []


def reason_to_skip(name: str, suffixes: Collection[str]) -> str | None:
    """`suffixes` are those of all the files."""
    base = PurePosixPath(name).name
    if _SYSTEM_FILES.fullmatch(base):
        return "a system file"
    if ".arrow" in suffixes and _BOOKKEEPING.fullmatch(base):
        return "no data"
    has_records = not RECORD_SUFFIXES.keys().isdisjoint(suffixes)
    return "a description of the data" if has_records and _DESCRIPTIONS.fullmatch(base) else None


def choose(names: Sequence[str], wanted: Collection[str]) -> tuple[dict[str, str | None], dict[str, str]]:
    """Returns the files to read, each with its split if any, and the others, each with the reason.

    Where only "valid" is wanted and there is none, the test files stand in.
    """
    suffixes = set(map(suffix_of, names))
    skipped = {name: reason for name in names if (reason := reason_to_skip(name, suffixes))}
    splits = {name: split_of(name) for name in names if name not in skipped}
    present = set(splits.values())
    if "train" not in present or not present & {"valid", "test"}:
        return dict.fromkeys(splits), skipped
    if "train" not in wanted and "valid" not in present:
        wanted = ("test",)
    for name, split in splits.items():
        if split not in wanted:
            skipped[name] = f"the {split} split" if split else "of no split"
    return {name: split for name, split in splits.items() if split in wanted}, skipped
