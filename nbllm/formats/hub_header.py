"""Reads the header of a GGUF on the hub, so that a model can be refused before its weights are fetched."""

import logging
from collections.abc import Collection
from pathlib import Path

from nbllm.dtypes import DType, Shape
from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

log = logging.getLogger(__name__)

#: A header with a large vocabulary has about 15 MiB.
FIRST_REQUEST, LARGEST_HEADER = 2**18, 2**27


class _RemoteFile:
    def __init__(self, repository: str, path: Path) -> None:
        from huggingface_hub import hf_hub_url

        self._url = hf_hub_url(repository, path.as_posix())
        self.bytes, self.size = bytearray(), 0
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
    """The model with placeholders for its tensors, or None if the server does not give a part of a file."""
    try:
        return read_gguf(
            Path(file), lambda path: _RemoteFile(repository, path), lambda path: path.as_posix() in listed
        )
    except NbllmError:
        raise
    except Exception as error:  # the download that follows says what is wrong, if anything is
        log.debug("The header of %s could not be read ahead: %s", file, str(error))
        return None
