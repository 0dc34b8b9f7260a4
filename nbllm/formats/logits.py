"""llama-perplexity's file of log-probabilities, which `--kl-divergence-base` names.

It has a header, every chunk's tokens, and then a record for each scored token: a scale, a floor, and a 16-bit
code for each token of the vocabulary, where log p = scale · code + floor.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.output import atomic_write, check_space

_MAGIC = b"_logits_"
#: The magic, the context, the size of the vocabulary and the number of chunks.
_HEADER = struct.Struct("<8s3i")
#: Log-probabilities that lie further below the largest are raised to that level.
RANGE = 16
_LARGEST_CODE = 2**16 - 1


def _record(vocabulary: int) -> np.dtype[np.void]:
    return np.dtype([("scale", "<f4"), ("floor", "<f4"), ("codes", "<u2", (vocabulary + vocabulary % 2,))])


def _size(context: int, vocabulary: int, chunks: int) -> int:
    record = _record(vocabulary).itemsize
    return _HEADER.size + chunks * (4 * context + (context - 1 - context // 2) * record)


@contextmanager
def logits_writer(path: Path, tokens: Array, vocabulary: int) -> Iterator[Callable[[Array], None]]:
    """Opens a logits file, and yields a function that writes one scored token's log-probabilities.

    `tokens` has a row for each chunk.
    """
    chunks, context = tokens.shape
    check_space(path, _size(context, vocabulary, chunks))
    record = np.zeros((), _record(vocabulary))

    def write(row: Array) -> None:
        floor = max(row.min(), row.max() - RANGE)
        record["floor"] = floor
        scale = (row.max() - floor) / _LARGEST_CODE
        record["scale"] = scale
        record["codes"][:vocabulary] = np.rint(np.maximum(row - floor, 0) / scale) if scale else 0
        file.write(record.tobytes())

    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, context, vocabulary, chunks) + tokens.astype("<i4").tobytes())
        yield write


class LogitsFile:
    def __init__(self, path: Path, vocabulary: int) -> None:
        """Opens the file for a comparison with a model that has `vocabulary` tokens."""
        self.name = str(path)
        self._mapped = MappedFile.at(path)
        self._vocabulary = vocabulary
        header = self._mapped.bytes[: _HEADER.size]
        self.size = len(self._mapped.bytes)
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise NbllmError(f"{path} is not a logits file. --kl-divergence-base by itself writes one.")
        if len(header) < _HEADER.size:
            raise NbllmError(f"{path} is truncated: it ends inside its header.")
        self.context: int
        _, self.context, theirs, self.chunks = _HEADER.unpack(header)
        if self.context < 3 or min(theirs, self.chunks) < 1:
            raise self._damaged(f"it claims {self.chunks:,} chunks of {self.context:,} tokens")
        if theirs != vocabulary:
            raise NbllmError(
                f"{path} comes from a model with another vocabulary: {theirs:,} tokens, not {vocabulary:,}."
            )
        expected = _size(self.context, vocabulary, self.chunks)
        if self.size != expected:
            raise NbllmError(
                f"{path} is {'truncated' if self.size < expected else 'damaged'}: it has {self.size:,} "
                f"bytes, and its header implies {expected:,}. Write it again."
            )
        self.tokens = self._mapped.view(_HEADER.size, (self.chunks * self.context,), DType.I32)
        if not 0 <= self.tokens.min() <= self.tokens.max() < vocabulary:
            raise self._damaged("its text has a token that is not in the vocabulary")

    def _damaged(self, cause: str) -> NbllmError:
        return NbllmError(f"{self.name} is damaged: {cause}. Write it again.")

    def log_probabilities(self, number: int) -> Array:
        """Decodes the log-probabilities of the whole vocabulary at one scored token."""
        kind = _record(self._vocabulary)
        offset = _HEADER.size + self.tokens.nbytes + number * kind.itemsize
        (record,) = self._mapped.view(offset, (kind.itemsize,), DType.I8).view(kind)
        with np.errstate(all="ignore"):
            row: Array = record["codes"][: self._vocabulary] * record["scale"] + record["floor"]
            if not (0.9 < np.exp(row).sum() < 1.1 and np.isfinite(record["floor"])):
                raise self._damaged(f"the probabilities of its token {number + 1:,} do not sum to 1")
        return row
