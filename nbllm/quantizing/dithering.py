"""Merges adapters into a quantized model without data. Every scale stays, and codes move by chance.

An update of a tenth of a step moves its weight by one step with a chance of a tenth. So the tuning is kept on
average, and what is added is noise. For a small tuning, that is far less than quantizing has added.
`shaping` has the way to do better with a little text.
"""

import functools
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import STRETCH, TASK_ROWS, move_codes
from nbllm.dtypes import BLOCK_TYPES, CODEBOOK_TYPES, Array, DType
from nbllm.formats.adapter import Adapter
from nbllm.formats.grid import LAYOUTS, Grid, decoded
from nbllm.formats.keeping_types import RoundingLoss, with_tuning_kept
from nbllm.formats.model_file import ModelFile
from nbllm.formats.stored_tensor import PIECE_ELEMENTS, NotFiniteTensorError, StoredTensor
from nbllm.models.lora import factors_of, merged_tensors, pairs_of
from nbllm.progress import OnProgress, Progress
from nbllm.quantizing.algebra import Algebra, zeros
from nbllm.quantizing.codebook_moves import with_entries_moved
from nbllm.quantizing.shaping import Sketch, Sketches, Steering, steering_for

#: The weights that move in one call of the kernel, and the least calls for a matrix.
BAND_ELEMENTS = 2**20
LEAST_BANDS = 3
#: Noise shaping finds how high to aim in so many trials, on about so many rows of each matrix.
#: Each band then corrects that.
TRIALS = 3
TRIAL_ROWS = 72
#: Shaping mostly changes less than dithering does. Past so many times those squared changes, it has run away.
MOST_SHAPED_CHANGES = 4.0


