"""All the samples of a data set in one memory-mapped file, which is cached if the data set is large.

The file has the tokens, a table of their sequences, a JSON description, its length and a CRC-32 of all that.
"""

import copy
import hashlib
import itertools
import json
import logging
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from nbllm import host
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.dtypes import Array, DType
from nbllm.errors import NbllmError, WriteError
from nbllm.formats.mapped import MappedFile
from nbllm.formats.output import atomic_write, writing
from nbllm.settings import TextSettings
from nbllm.settings.running import LONGEST_DEFAULT_CONTEXT

log = logging.getLogger(__name__)

#: Gets the bytes read, the bytes in all, and the tokens so far.
type OnReading = Callable[[int, int, int], object]

#: A smaller data set is tokenized in about a second.
LARGE_BYTES = 2**21
#: The cache holds the user's text, so it keeps little, and not for long.
CACHED_CORPORA = 8
CACHED_BYTES = 4 * 2**30
CACHED_SECONDS = 7 * 24 * 3600
#: `targets` counts the tokens that train, and `fingerprint` is the same for equal sequences.
SEQUENCE = np.dtype([(name, "<i8") for name in ("start", "tokens", "targets", "sample", "fingerprint")])
_ROW = struct.Struct("<5q")
_FOOTER = struct.Struct("<QI")


class Corpus:
    def __init__(self, name: str, mapped: MappedFile) -> None:
        self.name = name
        self._mapped = mapped
        end = len(mapped.bytes) - _FOOTER.size
        start = end - _FOOTER.unpack_from(mapped.bytes, end)[0]
        about = json.loads(mapped.bytes[start:end])
        self.sequences: Array = np.frombuffer(mapped.bytes[4 * about["tokens"] : start], SEQUENCE)
        self.tally = Tally.described(about["tally"])
        #: The corpus is one plain text, which has no samples to keep apart.
        self.is_one_text: bool = about["is_one_text"]
        #: The window that its records call for. A document can be split, so it asks for no very long one.
        self.longest_record: int = about["longest_record"]
        #: Each file that has a sample, and the place of its first token.
        self.files: dict[str, int] = about["files"]
        #: Where each sequence starts whose reply was rejected, or labelled false.
        self.rejected_starts: Array = np.array(about["rejected"], np.int64)
        #: The length of each prompt, by its sequence's start, if prompts train and so have no marks.
        self.prompt_lengths: dict[int, int] = dict(about["prompt_lengths"])
        #: A hash of the tokens, their marks and their sequences, however the files spelt them.
        self.digest: str = about["digest"]
        self._tokens: int = about["tokens"]
        #: Hashes of each sequence's prompt and reply, which the first split to need them leaves here.
        self.exchange_keys: Array | None = None

    def __len__(self) -> int:
        return self._tokens

    def with_sequences(self, sequences: Array) -> "Corpus":
        """Returns a view of the same tokens, of which only these sequences are to be used."""
        part = copy.copy(self)
        part.sequences = sequences
        part.exchange_keys = None
        return part

    def read(self, start: int, count: int) -> Array:
        """Copies tokens out of the file, so that the mapped pages are released."""
        return self._mapped.view(4 * start, (count,), DType.I32).copy()


def _write(
    file: IO[bytes], files: Sequence[DataFile], reader: SampleReader, on_reading: OnReading | None
) -> None:
    tally = Tally()
    table = bytearray()
    written = 0
    checksum = 0
    longest = 0
    size = sum(each.path.stat().st_size for each in files)
    reported = time.monotonic()
    starts: dict[str, int] = {}
    rejected: list[int] = []
    prompt_lengths: list[tuple[int, int]] = []
    for number, sample in enumerate(reader.read(files, tally)):
        starts.setdefault(sample.file, written)
        for sequence in sample.sequences:
            start = written
            context_only = 0
            fingerprint = hashlib.blake2b(digest_size=8)
            for piece in filter(len, sequence):
                if piece[-1] < 0:  # what follows the last target has no effect
                    piece = piece[: (piece >= 0).nonzero()[0][-1] + 1]
                file.write(piece.data)
                fingerprint.update(piece.data)
                predicted = piece[1:] if written == start else piece
                context_only += int(np.count_nonzero(predicted < 0))
                written += len(piece)
                checksum = zlib.crc32(piece.data, checksum)
                if on_reading and time.monotonic() - reported > 0.2:
                    on_reading(min(size - 1, sum(each.position for each in files)), size, written)
                    reported = time.monotonic()
            count = written - start
            key = int.from_bytes(fingerprint.digest(), signed=True)
            table += _ROW.pack(start, count, count - 1 - context_only, number, key)
            if sample.last_reply:
                longest = max(longest, count - 1)
            elif sample.is_record:
                longest = max(longest, min(count - 1, LONGEST_DEFAULT_CONTEXT))
        if sample.is_negative:
            rejected.append(start)
        if sample.last_reply and reader.settings.train_on_prompts:
            prompt_lengths.append((start, sample.last_reply.prompt_tokens))
    if on_reading:
        on_reading(size, size, written)
    about = {
        "tally": tally.description(),
        "tokens": written,
        "files": starts,
        "is_one_text": reader.is_one_text(files),
        "longest_record": longest,
        "rejected": rejected,
        "prompt_lengths": prompt_lengths,
        "digest": hashlib.sha256(table + np.array(rejected, "<i8").tobytes()).hexdigest(),
    }
    description = json.dumps(about).encode()
    for part in (table, description, struct.pack("<Q", len(description))):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.write(struct.pack("<I", checksum))
    file.flush()


