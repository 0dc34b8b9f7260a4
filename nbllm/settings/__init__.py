"""The settings of each job, with their defaults and ranges. Light to import, so that `--help` is quick."""

from nbllm.settings.base import Adapters, DataSource, PathLike, TextSource
from nbllm.settings.running import PerplexitySettings, RunSettings, TextSettings
from nbllm.settings.training import FinetuneSettings
from nbllm.settings.writing import ConvertSettings, InitSettings, MergeSettings

__all__ = [
    "Adapters",
    "ConvertSettings",
    "DataSource",
    "FinetuneSettings",
    "InitSettings",
    "MergeSettings",
    "PathLike",
    "PerplexitySettings",
    "RunSettings",
    "TextSettings",
    "TextSource",
]