@dataclass(frozen=True)
class _CodeTable:
    """A block type's codes. They count its levels from the lowest up."""

    #: Each code's level above the lowest.
    levels: Array
    #: The lowest code that may be written.
    first_code: int
    #: The bits that are stored flipped in the upper eight codes.
    mirrored: int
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
    levels = np.sort(layout.uneven) if layout.is_uneven else np.arange(most + 1 - 2**bits, most + 1)
    mirrored = 7 if dtype is DType.MXFP4 else 0

    def packed(codes: Array) -> Array:
        no_scales = np.zeros((len(codes), layout.groups_in_block), np.float32)
        return Grid(dtype, *[no_scales] * 4).packed(levels[codes ^ mirrored * (codes >> 3)])

    lowest = packed(np.zeros((1, size), int))
    changed: list[Array] = [packed(np.eye(size, dtype=int) << bit) ^ lowest for bit in range(bits)]
    places = np.array([np.unpackbits(each, axis=1, bitorder="little").argmax(axis=1) for each in changed])
    mask = np.bitwise_or.reduce(np.concatenate(changed))
    return _CodeTable(
        levels=(levels - levels[0]).astype(np.float32),
        first_code=int(np.searchsorted(levels, least)),
        mirrored=mirrored,
        places=places.astype(np.int64),
        zeros=lowest[0] & mask,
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
        group = LAYOUTS[dtype].group
        with_steps = rows.reshape(-1, len(table.mask)) & ~table.mask | table.steps
        values = decoded(with_steps.reshape(rows.shape), dtype, cpu)
        with np.errstate(invalid="ignore"):
            self._scales = (values[:, 1::group] - values[:, ::group]) / table.levels[1]
        if not np.isfinite(self._scales).all():
            raise NotFiniteTensorError
        mean_gap = table.levels[-1] / (len(table.levels) - 1)
        self._steps = np.sqrt(np.square(self._scales).mean(axis=1)) * mean_gap
        #: The squared error that rounding to these levels leaves in all the rows.
        self.rounding_variance = float(np.square(self._steps).sum() * values.shape[1] / 12)

    def moved(self, steering: Steering, key: int) -> _Moved:
        table = self._table
        blocks = np.array(self._rows)
        with np.errstate(all="ignore"):
            states, thresholds = steering.states_and_thresholds(self.left, self._steps)
        if not np.isfinite(states).all():
            raise NotFiniteTensorError
        changes = np.zeros((len(blocks), 1), np.float32)
        scratch = np.empty((len(blocks), STRETCH), np.float32)
        plan = thresholds, steering.order, steering.gains, steering.nearby, steering.directions
        codes = table.levels, table.places, table.zeros[None], table.first_code, table.mirrored
        by_row = blocks, changes, states, scratch, self._scales
        self._cpu.run([move_codes.bind(*by_row, *plan, *codes, key, tasks=-(-len(blocks) // TASK_ROWS))])
        return _Moved(blocks, states, float(changes.sum()))


#: Takes the numbers of some rows and a key for the draws. Gives the new rows, and the sums of update²,
#: update · change, change² and the squared error that rounding has left in the base.
type _Mover = Callable[[Array, int], tuple[Array, Array]]


def _tried_steering(trial: _Band, right: Array, sketch: Sketch, cpu: CpuBackend) -> Steering:
    """Gives plain dithering's steering if the feedback runs away on the trial's rows."""
    plain = steering_for(right, None, cpu)
    shaped = steering_for(right, sketch, cpu)
    for _ in range(TRIALS):
        moved = trial.moved(shaped, 0)
        shaped = shaped.corrected(trial.left, moved.states)
    runs_away = moved.squared_changes > MOST_SHAPED_CHANGES * trial.moved(plain, 0).squared_changes
    return plain if runs_away else shaped


def _code_mover(
    blocks: Array,
    left: Array,
    right: Array,
    dtype: DType,
    cpu: CpuBackend,
    sketch: Sketch | None,
    by_size: Array,
) -> _Mover:
    if sketch:
        apart = max(1, len(left) // TRIAL_ROWS)
        tried = by_size[apart // 2 :: apart]
        steering = _tried_steering(_Band(blocks[tried], left[tried], dtype, cpu), right, sketch, cpu)
    else:
        steering = steering_for(right, None, cpu)

    def move(rows: Array, key: int) -> tuple[Array, Array]:
        nonlocal steering
        band = _Band(blocks[rows], left[rows], dtype, cpu)
        moved = band.moved(steering, key)
        agreement, updates = steering.agreement(band.left, moved.states)
        if steering.is_shaped:
            steering = steering.corrected(band.left, moved.states)
        return moved.blocks, np.array([updates, agreement, moved.squared_changes, band.rounding_variance])

    return move


def _entry_mover(blocks: Array, left: Array, right: Array, dtype: DType, cpu: CpuBackend) -> _Mover:
    algebra = Algebra(cpu)

    def move(rows: Array, key: int) -> tuple[Array, Array]:
        update = zeros(len(rows), right.shape[1])
        algebra.add_product(update, left[rows], right)
        return with_entries_moved(blocks[rows], update, dtype, key, cpu)

    return move


@dataclass(frozen=True)
class DitherLoss(RoundingLoss):
    #: The squared error that is added, over that which rounding to the file's levels has left.
    noise: float = 0.0


def can_dither(base: ModelFile, adapters: Sequence[Adapter]) -> bool:
    """Whether the pairs are for the base's own tensors, of block types. Some may be float32."""
    names = {name for adapter in adapters for name in adapter.pairs}
    types = {base.tensors[name].dtype for name in names} - {DType.F32}
    return bool(types) and types <= set(BLOCK_TYPES) and not any(names & x.whole.keys() for x in adapters)


class Dithering:
    def __init__(self, base: ModelFile, adapters: Sequence[Adapter], threads: int, seed: int) -> None:
        self._base = base
        self._adapters = adapters
        self._cpu = CpuBackend(threads)
        self._seed = seed
        self._tuned = merged_tensors(base, adapters)
        self._replaced = {
            name: self._tuned.pop(name) for name in {x for each in adapters for x in each.whole}
        }
        #: The sums of each band that has been made.
        self._sums: dict[tuple[str, int, int], Array] = {}

    def _bands(self, name: str, sketches: Sketches, elements: int) -> Iterator[tuple[Array, Array]]:
        """Gives some rows' numbers and new blocks at a time. Each band has updates of every size."""
        tensor = self._base.tensors[name]
        lefts, rights = factors_of(name, pairs_of(name, self._adapters))
        height = lefts.shape[1]
        stored = tensor.load().reshape(len(lefts), height, -1)
        count = min(height, max(LEAST_BANDS, height * tensor.shape[-1] // elements))
        for expert, (blocks, left, right) in enumerate(zip(stored, lefts, rights, strict=True)):
            by_size = np.argsort(np.einsum("ir,ir->i", left, left))
            matrix = blocks, left, right, tensor.dtype, self._cpu
            if tensor.dtype in CODEBOOK_TYPES:
                move = _entry_mover(*matrix)
            else:
                move = _code_mover(*matrix, sketches.get((name, expert)), by_size)
            for number in range(count):
                rows = by_size[number::count]
                key = zlib.crc32(f"{name} {expert} {number} {self._seed}".encode())
                moved, self._sums[name, expert, number] = move(rows, key)
                yield expert * height + rows, moved

    @property
    def _quantized(self) -> list[str]:
        return [name for name in self._tuned if self._base.tensors[name].dtype in BLOCK_TYPES]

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

        tensors = with_tuning_kept(self._base, self._replaced).tensors | self._tuned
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
