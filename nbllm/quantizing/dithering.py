"""Merges adapters into a quantized model without data. Every scale stays, and codes move by chance.

An update of a tenth of a step moves its weight by one step with a chance of a tenth. So the tuning is kept on
average, and what is added is noise. For a small tuning, that is far less than quantizing has added.
"""

import functools
import math
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from gguf.quants import IQ4_NL

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import dither
from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter
from nbllm.formats.grid import LAYOUTS, Grid, decoded
from nbllm.formats.keeping_types import RoundingLoss
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import NotFiniteTensorError, StoredTensor, piece_rows
from nbllm.models.lora import merged_tensors, update_of
from nbllm.progress import OnProgress, Progress


@dataclass(frozen=True)
class _CodeTable:
    """A block type's codes. They count its levels from the lowest up."""

    #: Each code's level above the lowest, and the code of each such level.
    levels: Array
    codes: Array
    #: The lowest code that may be written.
    first_code: int
    #: The place in a block of each bit of each code, in bits.
    places: Array
    #: The code bits of a block in which every code is 0, of one in which every code is 1, and all of them.
    zeros: Array
    ones: Array
    mask: Array


@functools.cache
def _code_table(dtype: DType) -> _CodeTable:
    """Finds the places by packing blocks that differ in one bit of one code."""
    layout = LAYOUTS[dtype]
    size = layout.group * layout.groups_in_block
    least, most = layout.levels
    bits = 4 if layout.is_uneven else (most - least).bit_length()
    levels = np.array(IQ4_NL.kvalues) if layout.is_uneven else np.arange(most + 1 - 2**bits, most + 1)

    def packed(codes: Array) -> Array:
        no_scales = np.zeros((len(codes), layout.groups_in_block), np.float32)
        return Grid(dtype, *[no_scales] * 4).packed(levels[codes])

    zeros = packed(np.zeros((1, size), int))
    changed: list[Array] = [packed(np.eye(size, dtype=int) << bit) ^ zeros for bit in range(bits)]
    places = np.array([np.unpackbits(each, axis=1, bitorder="little").argmax(axis=1) for each in changed])
    mask = np.bitwise_or.reduce(np.concatenate(changed))
    above = levels - levels[0]
    return _CodeTable(
        levels=above.astype(np.float32),
        codes=np.searchsorted(above, np.arange(above[-1] + 1)).astype(np.int32),
        first_code=int(np.searchsorted(levels, least)),
        places=places.astype(np.int64),
        zeros=zeros[0] & mask,
        ones=packed(np.ones((1, size), int))[0] & mask,
        mask=mask,
    )


class _StoredRows:
    """A copy of some quantized rows, with their values, and each group's lowest value and scale."""

    def __init__(self, rows: Array, dtype: DType, cpu: CpuBackend) -> None:
        self.table = table = _code_table(dtype)
        self.blocks = np.array(rows)
        group = LAYOUTS[dtype].group
        without_codes = rows.reshape(-1, len(table.mask)) & ~table.mask

        def at_code(code_bits: Array) -> Array:
            return decoded((without_codes | code_bits).reshape(rows.shape), dtype, cpu)[:, ::group]

        self.values = decoded(rows, dtype, cpu)
        self.lowest = at_code(table.zeros).copy()
        with np.errstate(invalid="ignore"):  # the kernel's sums show a scale that is not finite
            self.scales = (at_code(table.ones) - self.lowest) / table.levels[1]

    @property
    def rounding_variance(self) -> float:
        """The squared error that rounding to these levels leaves in all the rows."""
        mean_gap = self.table.levels[-1] / (len(self.table.levels) - 1)
        group = self.values.shape[1] // self.scales.shape[1]
        return float(np.square(self.scales * mean_gap).sum() * group / 12)


@dataclass(frozen=True)
class DitherLoss(RoundingLoss):
    #: The squared error that is added, over that which rounding to the file's levels has left.
    noise: float = 0.0


def can_dither(base: ModelFile, names: Iterable[str]) -> bool:
    """Whether these tensors are quantized, to types whose codes can be written. Some may be float32."""
    types = {base.tensors[name].dtype for name in names} - {DType.F32}
    return bool(types) and types <= LAYOUTS.keys()


class Dithering:
    def __init__(self, base: ModelFile, adapters: Sequence[Adapter], threads: int, seed: int) -> None:
        self._base = base
        self._adapters = adapters
        self._cpu = CpuBackend(threads)
        self._seed = seed
        self._tuned = merged_tensors(base, adapters)
        #: For each piece that has been made: the kernel's three sums, and the squared error of its rounding.
        self._sums: dict[tuple[str, int], Array] = {}

    def _pieces(self, name: str) -> Iterator[Array]:
        tensor = self._base.tensors[name]
        updates = update_of(self._base, name, self._adapters).pieces()
        first_key = zlib.crc32(f"{name} {self._seed}".encode())
        for rows, piece, update in zip(piece_rows(tensor.shape), tensor.pieces(), updates, strict=True):
            stored = _StoredRows(piece, tensor.dtype, self._cpu)
            table = stored.table
            sums = np.empty((len(rows), 3), np.float32)
            grid = stored.values, stored.lowest, stored.scales
            codes = table.levels, table.codes, table.places, table.first_code
            self._cpu.run([dither.bind(stored.blocks, sums, update, *grid, *codes, first_key + rows.start)])
            if not np.isfinite(sums).all():
                raise NotFiniteTensorError
            self._sums[name, rows.start] = np.append(
                sums.sum(axis=0, dtype=np.float64), stored.rounding_variance
            )
            yield stored.blocks

    @property
    def _quantized(self) -> list[str]:
        return [name for name in self._tuned if self._base.tensors[name].dtype in LAYOUTS]

    def model(self, on_progress: OnProgress | None = None) -> ModelFile:
        """Gives the merged model, whose weights are made as they are read."""
        names = self._quantized
        started = time.monotonic()
        done = set[str]()

        def pieces(name: str) -> Iterator[Array]:
            yield from self._pieces(name)
            done.add(name)
            if on_progress:
                left = (time.monotonic() - started) / len(done) * (len(names) - len(done))
                on_progress(Progress(phase="round", done=len(done), total=len(names), seconds_left=left))

        tensors = self._base.tensors | self._tuned
        for name in names:
            own = self._base.tensors[name]
            tensors[name] = StoredTensor.streamed(own.shape, own.dtype, functools.partial(pieces, name))
        return replace(self._base, tensors=tensors)

    @property
    def loss(self) -> DitherLoss:
        """The loss over the pieces that have been made so far."""
        updates, agreement, changes, variance = map(float, sum(self._sums.values(), np.zeros(4)))
        if not updates:
            return DitherLoss()
        error = max(0.0, changes - 2 * agreement + updates)
        noise = error / variance if variance else math.inf
        return DitherLoss(max(0.0, 1 - agreement / updates), math.sqrt(error / updates), noise)

    def sampled_loss(self) -> DitherLoss:
        """Estimates the loss from the first piece of each tensor."""
        try:
            for name in self._quantized:
                next(self._pieces(name))
        except NotFiniteTensorError:  # the other ways of merging name the tensor
            return DitherLoss(1.0, math.inf, math.inf)
        return self.loss
