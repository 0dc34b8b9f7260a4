"""The small jobs beside training and scoring."""

import math
from dataclasses import dataclass
from pathlib import Path

from nbllm.dtypes import dtype_named
from nbllm.formats.gguf_writer import check_room_for, write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_output
from nbllm.models.loading import open_model
from nbllm.models.network import Network
from nbllm.models.random_model import random_model
from nbllm.settings import ConvertSettings, InitSettings, PathLike, TextSettings, TextSource
from nbllm.text.reading import read_text
from nbllm.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class WrittenModel:
    output: str
    type: str
    parameters: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    tokens: list[int]
    #: Each token's text. A byte that is only part of a character is spelt \xHH.
    pieces: list[str]


def convert(model: PathLike, output: PathLike, settings: ConvertSettings | None = None) -> WrittenModel:
    """Writes a Hugging Face model as a GGUF, or a GGUF with matrices of another type."""
    settings = settings or ConvertSettings()
    check_output(Path(output), [model])
    file = open_model(model, settings.offline)
    check_output(Path(output), file.paths)
    return _write(file, Path(output), settings.type)


def init(output: PathLike, settings: InitSettings | None = None) -> WrittenModel:
    """Writes a llama model with random weights."""
    settings = settings or InitSettings()
    source = settings.vocabulary_text
    check_output(Path(output), [source])
    text = None if source is None else read_text(source, TextSettings())
    return _write(random_model(settings, text), Path(output), settings.type)


def tokenize(model: PathLike, text: TextSource, settings: TextSettings | None = None) -> Tokenization:
    """The whole text's tokens, with nothing added or dropped. A vocabulary-only GGUF will do."""
    settings = settings or TextSettings()
    content = read_text(text, settings, keep_final_newline=True)
    tokenizer = Tokenizer(open_model(model, settings.offline, weights=False))
    tokens = tokenizer.encode(content, settings.parse_special).tolist()
    pieces = {token: tokenizer.spell(token).decode(errors="backslashreplace") for token in set(tokens)}
    return Tokenization(tokens=tokens, pieces=[pieces[token] for token in tokens])


def _write(model: ModelFile, output: Path, type_name: str) -> WrittenModel:
    weights = Network(model, rows=1).weights  # only a model that can run is worth writing
    converted = model.with_matrices_as(dtype_named(type_name))
    check_room_for(converted, output)
    write_gguf(converted, output)
    parameters = sum(math.prod(weight.shape) for weight in weights.values())
    return WrittenModel(
        output=str(output), type=type_name, parameters=parameters, size_bytes=output.stat().st_size
    )
