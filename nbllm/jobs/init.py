"""Writes a new model."""

from pathlib import Path

from nbllm import file_guards
from nbllm.datasets.read.sources import listed, opened
from nbllm.formats.file_types import as_file_type
from nbllm.formats.output import claim_outputs
from nbllm.models.loading import checked_model
from nbllm.models.random_model import random_model
from nbllm.quantizing.writing import WrittenModel, write_model
from nbllm.settings import InitSettings, PathLike, TextSettings


@file_guards.job()
def init(output: PathLike, settings: InitSettings | None = None) -> WrittenModel:
    """Writes a llama model with random weights."""
    settings = settings or InitSettings()
    source = settings.vocabulary_text
    claim_outputs([output], listed(source))
    with opened(source, TextSettings()) as files:
        claim_outputs([output], [file.path for file in files])
        text = "\n".join("".join(file.chunks(keep_final_newline=False)) for file in files) if files else None
    model = checked_model(random_model(settings, text))
    return write_model(as_file_type(model, settings.type), Path(output), settings.type)
