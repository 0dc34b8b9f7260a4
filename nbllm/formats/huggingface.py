"""The files of a Hugging Face model: fetching them, and reading their JSON and safetensors."""

import json
import logging
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nbllm.dtypes import FLOAT_TYPES, dtype_named
from nbllm.errors import NbllmError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.stored_tensor import StoredTensor

log = logging.getLogger(__name__)

# Never code and never pickles.
_DESCRIPTIONS = ["config.json", "tokenizer*.json", "tokenizer.model", "added_tokens.json", "chat_template.*"]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]


def download(repository: str, offline: bool, weights: bool) -> Path:
    """The folder of a model on the hub. A complete copy on disk is used without asking the network."""
    from huggingface_hub import snapshot_download  # slow to import, and most runs have no need of it

    patterns = _DESCRIPTIONS + _WEIGHTS * weights
    try:
        folder = Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=True))
        has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
        needed = [
            folder / "config.json",
            folder / "tokenizer_config.json",
            *(_shards(folder) if weights else []),
        ]
        if offline or (has_tokenizer and all(path.exists() for path in needed)):
            return folder
    except (OSError, ValueError, NbllmError):
        if offline:
            raise NbllmError(
                f"{repository} is not a file here and is not downloaded, and --offline is set."
            ) from None
    log.info("Fetching %s from the Hugging Face hub.", repository)
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise NbllmError(
            f"{repository} is not a file or folder here, and the hub did not provide it ({reason}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise NbllmError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise NbllmError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise NbllmError(f"{path} should hold a JSON object.")
    return content


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise NbllmError(
            f"{folder} has no model.safetensors. nbllm does not load pickles such as pytorch_model.bin."
        )
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise NbllmError(f"{index} should map each tensor to a file in the same folder.")
    return [folder / name for name in sorted(set(names.values()))]


def read_safetensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for path in _shards(folder):
        mapped = MappedFile.at(path)
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise NbllmError(
                f"{path} is truncated or damaged ({error}). Download or copy it again."
            ) from None
        # The library has checked the header, but can neither map a tensor nor give NumPy a BF16 one.
        start = 8 + int.from_bytes(mapped.bytes[:8], "little")
        entries = json.loads(mapped.bytes[8:start])
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] not in [dtype.name for dtype in FLOAT_TYPES]:
                raise NbllmError(
                    f"{path}: {name} is {entry['dtype']}; nbllm imports F32, F16 and BF16 weights."
                )
            offset = start + entry["data_offsets"][0]
            tensors[name] = mapped.tensor(offset, tuple(entry["shape"]), dtype_named(entry["dtype"]))
    return tensors
