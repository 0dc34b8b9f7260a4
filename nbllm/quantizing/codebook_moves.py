"""Dithering for IQ1 to IQ3, where eight or four weights share an index into a codebook.

No weight can move alone there. So a group moves to one of the nearest points that its type can hold, with a
chance that grows with the update's share along that move. Every scale stays.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from gguf import quants

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.dithering import NEIGHBOURS, move_entries
from nbllm.dtypes import Array, DType, byte_size
from nbllm.formats.grid import decoded
from nbllm.formats.stored_tensor import NotFiniteTensorError

#: Rounding to a codebook of b bits a weight leaves a squared error of about this times 4⁻ᵇ of the weights'.
ERROR_OF_ROUNDING = 2.3


def _bits(first: Array, count: int) -> list[Array]:
    return [first + bit for bit in range(count)]


def _places(dtype: DType) -> tuple[list[Array], list[Array]]:
    """Gives the place in a block, in bits, of each bit of each group's index, and of each of its signs.

    A sign that follows from the seven before it has the place −1. `dtypes.decoders` describes the blocks.
    """
    eight = np.arange(32)
    four = np.arange(64)
    not_stored = np.full(32, -1)
    match dtype:
        case DType.IQ1_S:
            return _bits(16 + 8 * eight, 8) + _bits(272 + 16 * (eight // 4) + 3 * (eight % 4), 3), []
        case DType.IQ1_M:
            return _bits(8 * eight, 8) + _bits(256 + 4 * eight, 3), []
        case DType.IQ2_XXS:
            start = 16 + 64 * (eight // 4)
            return _bits(start + 8 * (eight % 4), 8), [*_bits(start + 32 + 7 * (eight % 4), 7), not_stored]
        case DType.IQ2_XS:
            return _bits(16 + 16 * eight, 9), [*_bits(25 + 16 * eight, 7), not_stored]
        case DType.IQ2_S:
            return _bits(16 + 8 * eight, 8) + _bits(528 + 2 * eight, 2), _bits(272 + 8 * eight, 8)
        case DType.IQ3_XXS:
            *signs, last = _bits(528 + 32 * (four // 8) + 7 * (four // 2 % 4) + 4 * (four % 2), 4)
            return _bits(16 + 8 * four, 8), [*signs, np.where(four % 2, -1, last)]
    return _bits(16 + 8 * four, 8) + _bits(528 + four, 1), _bits(592 + 4 * four, 4)


@dataclass(frozen=True)
class _Neighbours:
    #: `move_entries` describes the first four.
    places: Array
    index_bits: int
    pulls: Array
    flips: Array
    #: The values of entry 0, and the bits of a block that belong to an index.
    first_entry: Array
    index_mask: Array


@functools.cache
def _neighbours(dtype: DType) -> _Neighbours:
    book = getattr(quants, dtype.name)
    book.init_grid()
    entries = book.grid.reshape(book.grid_shape).astype(np.int32)
    count, size = entries.shape
    indices, signs = _places(dtype)
    flipped_counts = (0, 2) if np.min(signs, initial=0) < 0 else (0, 1, 2)  # a parity must not change
    flipped = [each for n in flipped_counts for each in itertools.combinations(range(len(signs)), n)]
    masks = np.array([sum(1 << at for at in each) for each in flipped])
    points = (entries * (1 - 2 * (masks[:, None, None] >> np.arange(size) & 1))).reshape(-1, size)

    lengths = np.square(points).sum(axis=1)
    nearest = np.empty((count, NEIGHBOURS), np.int64)
    for number, entry in enumerate(entries):
        ranks = (lengths - 2 * points @ entry) * len(points) + np.arange(len(points))  # which has no ties
        nearest[number] = np.sort(np.partition(ranks, NEIGHBOURS)[: NEIGHBOURS + 1])[1:] % len(points)
    moves = points[nearest] - entries[:, None]
    # A short move adds less noise, so it is favoured. The sum is such that an update is kept on average.
    squares = np.square(moves).sum(axis=2, keepdims=True).astype(np.float64)
    pulls = moves / squares**3 * (2 * size / (squares**-2).sum(axis=1, keepdims=True))
    is_index = np.isin(np.arange(8 * byte_size((256,), dtype)), indices)
    return _Neighbours(
        places=np.array(indices + signs, np.int64),
        index_bits=len(indices),
        pulls=pulls.swapaxes(1, 2).reshape(-1, NEIGHBOURS).astype(np.float32),
        flips=masks[nearest // count] << len(indices) | nearest % count ^ np.arange(count)[:, None],
        first_entry=entries[0].astype(np.float32),
        index_mask=np.packbits(is_index, bitorder="little"),
    )


def with_entries_moved(
    rows: Array, update: Array, dtype: DType, key: int, cpu: CpuBackend
) -> tuple[Array, Array]:
    """Gives the new rows, and the sums of update², update · change, change² and the rounding's error."""
    table = _neighbours(dtype)
    before = decoded(rows, dtype, cpu)
    if not (np.isfinite(before).all() and np.isfinite(update).all()):
        raise NotFiniteTensorError
    # With every index at 0, the values show each weight's scale and sign. In IQ1 they are off by an eighth.
    cleared = (rows.reshape(-1, len(table.index_mask)) & ~table.index_mask).reshape(rows.shape)
    scales = decoded(cleared, dtype, cpu).reshape(-1, len(table.first_entry)) / table.first_entry
    wanted = np.divide(update.reshape(scales.shape), scales, np.zeros_like(scales), where=scales != 0)
    blocks = np.array(rows)
    chances = np.empty((len(rows), NEIGHBOURS), np.float32)
    plan = table.pulls, table.flips, table.places, table.index_bits
    cpu.run([move_entries.bind(blocks, chances, wanted.reshape(update.shape), *plan, key)])
    change = decoded(blocks, dtype, cpu) - before
    pairs = (update, update), (update, change), (change, change), (before, before)
    sums = np.array([np.einsum("ij,ij->i", *pair).sum(dtype=np.float64) for pair in pairs])
    sums[-1] *= ERROR_OF_ROUNDING * 4 ** -(byte_size((256,), dtype) / 32)
    return blocks, sums
