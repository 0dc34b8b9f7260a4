"""Fetches models from the Hugging Face hub. A copy on disk is used unless the hub has a newer one.

The hub's client is slow to import and most runs have no need of it, so each function imports it.
"""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbllm.dtypes import DType, Shape
from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import PART, parts_of, read_gguf
from nbllm.formats.huggingface import GENERATION_FILE, shards_of
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

log = logging.getLogger(__name__)

#: A header with a large vocabulary has about 15 MiB.
FIRST_REQUEST = 2**18
LARGEST_HEADER = 2**27


class _RemoteFile:
    """The start of a GGUF on the hub, so that a model can be refused before its weights are fetched."""

    def __init__(self, repository: str, path: Path) -> None:
        from huggingface_hub import hf_hub_url

        self._url = hf_hub_url(repository, path.as_posix())
        self.bytes = bytearray()
        self.size = 0
        self._fetch(FIRST_REQUEST)

    def _fetch(self, end: int) -> None:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes={len(self.bytes)}-{end - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            if response.status_code != 206:
                raise OSError(f"a request for a range got the status {response.status_code}")
            self.size = int(response.headers["Content-Range"].rpartition("/")[2])
            self.bytes += response.read()

    def reach(self, end: int) -> None:
        if end > LARGEST_HEADER:
            raise OSError("the header is too large")
        if end > len(self.bytes):
            self._fetch(min(self.size, max(end, 2 * len(self.bytes))))

    def tensor(self, offset: int, shape: Shape, dtype: DType) -> StoredTensor:
        return StoredTensor.placeholder(shape, dtype)


def read_header(repository: str, file: str, listed: Collection[str]) -> ModelFile | None:
    """Reads a model with placeholders for its tensors. The result is None if range requests fail."""
    try:
        return read_gguf(
            Path(file), lambda path: _RemoteFile(repository, path), lambda path: path.as_posix() in listed
        )
    except NbllmError:
        raise
    except Exception as error:  # the download that follows says what is wrong, if anything is
        log.debug("The header of %s could not be read ahead: %s", file, str(error))
        return None


HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
#: A version, as in Qwen2.5-0.5B or Mistral-7B-v0.1, has a digit after its dot.
_EXTENSION = re.compile(r"\.[A-Za-z]+\d?$")
#: llama.cpp tries these in turn when none is named.
DEFAULT_QUANTIZATIONS = ("Q4_K_M", "Q8_0")
#: These mark the files that only draft tokens for a model beside them.
_DRAFT = re.compile("(mtp|eagle3|dflash|dspark)-")
# These patterns fetch no code and no pickles.
_DESCRIPTIONS = [
    "config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "added_tokens.json",
    "chat_template.*",
    GENERATION_FILE,
]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def may_be_hub_id(name: str) -> bool:
    """Tells whether a name that is no file may be sent to the hub. A mistyped path must stay private."""
    is_like_a_path = _EXTENSION.search(name) or os.path.lexists(name.partition("/")[0])
    return bool(re.fullmatch(HUB_ID, name, re.ASCII)) and not is_like_a_path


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
        # The hub says in the later lines why it refused, and where to ask for access.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise NbllmError(
            f"{repository} is not a file or folder here, and the hub did not provide it ({reason}). "
            f"Check the name; a gated {kind} needs `hf auth login`."
        ) from None


def current_commit(repository: str, offline: bool, repo_type: str = "model") -> str | None:
    """Asks the hub for a repository's latest commit. Without an answer the result is None."""
    from huggingface_hub import constants, repo_info

    if offline or constants.HF_HUB_OFFLINE:
        return None
    try:
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return repo_info(repository, repo_type=repo_type, revision="main", timeout=timeout).sha
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        log.info("The hub did not say whether %s has changed (%s).", repository, type(error).__name__)
        return None


def _is_current(repository: str, cached: Path, commit: str | None) -> bool:
    """Tells whether a cached file lies in the cache's folder for the latest commit."""
    if commit is None or commit in cached.parts:
        return True
    log.info(
        "%s has changed on the hub. For a checkpoint or an adapter that needs the earlier copy, give -m %s.",
        repository,
        cached,
    )
    return False


def _cached_folder(repository: str, offline: bool, weights: bool) -> Path | None:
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
    return None


