"""A data set's card: the README whose header lists the configurations, their splits and their classes."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from nbllm.datasets.notices import Notice
from nbllm.datasets.read.arrow import Classes, classes_in
from nbllm.datasets.read.files import some_of
from nbllm.datasets.read.folders import SPLITS, split_of
from nbllm.errors import NbllmError

CARD = "README.md"
BY_CARD = Notice("is chosen by the data set's card", logging.DEBUG, since_reading=3, subject="file")


class _Split(msgspec.Struct):
    split: str
    path: str | list[str]


class _Configuration(msgspec.Struct):
    config_name: str
    data_files: str | list[str | _Split] = []
    data_dir: str = ""
    default: bool = False


class _Info(msgspec.Struct):
    config_name: str = "default"
    features: list[dict[str, Any]] = []


class _Header(msgspec.Struct):
    #: Early cards have only the names.
    configs: list[_Configuration | str] | None = None
    dataset_info: _Info | list[_Info] | None = None


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    from fsspec.utils import glob_translate

    return sorted(filter(re.compile(glob_translate(pattern)).match, names))


def _splits_of(configuration: _Configuration, names: Sequence[str]) -> dict[str, list[str]]:
    """Gives each split's files. Files that the card gives no split are all for training."""
    folder = PurePosixPath(configuration.data_dir)
    entries = configuration.data_files
    splits: dict[str, list[str]] = {}
    if not entries:
        for name in _matching(f"{folder / '**'}", names):
            splits.setdefault(split_of(name) or "train", []).append(name)
    for entry in [entries] if isinstance(entries, str) else entries:
        split = _Split("train", entry) if isinstance(entry, str) else entry
        for pattern in [split.path] if isinstance(split.path, str) else split.path:
            splits.setdefault(split.split, []).extend(_matching(f"{folder / pattern}", names))
    return splits


def _serving_as(role: str, splits: Collection[str]) -> list[str]:
    exact = [name for name in splits if SPLITS.get(name) == role]
    return exact or [name for name in splits if split_of(f"{name}.csv") == role]


def _wanted_splits(splits: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Gives the splits to read, each with its role. There are none if the choice is unclear."""
    if len(splits) == 1:
        return dict.fromkeys(splits, "train")
    if "train" not in wanted:
        return dict.fromkeys(_serving_as("valid", splits) or _serving_as("test", splits), "valid")
    if len(_serving_as("train", splits)) != 1:
        return {}
    return {name: role for role in wanted for name in _serving_as(role, splits)}


@dataclass(frozen=True)
class Choice:
    #: The files to read, each with its role.
    files: dict[str, str | None]
    configuration: str


class Card:
    def __init__(self, name: str, path: Path | None, names: Sequence[str]) -> None:
        """`names` are the data files of the data set that is called `name`. With no `path` it is blank."""
        self._name = name
        header = self._read(path) if path else _Header()
        listed = [each for each in header.configs or [] if isinstance(each, _Configuration)]
        self.configurations = {each.config_name: _splits_of(each, names) for each in listed}
        defaults = (
            x.config_name for x in listed if x.default or x.config_name == "default" or len(listed) == 1
        )
        self._default = next(defaults, None)
        infos = header.dataset_info or []
        self._features = {x.config_name: x.features for x in ([infos] if isinstance(infos, _Info) else infos)}

    def _read(self, path: Path) -> _Header:
        from huggingface_hub import metadata_load

        try:
            return msgspec.convert(metadata_load(path) or {}, _Header)
        except Exception as error:  # the library lets YAML's own errors through
            cause = " ".join(str(error).split())
            raise NbllmError(f"The header of {self._name}/{CARD} is not valid ({cause:.200}).") from None

    def classes(self, configuration: str = "default") -> Classes:
        features = self._features.get(configuration, [])
        return classes_in({str(each.get("name")): each for each in features})

    def choose(self, part: str | None, wanted: Collection[str], advice: str) -> Choice:
        """`part` names a configuration, a split, or both with a slash. `advice` leads to the choices."""
        configuration, _, split = (part or "").rpartition("/")
        if part in self.configurations:
            configuration = part
            split = ""
        configuration = configuration or self._default or ""
        splits = self.configurations.get(configuration, {})
        chosen = _wanted_splits(splits, wanted)
        if split:
            named = [split] if split in splits else _serving_as(SPLITS.get(split, split), splits)
            chosen = dict.fromkeys(named, "train") if len(named) == 1 else {}
        if not chosen:
            is_missing = bool(split and (splits or "/" in (part or "")))
            problem = f"has no split {part!r}" if is_missing else "has several sets of data"
            choices = [f"{name}/{each}" for name, own in self.configurations.items() for each in own]
            raise NbllmError(f"{self._name} {problem}. {advice} {some_of(choices)}.")
        if empty := [name for name in chosen if not splits[name]]:
            raise NbllmError(f"{self._name} has no data file for its split {configuration}/{empty[0]}.")
        return Choice({file: role for name, role in chosen.items() for file in splits[name]}, configuration)
