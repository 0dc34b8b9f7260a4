"""Finds the model or adapter that a name means: a GGUF file or a folder, here, on the hub or with Ollama."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.formats.adapter import Adapter, adapter_for
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.hub import download_folder, download_gguf
from nbllm.formats.model_file import ModelFile, Serving
from nbllm.formats.ollama.dialect import as_in_llama_cpp
from nbllm.formats.ollama.store import ANOTHER_COPY, PREFIX, find_pulled
from nbllm.formats.other_parts import set_apart
from nbllm.models.architectures import architectures
from nbllm.models.body import Body
from nbllm.models.hf.importing import import_folder
from nbllm.models.hf.peft import import_adapter
from nbllm.models.weights import Weights
from nbllm.settings import Adapters, PathLike

log = logging.getLogger(__name__)

_HUB_ID = r"\w[\w.-]*/\w[\w.-]*"


def _read(path: Path, name: str, serving: Serving | None = None) -> ModelFile:
    file = replace(read_gguf(path), name=name, serving=serving)
    is_model = "general.architecture" in file.metadata and file.get("general.type", str, "model") == "model"
    return set_apart(as_in_llama_cpp(file)) if is_model else file


def find_file(model: PathLike, offline: bool = False, weights: bool = True) -> ModelFile:
    """Reads metadata only. Without `weights`, a transformers model is fetched for its vocabulary alone."""
    name, path = os.fspath(model), Path(model)
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return import_folder(path, name, weights)
    if os.path.lexists(path):
        return _read(path, str(path))
    if name.startswith(PREFIX):
        blob, serving = find_pulled(name.removeprefix(PREFIX))
        return _read(blob, name, serving)
    if name.startswith("hf:"):
        if not (on_hub := re.fullmatch(rf"hf:({_HUB_ID})(?::(.+))?", name)):
            raise NbllmError(f"-hf takes OWNER/NAME or OWNER/NAME:QUANT, not {name.removeprefix('hf:')!r}.")
        return _read(download_gguf(on_hub[1], on_hub[2], offline), name.removeprefix("hf:"))
    # A mistyped path must not be sent to the hub.
    if re.fullmatch(_HUB_ID, name) and path.suffix.lower() != ".gguf":
        if path.parent.is_dir():
            raise NbllmError(
                f"{name} does not exist. It is not taken for a hub id, as {path.parent} is a folder here."
            )
        folder = download_folder(name, offline, weights)
        if not any(folder.glob("tokenizer*")):
            raise NbllmError(f"{name} is not a transformers model. If it holds GGUF files, use -hf {name}.")
        return import_folder(folder, name, weights)
    raise NbllmError(
        f"{name} does not exist. Give a GGUF file, a Hugging Face folder, or a hub id such as OWNER/NAME."
    )


def is_adapter(file: ModelFile) -> bool:
    return file.get("general.type", str, "model") == "adapter"


def _body(file: ModelFile) -> Body:
    try:
        return Body(Weights(file))
    except NbllmError as error:
        if file.respelling and file.architecture in architectures():
            raise NbllmError(
                f"{error} This is a variant of Ollama's that nbllm does not know. {ANOTHER_COPY}"
            ) from None
        raise


def checked_model(file: ModelFile, weights: bool = True) -> ModelFile:
    """With `weights`, it must be a model that can run."""
    if is_adapter(file):
        raise file.error("this is an adapter, not a whole model. Give it as --lora, and its base as -m.")
    if file.get("general.type", str, "model") == "checkpoint":
        raise file.error("this is a checkpoint, not a model. Its run's command plus --resume uses it.")
    if file.get("general.type", str, "model") == "prompt_cache":
        raise file.error("this is a prompt cache, not a model. Give it as --prompt-cache.")
    if weights and 0 < (body := _body(file)).ignored_window < body.blocks.size.context:
        log.info(
            "%s records a sliding window of %d tokens, which is ignored, as in llama.cpp.",
            file.name,
            body.ignored_window,
        )
    return file


def open_model(model: PathLike, offline: bool = False, weights: bool = True) -> ModelFile:
    return checked_model(find_file(model, offline, weights), weights)


def open_adapter(base: ModelFile, path: PathLike, strength: float = 1.0) -> Adapter:
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return adapter_for(base, import_adapter(Path(path), base), strength)
    return adapter_for(base, read_gguf(Path(path)), strength)


def open_adapters(base: ModelFile, adapters: Adapters) -> list[Adapter]:
    listed = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    return [open_adapter(base, *(each if isinstance(each, tuple) else (each,))) for each in listed]
