"""Fetches models from the Hugging Face hub. A complete copy on disk is used without asking the network.

The hub's client is slow to import and most runs have no need of it, so each function imports it.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import PART, parts_of
from nbllm.formats.huggingface import shards_of

log = logging.getLogger(__name__)

DEFAULT_QUANTIZATION = "Q4_K_M"
# Never code and never pickles.
_DESCRIPTIONS = ["config.json", "tokenizer*.json", "tokenizer.model", "added_tokens.json", "chat_template.*"]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


@contextmanager
def fetching(repository: str, offline: bool, kind: str = "model") -> Iterator[None]:
    if offline:
        raise NbllmError(f"{repository} is not a file here and is not downloaded, and --offline is set.")
    log.info("Fetching %s from the Hugging Face hub.", repository)
    try:
        yield
    except NbllmError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise NbllmError(
            f"{repository} is not a file or folder here, and the hub did not provide it ({reason}). "
            f"Check the name; a gated {kind} needs `hf auth login`."
        ) from None


def download_folder(repository: str, offline: bool, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = _DESCRIPTIONS + _WEIGHTS if weights else _DESCRIPTIONS
    with suppress(OSError, ValueError, NbllmError):
        folder = Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=True))
        has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
        needed = [folder / "config.json", folder / "tokenizer_config.json"]
        if weights:
            needed += shards_of(folder)
        if offline or (has_tokenizer and all(path.exists() for path in needed)):
            return folder
    with fetching(repository, offline):
        return Path(snapshot_download(repository, allow_patterns=patterns))


def _models_among(files: Iterable[str]) -> dict[str, str]:
    """Each model's name, without its ending, and one of its files."""
    return {
        PART.sub(".gguf", file).removesuffix(".gguf"): file
        for file in files
        if file.endswith(".gguf") and not re.search(r"mmproj|^imatrix|\.imatrix\.gguf", Path(file).name)
    }


def _matching(models: dict[str, str], quantization: str) -> list[str]:
    """Those that it ends, or failing that, those in which it is a word."""
    word = rf"(?i)(^|[-._/]){re.escape(quantization.removesuffix('.gguf'))}"
    found = ([file for name, file in models.items() if re.search(word + end, name)] for end in ("$", "[-.]"))
    return next(filter(None, found), [])


def _cached_gguf(repository: str, quantization: str | None, offline: bool) -> Path | None:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with suppress(CacheNotFound, OSError):
        for cached in scan_cache_dir().repos:
            if (cached.repo_type, cached.repo_id) == ("model", repository):
                paths = (file.file_path for revision in cached.revisions for file in revision.files)
                newest = sorted(paths, key=lambda path: path.lstat().st_mtime)
                by_name = {"/".join(path.relative_to(cached.repo_path).parts[2:]): path for path in newest}
                models = _models_among(by_name)
                found = _matching(models, quantization or DEFAULT_QUANTIZATION)
                found = found or (list(models.values()) if offline and not quantization else [])
                if len(found) == 1 and all(part.exists() for part in parts_of(by_name[found[0]])):
                    return by_name[found[0]]
    return None


def download_gguf(repository: str, quantization: str | None, offline: bool) -> Path:
    """With no quantization named, it is Q4_K_M, or else the only model there."""
    from huggingface_hub import hf_hub_download, list_repo_files

    if cached := _cached_gguf(repository, quantization, offline):
        return cached
    with fetching(f"{repository}:{quantization}" if quantization else repository, offline):
        models = _models_among(list_repo_files(repository))
        if not models:
            raise NbllmError(
                f"{repository} has no GGUF model. For a transformers model, use -m {repository}."
            )
        found = _matching(models, quantization or DEFAULT_QUANTIZATION)
        found = found or ([] if quantization else list(models.values()))
        if len(found) != 1:
            raise NbllmError(
                f"{repository} has {len(found) or 'no'} {quantization or 'GGUF'} models. "
                f"Choose one with -hf {repository}:QUANT, from {', '.join(sorted(models))}."
            )
        paths = [hf_hub_download(repository, part.as_posix()) for part in parts_of(Path(found[0]))]
        return Path(paths[0])
