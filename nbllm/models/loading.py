"""Finds the model that a name means: a GGUF file, a transformers folder or a hub id."""

import os
import re
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.huggingface import download
from nbllm.formats.model_file import ModelFile
from nbllm.models.importing import import_folder
from nbllm.settings import PathLike

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_model(model: PathLike, offline: bool = False, weights: bool = True) -> ModelFile:
    """Reads metadata only. Without `weights`, a model on the hub is fetched for its vocabulary alone."""
    name, path = os.fspath(model), Path(model)
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return import_folder(path, name, weights)
    if os.path.lexists(path):
        file = read_gguf(path)
        if file.get("general.type", str, "model") == "adapter":
            raise file.error("this is an adapter, not a whole model. Give it as --lora, and its base as -m.")
        if file.get("general.type", str, "model") == "checkpoint":
            raise file.error("this is a checkpoint, not a model. Its run's command plus --resume uses it.")
        return file
    # A mistyped path must not be sent to the hub.
    if _HUB_ID.fullmatch(name) and path.suffix.lower() != ".gguf":
        if not path.parent.is_dir():
            return import_folder(download(name, offline, weights), name, weights)
        raise NbllmError(
            f"{name} does not exist. It is not taken for a hub id, as {path.parent} is a folder here."
        )
    raise NbllmError(
        f"{name} does not exist. Give a GGUF file, a Hugging Face folder, or a hub id such as OWNER/NAME."
    )
