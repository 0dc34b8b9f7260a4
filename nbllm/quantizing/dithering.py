"""Merges adapters into a quantized model without data. Every scale stays, and codes move by chance.

An update of a tenth of a step moves its weight by one step with a chance of a tenth. So the tuning is kept on
average, and what is added is noise. For a small tuning, that is far less than quantizing has added.
`shaping` has the way to do better with a little text.
"""

import functools
import math
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from gguf.quants import IQ4_NL

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import STRETCH, move_codes
from nbllm.dtypes import Array, DType
from nbllm.formats.adapter import Adapter
from nbllm.formats.grid import LAYOUTS, Grid, decoded
from nbllm.formats.keeping_types import RoundingLoss
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import PIECE_ELEMENTS, NotFiniteTensorError, StoredTensor
from nbllm.models.lora import factors_of, merged_tensors
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.shaping import Sketches, Steering, steering_for

#: The weights that move in one call of the kernel, and the least calls for a matrix.
BAND_ELEMENTS = 2**20
LEAST_BANDS = 3
#: Noise shaping finds how high to aim in so many trials, on about so many rows of each matrix.
#: Each band then corrects that.
TRIALS = 3
TRIAL_ROWS = 72


@dataclass(frozen=True)
class _CodeTable:
    """A block type's codes. They count its levels from the lowest up."""

    #: Each code's level above the lowest.
    levels: Array
    #: The lowest code that may be written.
    first_code: int
    #: The place in a block of each bit of each code, in bits.
    places: Array
    #: The code bits of a block in which every code is 0, of one in which they are 0 and 1 by turns, and all.
    zeros: Array
    steps: Array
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
    return _CodeTable(
        levels=(levels - levels[0]).astype(np.float32),
        first_code=int(np.searchsorted(levels, least)),
        places=places.astype(np.int64),
        zeros=zeros[0] & mask,
        steps=packed(np.arange(size)[None] % 2)[0] & mask,
        mask=mask,
    )


class _Moved(NamedTuple):
    blocks: Array
    states: Array
    squared_changes: float


class _Band:
    """Some quantized rows, and their part of the update's left factor."""

    def __init__(self, rows: Array, left: Array, dtype: DType, cpu: CpuBackend) -> None:
        self.left = left
        self._rows = rows
        self._cpu = cpu
        self._table = table = _code_table(dtype)
        self._group = LAYOUTS[dtype].group
        with_steps = rows.reshape(-1, len(table.mask)) & ~table.mask | table.steps
        values = decoded(with_steps.reshape(rows.shape), dtype, cpu)
        with np.errstate(invalid="ignore"):
            self._scales = (values[:, 1 :: self._group] - values[:, :: self._group]) / table.levels[1]
        if not np.isfinite(self._scales).all():
            raise NotFiniteTensorError

    @property
    def rounding_variance(self) -> float:
        """The squared error that rounding to these levels leaves in all the rows."""
        mean_gap = self._table.levels[-1] / (len(self._table.levels) - 1)
        return float(np.square(self._scales * mean_gap).sum() * self._group / 12)

    def moved(self, steering: Steering, key: int) -> _Moved:
        table = self._table
        blocks = np.array(self._rows)
        states = steering.first_states(self.left)
        if not np.isfinite(states).all():
            raise NotFiniteTensorError
        changes = np.zeros((len(blocks), 1), np.float32)
        scratch = np.empty((len(blocks), STRETCH), np.float32)
        plan = steering.order, steering.gains, steering.nearby, steering.directions
        codes = table.levels, table.places, table.zeros[None], table.first_code
        self._cpu.run([move_codes.bind(blocks, changes, states, scratch, self._scales, *plan, *codes, key)])
        return _Moved(blocks, states, float(changes.sum()))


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
        #: For each band that has been made: the sums of update², update · change, change², and its variance.
        self._sums: dict[tuple[str, int, int], Array] = {}

    def _bands(self, name: str, sketches: Sketches, elements: int) -> Iterator[tuple[Array, Array]]:
        """Gives some rows' numbers and new blocks at a time. Each band has updates of every size."""
        tensor = self._base.tensors[name]
        lefts, rights = factors_of(name, self._adapters)
        height = lefts.shape[1]
        stored = tensor.load().reshape(len(lefts), height, -1)
        count = min(height, max(LEAST_BANDS, height * tensor.shape[-1] // elements))
        for expert, (blocks, left, right) in enumerate(zip(stored, lefts, rights, strict=True)):
            by_size = np.argsort(np.einsum("ir,ir->i", left, left))
            steering = steering_for(right, sketches.get((name, expert)), self._cpu)
            if steering.is_shaped:
                apart = max(1, height // TRIAL_ROWS)
                rows = by_size[apart // 2 :: apart]
                trial = _Band(blocks[rows], left[rows], tensor.dtype, self._cpu)
                for _ in range(TRIALS):
                    steering = steering.corrected(trial.left, trial.moved(steering, 0).states)
            for number in range(count):
                rows = by_size[number::count]
                band = _Band(blocks[rows], left[rows], tensor.dtype, self._cpu)
                moved = band.moved(steering, zlib.crc32(f"{name} {expert} {number} {self._seed}".encode()))
                (agreement, updates), _ = steering.agreement(band.left, moved.states)
                sums = updates, agreement, moved.squared_changes, band.rounding_variance
                self._sums[name, expert, number] = np.array(sums)
                yield expert * height + rows, moved.blocks
                if steering.is_shaped:
                    steering = steering.corrected(band.left, moved.states)

    @property
    def _quantized(self) -> list[str]:
        return [name for name in self._tuned if self._base.tensors[name].dtype in LAYOUTS]

    def model(self, sketches: Sketches, on_progress: OnProgress | None = None) -> ModelFile:
        """Gives the merged model, whose weights are made as they are read.

        The noise is shaped in each matrix that has a sketch.
        """
        names = self._quantized
        started = time.monotonic()
        done = set[str]()
        self._sums.clear()

        def load(name: str) -> Array:
            whole = np.empty_like(self._base.tensors[name].load(), subok=False)
            for rows, blocks in self._bands(name, sketches, BAND_ELEMENTS):
                whole.reshape(-1, whole.shape[-1])[rows] = blocks
            done.add(name)
            if on_progress:
                left = (time.monotonic() - started) / len(done) * (len(names) - len(done))
                on_progress(Progress(phase="round", done=len(done), total=len(names), seconds_left=left))
            return whole

        tensors = self._base.tensors | self._tuned
        for name in names:
            own = self._base.tensors[name]
            tensors[name] = StoredTensor(own.shape, own.dtype, functools.partial(load, name))
        return replace(self._base, tensors=tensors)

    @property
    def loss(self) -> DitherLoss:
        """The loss over the bands that have been made so far."""
        updates, agreement, changes, variance = map(float, sum(self._sums.values(), np.zeros(4)))
        if not updates:
            return DitherLoss()
        error = max(0.0, changes - 2 * agreement + updates)
        noise = error / variance if variance else math.inf
        return DitherLoss(max(0.0, 1 - agreement / updates), math.sqrt(error / updates), noise)

    @functools.cached_property
    def sampled_loss(self) -> DitherLoss:
        """The loss of plain dithering, estimated from one band of each tensor."""
        try:
            for name in self._quantized:
                next(self._bands(name, {}, PIECE_ELEMENTS))
        except NotFiniteTensorError:  # the other ways of merging name the tensor
            return DitherLoss(1.0, math.inf, math.inf)
        return self.loss
