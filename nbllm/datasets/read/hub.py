"""Fetches a data set's files from the Hugging Face hub: only those of the splits that are wanted."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nbllm.datasets.read.arrow import Classes
from nbllm.datasets.read.cards import CARD, Card
from nbllm.datasets.read.files import RECORD_SUFFIXES, some_of, suffix_of
from nbllm.datasets.read.folders import SPLITS, choose, reason_to_skip, split_of, walk
from nbllm.errors import NbllmError
from nbllm.formats.hub import HUB_ID, current_commit, fetching, may_be_hub_id
from nbllm.text.reading import uncompressed_name

_REFERENCE = re.compile(
    rf"(?P<repository>{HUB_ID})(?:@(?P<revision>\w[\w./-]*))?(?::(?P<part>[^\[]+))?(?:\[(?P<rows>.*)\])?",
    re.ASCII,
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


@dataclass(frozen=True)
class Download:
    repository: str
    #: The files by their names in the repository, each with its split.
    selected: dict[str, str | None]
    #: Their paths. Each is downloaded when it is asked for.
    paths: Iterator[Path]
    classes: Classes
    is_by_card: bool
    #: The name has chosen a configuration or a split.
    is_named: bool
    #: The slice that it ends with, if any, without the brackets.
    rows: str | None


def is_on_hub(source: object) -> bool:
    """Tells whether a source names a hub data set. OWNER/NAME does, unless it looks like a mistyped path."""
    if not isinstance(source, str) or os.path.lexists(source):
        return False
    return source.startswith("hf:") or may_be_hub_id(source.partition(":")[0])


def _listing(repository: str, revision: str | None, offline: bool) -> list[str]:
    """Lists a data set's files, or those on disk if the hub is not asked or does not answer."""
    from huggingface_hub import list_repo_files, snapshot_download

    with suppress(OSError, ValueError):
        folder = Path(
            snapshot_download(repository, repo_type="dataset", revision=revision, local_files_only=True)
        )
        if current_commit(repository, offline, "dataset") is None:
            return walk(folder, [])
    with fetching(repository, offline, "data set"):
        return sorted(list_repo_files(repository, repo_type="dataset", revision=revision))


def _named_split(name: str) -> str:
    """Returns a file's split as the hub spells it, which may be a longer name such as train_sft."""
    path = PurePosixPath(uncompressed_name(name))
    return path.parent.name if path.stem.isdecimal() else _SHARD.sub("", path.stem)


def _subset(name: str) -> str:
    """Returns the folder that holds all the splits of one of the data set's configurations."""
    folders = PurePosixPath(name).parent.parts
    return "/".join(each for each in folders if each not in (*SPLITS, "data", _named_split(name)))


def _label(name: str) -> str:
    return f"{_subset(name)}/{_named_split(name)}".removeprefix("/")


def _select(names: list[str], split: str | None, wanted: Collection[str]) -> dict[str, str | None]:
    own = [name for name in names if not _subset(name)]
    if split is None:
        means_own = any(name.startswith("data/") and _SHARD.search(name) for name in own)
    else:
        means_own = any(_named_split(name) == split for name in own)
    if means_own:
        names = own  # as in `datasets`, those in data/ are the default configuration
    if split is None or any(_subset(name) == split for name in names):
        return choose([name for name in names if split in (None, _subset(name))], wanted)[0]
    if split == "train" and not any(map(split_of, names)):  # as on the hub, it is then all of them
        return dict.fromkeys(names)
    subset, _, last = split.rpartition("/")
    within = [name for name in names if subset in ("", _subset(name))]
    exact = [split] if split in names else [name for name in within if _named_split(name) == last]
    return dict.fromkeys(exact or [name for name in within if split_of(name) == SPLITS.get(last, last)])


def _is_ambiguous(selected: dict[str, str | None]) -> bool:
    """Two configurations, or one split in two formats or variants, would train the same rows twice."""
    shards = [name for name in selected if _SHARD.search(name)]
    variants = {(selected[name], _named_split(name)) for name in shards}
    formats = {suffix_of(name) == ".parquet" for name in selected}
    return len(set(map(_subset, selected))) > 1 or len(variants) > len(dict(variants)) or len(formats) > 1


def _select_by_names(
    repository: str, names: list[str], part: str | None, wanted: Collection[str]
) -> dict[str, str | None]:
    selected = _select(names, part, wanted)
    if not selected or _is_ambiguous(selected):
        labels = sorted(set(map(_label, names)))
        problem = "has several sets of data" if selected else f"has no split {part!r}"
        choices = labels if len(labels) > 1 and len(set(map(suffix_of, names))) == 1 else names
        raise NbllmError(
            f"{repository} {problem}. Give hf:{repository}:SPLIT with one of {some_of(choices)}."
        )
    return selected


def _data_files(repository: str, listing: list[str], skipped: list[str]) -> list[str]:
    suffixes = set(map(suffix_of, listing))
    visible = [name for name in listing if not name.startswith(".") and not reason_to_skip(name, suffixes)]
    names = [name for name in visible if suffix_of(name) in RECORD_SUFFIXES]
    others = (name for name in visible if suffix_of(name) not in RECORD_SUFFIXES)
    skipped += [f"{repository}/{name} (not Parquet, JSON or CSV)" for name in others]
    if not names:
        raise NbllmError(f"{repository} has no Parquet, JSON or CSV file. nbllm runs no loading script.")
    return names


def download(source: str, wanted: Collection[str], offline: bool, skipped: list[str]) -> Download:
    """Chooses the wanted files: by the card if that lists configurations, and otherwise by their names."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    found = _REFERENCE.fullmatch(source.removeprefix("hf:"))
    if not found:
        raise NbllmError(f"{source} should be hf:OWNER/NAME, or as in hf:OWNER/NAME@REVISION:SPLIT[:100].")
    repository, revision, part = found.group("repository", "revision", "part")

    def fetched(name: str) -> Path:
        """The library asks the hub for a newer file, and uses the one on disk if it gets no answer."""
        if offline:
            cached = try_to_load_from_cache(repository, name, repo_type="dataset", revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        with fetching(f"{repository}/{name}", offline, "data set"):
            return Path(hf_hub_download(repository, name, repo_type="dataset", revision=revision))

    listing = _listing(repository, revision, offline)
    names = _data_files(repository, listing, skipped)
    card = Card(repository, fetched(CARD) if CARD in listing else None, names)
    is_by_card = bool(card.configurations) and part not in names
    if is_by_card:
        choice = card.choose(part, wanted, f"Give hf:{repository}:SPLIT with one of")
        selected = choice.files
        classes = card.classes(choice.configuration)
    else:
        selected = _select_by_names(repository, names, part, wanted)
        classes = card.classes()
    if part is None:
        skipped += [f"{repository}/{name} (another split)" for name in names if name not in selected]
    return Download(
        repository, selected, map(fetched, selected), classes, is_by_card, bool(part), found["rows"]
    )