def _key(files: Sequence[DataFile], reader: SampleReader) -> str:
    """Hashes the files' contents and all else that bears on their tokens, this code included."""
    package = Path(__file__).parents[2]
    settings = reader.settings
    code = sorted([*package.glob("datasets/**/*.py"), *package.glob("text/*.py")])
    digest = hashlib.sha256()
    for path in code + [each.path for each in files]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    metadata = reader.model.metadata
    vocabulary = {key: each.value for key, each in metadata.items() if key.startswith("tokenizer.")}
    options = [getattr(settings, name) for name in TextSettings.__dataclass_fields__ if name != "context"]
    options += [settings.asks_for, settings.record_kind, reader.is_earlier]
    names = [(x.name, x.verbatim, x.notices, x.refusal, x.classes, x.rows) for x in files]
    about: list[object] = [
        names,
        vocabulary,
        options,
        reader.template.setup,
        sorted(reader.finder.endings.untrained),
    ]
    if not reader.is_one_text(files):
        about += [reader.limit, settings.context is None]
    digest.update(json.dumps(about, default=str).encode())
    return digest.hexdigest()[:32]


def _is_whole(path: Path) -> bool:
    """Verifies a cached file's checksum, since kernels trust token ids."""
    with suppress(OSError), path.open("rb") as file:
        left = path.stat().st_size - 4
        checksum = 0
        while left > 0 and (chunk := file.read(min(left, 2**20))):
            left -= len(chunk)
            checksum = zlib.crc32(chunk, checksum)
        return file.tell() > 0 and file.read() == struct.pack("<I", checksum)
    return False


def _cache_folder() -> Path | None:
    try:
        return host.private_cache("corpora")
    except OSError as error:
        log.warning(
            "Tokens cannot be cached in %s (%s). Set NBLLM_CACHE_DIR.", host.cache_folder(), error.strerror
        )
        return None


def _prune_cache() -> None:
    """Removes old corpora. The last used stays whatever its size, since a run may be about to read it."""
    folder = host.cache_folder() / "corpora"
    with suppress(OSError):  # another run may be pruning too
        newest_first = sorted(folder.glob("*.tokens"), key=_age)
        sizes = itertools.accumulate(path.stat().st_size for path in newest_first)
        fitting = max(1, sum(size <= CACHED_BYTES for size in sizes))
        kept = [path for path in newest_first[: min(fitting, CACHED_CORPORA)] if _age(path) < CACHED_SECONDS]
        abandoned = [path for path in folder.glob(".*.part") if _age(path) > 3600]
        for path in newest_first[len(kept) :] + abandoned:
            path.unlink()


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _cached(
    path: Path, files: Sequence[DataFile], reader: SampleReader, on_reading: OnReading | None
) -> MappedFile:
    if _is_whole(path):
        log.info("Using the cached tokens of %s.", name_of(files))
    else:
        with atomic_write(path) as temporary, temporary.open("wb") as new:
            _write(new, files, reader, on_reading)
        _prune_cache()
    with writing(path), path.open("rb") as file:
        os.utime(path)  # marks it as used, so it cannot be watched for changes as an input is
        return MappedFile(file)


def _mapped(files: Sequence[DataFile], reader: SampleReader, on_reading: OnReading | None) -> MappedFile:
    is_large = sum(file.path.stat().st_size for file in files) >= LARGE_BYTES
    folder = _cache_folder() if is_large else None
    if folder:
        try:
            return _cached(folder / f"{_key(files, reader)}.tokens", files, reader, on_reading)
        except WriteError as error:
            log.warning("%s The tokens are not cached.", str(error))
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        _write(file, files, reader, on_reading if is_large else None)
        return MappedFile(file)


def load_corpus(
    files: Sequence[DataFile], reader: SampleReader, on_reading: OnReading | None = None
) -> Corpus:
    """Reads every record, so a bad one is found before the long work starts."""
    _prune_cache()
    corpus = Corpus(name_of(files), _mapped(files, reader, on_reading))
    if not corpus.is_one_text:
        corpus.tally.report(corpus.name, len(corpus.sequences) > 0, reader.settings)
    elif not len(corpus.sequences):
        emptiness = "holds only white space" if files[0].start() else "is empty"
        raise NbllmError(f"{corpus.name} {emptiness}. At least 2 tokens of text are needed.")
    else:
        corpus.tally.report_notices()
    return corpus
