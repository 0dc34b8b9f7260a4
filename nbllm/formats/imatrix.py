"""llama.cpp's importance matrices: for each matrix, the sum of the squares of each of its inputs."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFValue, GGUFValueType

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.mapped import MappedFile
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import StoredTensor

SUMS = ".in_sum2"
COUNTS = ".counts"


@dataclass(frozen=True)
class Importance:
    #: A row for each expert, or one row, and the tokens that each has seen.
    sums: Array
    counts: Array

    def mean_squares(self, expert: int) -> Array | None:
        """Returns the mean square of each input, or None if no token reached the expert."""
        is_known = self.counts[expert] > 0 and self.sums[expert].any()
        return self.sums[expert] / self.counts[expert] if is_known else None


def _from_gguf(path: Path) -> dict[str, Importance]:
    file = read_gguf(path)
    if file.get("general.type", str, "model") != "imatrix":
        raise file.error("this is not an importance matrix. llama-imatrix and --save-imatrix write those.")
    entries = {}
    for name in (name.removesuffix(SUMS) for name in file.tensors if name.endswith(SUMS)):
        if name + COUNTS not in file.tensors:
            raise file.error(f"the tensor {name}{COUNTS} is missing.")
        file.require_readable_tensors()
        sums = np.array(file.tensors[name + SUMS].floats())
        counts = np.array(file.tensors[name + COUNTS].floats())
        entries[name] = Importance(sums, counts)
    return entries


def _from_dat(path: Path, mapped: MappedFile) -> dict[str, Importance]:
    """Reads the format before GGUF: a count, and then each entry's name, number of calls, and values."""
    entries = {}
    data = mapped.bytes
    at = 4
    try:
        (count,) = struct.unpack_from("<I", data)
        for _ in range(count):
            (length,) = struct.unpack_from("<I", data, at)
            name, calls, size = struct.unpack_from(f"<{length}sII", data, at + 4)
            at += 12 + length
            values = np.frombuffer(data, "<f4", size, at).copy()
            at += values.nbytes
            entries[name.decode()] = Importance(values, np.array([max(1, calls)], np.float32))
    except (struct.error, ValueError):
        raise NbllmError(f"{path} is not an importance matrix, or it is truncated.") from None
    return entries


def read_imatrix(path: Path, model: ModelFile) -> dict[str, Importance]:
    """Reads an importance matrix, and checks that its entries fit the model's matrices."""
    mapped = MappedFile.at(path)
    entries = _from_gguf(path) if mapped.bytes[:4] == b"GGUF" else _from_dat(path, mapped)
    fitting = {}
    for name, entry in entries.items():
        if name in model.other_tensors:
            continue
        shape = model.tensors[name].shape if name in model.tensors else (0, 0)
        experts = shape[0] if len(shape) == 3 else 1
        if name not in model.tensors or entry.sums.size != experts * shape[-1]:
            raise NbllmError(f"{path} is for another model: its {name} does not fit {model.name}.")
        values = np.concatenate([entry.sums.ravel(), entry.counts.ravel()])
        if entry.counts.size not in (1, experts) or not ((values >= 0) & (values < np.inf)).all():
            raise NbllmError(f"{path} is damaged: the sums or counts of {name} cannot be right.")
        fitting[name] = Importance(entry.sums.reshape(experts, -1), np.resize(entry.counts, experts))
    if not fitting:
        raise NbllmError(f"{path} has no entries, so it is no importance matrix for {model.name}.")
    return fitting


def write_imatrix(
    path: Path, entries: Mapping[str, Importance], datasets: Sequence[str], chunks: int, chunk_size: int
) -> None:
    metadata = {
        "general.type": GGUFValue("imatrix", GGUFValueType.STRING),
        "imatrix.datasets": GGUFValue(list(datasets), GGUFValueType.ARRAY, GGUFValueType.STRING),
        "imatrix.chunk_count": GGUFValue(chunks, GGUFValueType.UINT32),
        "imatrix.chunk_size": GGUFValue(chunk_size, GGUFValueType.UINT32),
    }
    tensors = {}
    for name, entry in sorted(entries.items()):
        tensors[name + SUMS] = StoredTensor.of(entry.sums)
        tensors[name + COUNTS] = StoredTensor.of(entry.counts[:, None])
    write_gguf(ModelFile(str(path), metadata, tensors), path)
