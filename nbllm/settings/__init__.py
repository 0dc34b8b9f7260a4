"""The settings of each job, with their defaults and ranges. Light to import, so that `--help` is quick."""

from nbllm.settings.base import Adapters, DataSource, PathLike, TextSource
from nbllm.settings.evaluation import ChoiceSettings, EvaluateSettings, GenerateSettings, PerplexitySettings
from nbllm.settings.running import (
    BatchSettings,
    InputSettings,
    MachineSettings,
    ReadingSettings,
    RunSettings,
    TextSettings,
)
from nbllm.settings.training import FinetuneSettings
from nbllm.settings.writing import ConvertSettings, InitSettings, MergeSettings, QuantizeSettings

__all__ = [
    "Adapters",
    "BatchSettings",
    "ChoiceSettings",
    "ConvertSettings",
    "DataSource",
    "EvaluateSettings",
    "FinetuneSettings",
    "GenerateSettings",
    "InitSettings",
    "InputSettings",
    "MachineSettings",
    "MergeSettings",
    "PathLike",
    "PerplexitySettings",
    "QuantizeSettings",
    "ReadingSettings",
    "RunSettings",
    "TextSettings",
    "TextSource",
]
