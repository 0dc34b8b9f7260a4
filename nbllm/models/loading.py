"""Finds the model or adapter that a name means: a GGUF file or a folder, here, on the hub or with Ollama."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbllm.dtypes import Shape
from nbllm.errors import NbllmError
from nbllm.formats.adapter import Adapter, adapter_for
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.hub import HUB_ID, download_folder, download_gguf, may_be_hub_id
from nbllm.formats.model_file import SHARED_GATE, ModelFile, with_scales_attached
from nbllm.formats.ollama.dialect import as_in_llama_cpp
from nbllm.formats.ollama.store import ANOTHER_COPY, PREFIX, find_pulled
from nbllm.formats.other_parts import set_apart
from nbllm.formats.overrides import ignoring, overridden
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.models.architectures import architectures
from nbllm.models.body import Body
from nbllm.models.hf.importing import import_folder
from nbllm.models.hf.peft import import_adapter
from nbllm.models.weights import Weights
from nbllm.settings import Adapters, PathLike
from nbllm.settings.running import ModelSettings, kv_override
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def _as_read(file: ModelFile) -> ModelFile:
    """Evens out the differences between converters."""
    if "general.architecture" not in file.metadata or file.get("general.type", str, "model") != "model":
        return file
    file = with_scales_attached(set_apart(as_in_llama_cpp(file)))
    # llama-quantize writes a matrix of one row as a vector, and the converter does not.
    tensors = dict(file.tensors)
    for name, tensor in file.tensors.items():
        if name.endswith(SHARED_GATE) and len(tensor.shape) == 1:
            tensors[name] = tensor.reshaped((1, *tensor.shape))
        elif name.endswith(".ssm_norm.weight") and tensor.shape[:-1] == (1,):
            tensors[name] = tensor.reshaped(tensor.shape[1:])
    return replace(file, tensors=tensors)


def _as_asked(file: ModelFile, settings: ModelSettings) -> ModelFile:
    if is_adapter(file):
        return file
    for key in sorted(set(settings.ignore_keys) - file.metadata.keys()):
        log.warning("%s has no key %s to ignore.", file.name, key)
    return ignoring(overridden(file, dict(map(kv_override, settings.override_kv))), settings.ignore_keys)


@contextmanager
def _quietly() -> Iterator[None]:
    """What a look ahead would say is said when the model is opened."""
    logger = logging.getLogger("nbllm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _AssumedWeights(Weights):
    """The weights of a model of which only the settings are known. Each is as the architecture asks."""

    def stored(self, name: str, shape: Shape) -> StoredTensor:
        return StoredTensor.placeholder(shape)


def _gguf_on_hub(name: str, settings: ModelSettings, weights: bool, tokenizes: bool) -> ModelFile:
    if not (on_hub := re.fullmatch(rf"({HUB_ID})(?::(.+))?", name)):
        raise NbllmError(f"-hf takes OWNER/NAME or OWNER/NAME:QUANT, not {name!r}.")

    @_quietly()
    def check(header: ModelFile) -> None:
        file = _as_asked(_as_read(replace(header, name=name)), settings)
        if not is_adapter(file):
            checked_model(file, weights)
            if tokenizes:
                Tokenizer(file)

    return _as_read(
        replace(read_gguf(download_gguf(on_hub[1], on_hub[2], settings.offline, check)), name=name)
    )


def _folder_on_hub(name: str, settings: ModelSettings, weights: bool) -> ModelFile:
    def imported(folder: Path, weights: bool) -> ModelFile:
        if not any(folder.glob("tokenizer*")):
            raise NbllmError(f"{name} is not a transformers model. If it holds GGUF files, use -hf {name}.")
        return import_folder(folder, name, weights)

    @_quietly()
    def check(folder: Path) -> None:
        Body(_AssumedWeights(_as_asked(imported(folder, weights=False), settings)))

    return imported(download_folder(name, settings.offline, weights, check), weights)


def _find(model: PathLike, settings: ModelSettings, weights: bool, tokenizes: bool) -> ModelFile:
    name = os.fspath(model)
    path = Path(model)
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return import_folder(path, name, weights)
    if os.path.lexists(path):
        return _as_read(replace(read_gguf(path), name=str(path)))
    if name.startswith(PREFIX):
        blob, serving = find_pulled(name.removeprefix(PREFIX))
        return _as_read(replace(read_gguf(blob), name=name, serving=serving))
    if name.startswith("hf:"):
        return _gguf_on_hub(name.removeprefix("hf:"), settings, weights, tokenizes)
    if may_be_hub_id(name):
        return _folder_on_hub(name, settings, weights)
    if re.fullmatch(HUB_ID, name) and path.parent.is_dir() and not path.suffix:
        raise NbllmError(
            f"{name} does not exist. It is not taken for a hub id, as {path.parent} is a folder here."
        )
    raise NbllmError(
        f"{name} does not exist. Give a GGUF file, a Hugging Face folder, or a hub id such as OWNER/NAME."
    )


def find_file(
    model: PathLike, settings: ModelSettings | None = None, weights: bool = True, tokenizes: bool = True
) -> ModelFile:
    """Reads metadata only. Without `weights`, a transformers model is fetched for its vocabulary alone.

    A model on the hub is checked before its weights are fetched, with its tokenizer if the job `tokenizes`.
    """
    settings = settings or ModelSettings()
    return _as_asked(_find(model, settings, weights, tokenizes), settings)


def read_back(path: Path, base: ModelFile) -> ModelFile:
    """A model that a job has written, read as its base was."""
    return ignoring(_as_read(read_gguf(path)), base.ignored)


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
    """Refuses a file that is no model, or with `weights` one that cannot run."""
    if is_adapter(file):
        raise file.error("this is an adapter, not a whole model. Give it as --lora, and its base as -m.")
    if file.get("general.type", str, "model") == "checkpoint":
        raise file.error(
            "this is a checkpoint, not a model. To continue its run, repeat that command with --resume."
        )
    if file.get("general.type", str, "model") == "prompt_cache":
        raise file.error("this is a prompt cache, not a model. Give it as --prompt-cache.")
    if weights:
        for description in _body(file).ignored:
            log.info("%s records %s, which is ignored, as in llama.cpp.", file.name, description)
    return file


def open_model(model: PathLike, settings: ModelSettings | None = None, weights: bool = True) -> ModelFile:
    return checked_model(find_file(model, settings, weights), weights)


def open_adapter(base: ModelFile, path: PathLike, strength: float = 1.0) -> Adapter:
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return adapter_for(base, import_adapter(Path(path), base), strength)
    return adapter_for(base, read_gguf(Path(path)), strength)


def open_adapters(base: ModelFile, adapters: Adapters) -> list[Adapter]:
    listed = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    return [open_adapter(base, *(each if isinstance(each, tuple) else (each,))) for each in listed]