def download_folder(repository: str, offline: bool, weights: bool, check: Callable[[Path], None]) -> Path:
    """Fetches a transformers folder. `check` sees it before any weights are fetched into it."""
    from huggingface_hub import snapshot_download

    cached = _cached_folder(repository, offline, weights)
    if cached and _is_current(repository, cached, current_commit(repository, offline)):
        return cached
    with fetching(repository, offline):
        folder = Path(snapshot_download(repository, allow_patterns=_DESCRIPTIONS))
        if weights:
            check(folder)
            snapshot_download(repository, revision=folder.name, allow_patterns=_WEIGHTS)
        return folder


def _models_among(files: Iterable[str]) -> dict[str, str]:
    """Maps each model's name, without its ending, to one of its files."""
    return {
        PART.sub(".gguf", file).removesuffix(".gguf"): file
        for file in files
        if file.endswith(".gguf")
        and not re.search(r"mmproj|^imatrix|\.imatrix\.gguf", Path(file).name)
        and not _DRAFT.match(Path(file).name)
    }


def _without_drafts(files: list[str]) -> list[str]:
    """Drops the files marked as drafts, unless all are: the mark may also mean a model that can draft."""
    return [file for file in files if not _DRAFT.search(Path(file).name)] or files


def _matching(models: dict[str, str], quantization: str) -> list[str]:
    """Finds the models that a quantization names whole, or else as their ending, or else as a word."""
    word = re.escape(quantization.removesuffix(".gguf"))
    for pattern in (f"(^|/){word}$", f"(^|[-._/]){word}$", f"(^|[-._/]){word}[-.]"):
        if found := [file for name, file in models.items() if re.search(pattern, name, re.IGNORECASE)]:
            return _without_drafts(found)
    return []


def _default(models: dict[str, str]) -> list[str]:
    """Picks the first of the usual types that is there, or else the first model, as llama.cpp does."""
    whole = _without_drafts(sorted(models.values()))
    candidates = {name: file for name, file in models.items() if file in whole}
    matches = (_matching(candidates, each) for each in DEFAULT_QUANTIZATIONS)
    return next(filter(None, matches), whole[:1])


def _select(models: dict[str, str], quantization: str | None) -> list[str]:
    return _matching(models, quantization) if quantization else _default(models)


def _cached_gguf(repository: str, quantization: str | None) -> Path | None:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    with suppress(CacheNotFound, OSError):
        for cached in scan_cache_dir().repos:
            if (cached.repo_type, cached.repo_id) == ("model", repository):
                paths = (file.file_path for revision in cached.revisions for file in revision.files)
                newest = sorted(paths, key=lambda path: path.lstat().st_mtime)
                by_name = {"/".join(path.relative_to(cached.repo_path).parts[2:]): path for path in newest}
                models = _models_among(by_name)
                found = _select(models, quantization)
                if len(found) == 1 and all(part.exists() for part in parts_of(by_name[found[0]])):
                    return by_name[found[0]]
    return None


def download_gguf(
    repository: str, quantization: str | None, offline: bool, check: Callable[[ModelFile], None]
) -> Path:
    """Fetches a GGUF model. `check` sees its header before its weights are fetched."""
    from huggingface_hub import hf_hub_download, list_repo_files

    if cached := _cached_gguf(repository, quantization):
        commit = current_commit(repository, offline)
        # With no type named, the hub may have one that comes before those on disk.
        is_first_choice = quantization or _matching(_models_among([cached.name]), DEFAULT_QUANTIZATIONS[0])
        if commit is None or (_is_current(repository, cached, commit) and is_first_choice):
            return cached
    with fetching(f"{repository}:{quantization}" if quantization else repository, offline):
        listed = list_repo_files(repository)
        models = _models_among(listed)
        if not models:
            raise NbllmError(
                f"{repository} has no GGUF model. For a transformers model, use -m {repository}."
            )
        found = _select(models, quantization)
        if len(found) != 1:
            raise NbllmError(
                f"{repository} has {len(found) or 'no'} {quantization or 'GGUF'} models. "
                f"Choose one with -hf {repository}:QUANT, from {', '.join(sorted(models))}."
            )
        if not quantization and len(models) > 1:
            log.info("Taking %s. -hf %s:QUANT chooses another.", found[0], repository)
        is_new = cached is None or cached.name != Path(found[0]).name or commit not in cached.parts
        if is_new and (header := read_header(repository, found[0], listed)):
            check(header)
        paths = [hf_hub_download(repository, part.as_posix()) for part in parts_of(Path(found[0]))]
        return Path(paths[0])
