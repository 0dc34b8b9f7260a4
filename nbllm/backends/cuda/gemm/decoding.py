"""Decodes matrices of any type to bf16, once, so that the GEMMs need not know of types.

A LoRA adapter is added on the way, before the cast, so that Y and dX stay plain products. A warp takes
64 columns, 16 rows at a time. Below, g is lane / 4 and t is lane % 4. A lane has rows g and g + 8, and in
each the eight columns from 8t on and the eight from 32 + 8t on.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES
from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import narrow, row_address
from nbllm.backends.cuda.arguments import Matrix, OutMatrix, int32, int64, uint32
from nbllm.backends.cuda.compiler import device, kernel
from nbllm.backends.cuda.driver.card import TENSOR_CORES
from nbllm.backends.cuda.driver.memory import CardArray, Workspace
from nbllm.backends.cuda.gemm.k_quants import two_eights_reader
from nbllm.backends.cuda.gemm.sums import get4, set4
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import bits_of, bitwise, from_bits, widen
from nbllm.dtypes import DECODED_TYPES, FLOAT_TYPES, DType
from nbllm.graph.fused import MOST_PARTS

BLOCK_ROWS = 32
BLOCK_COLUMNS = 256
#: The values of these types lie on bf16's grid, or do in files made from bf16 weights. Rounding to the
#: nearest would take a small update away again, so they are rounded stochastically, which keeps it on
#: average.
_ON_THE_GRID = (*FLOAT_TYPES, DType.MXFP4)


class Part(NamedTuple):
    """A matrix, and the packed factors of any adapter that is to be added to it."""

    weight: CardArray
    a: CardArray | None = None
    b: CardArray | None = None


@device
def _read_a(of_a: Any, a: Matrix, part: int, left: int, lane: int) -> None:
    """Reads 16 of the rank. A's columns are dealt to the mma's so that each lane gets its own results."""
    g = lane >> 2
    start = row_address(a, part) + int32(32 * (left + 8 * (g >> 1) + (g & 1)) + 8 * (lane & 3))
    for i in range(8):
        of_a[i, 0], of_a[i, 1] = ptx.read_two_words(start + 32 * (32 * (i >> 2) + 2 * (i & 3)))


@device
def _read_b(b: Matrix, part: int, row: int, lane: int) -> Any:
    start = row_address(b, part) + int32(32 * row + 8 * (lane & 3))
    upper = ptx.read_two_words(start)
    lower = ptx.read_two_words(start + 32 * 8)
    return upper[0], lower[0], upper[1], lower[1]


@device
def _add_update(values: Any, of_a: Any, of_b: Any) -> None:
    for i in range(8):
        set4(values, i, ptx.mma(of_b, (of_a[i, 0], of_a[i, 1]), get4(values, i)))


@device
def _round_stochastically(values: Any, first_draw: int) -> None:
    """Rounds the values stochastically to bf16's grid.

    The draws depend only on the place, so the forward and the backward pass get the same matrix.
    """
    for i in range(8):
        for e in range(0, 4, 2):
            noise = bitwise.scramble(first_draw + 2 * i + (e >> 1))
            values[i, e] = from_bits(bitwise.round_to_bf16(bits_of(values[i, e]), noise) << 16)
            values[i, e + 1] = from_bits(bitwise.round_to_bf16(bits_of(values[i, e + 1]), noise >> 16) << 16)


@device
def _store(start: int, values: Any, half: int, run: int, remainder: bool) -> None:
    eight = cuda.local.array(8, float32)
    for j in range(8):
        eight[j] = values[4 * run + (j >> 1), 2 * half + (j & 1)]
    if remainder:
        in_bf16 = widen(narrow(eight))
        for j in range(8):
            eight[j] -= in_bf16[j]
    ptx.store_words(start, narrow(eight))


def _make_kernel(dtype: DType) -> kernel:
    read_two_eights = two_eights_reader(dtype)
    block_values, block_bytes = GGML_QUANT_SIZES[dtype]
    is_on_the_grid = dtype in _ON_THE_GRID

    @device
    def decode_tile(target: int, pitch: int, weight: Matrix, a: Matrix, b: Matrix, remainder: bool) -> None:
        lane = int32(cuda.threadIdx.x & 31)
        left = int32(BLOCK_COLUMNS * cuda.blockIdx.x + 2 * (cuda.threadIdx.x & 96))
        column = uint32(left + 8 * (lane & 3))
        top = int32(BLOCK_ROWS * cuda.blockIdx.y)
        end = min(int32(top + BLOCK_ROWS), weight.rows)
        last = int32(weight.rows - 1)
        values = cuda.local.array((8, 4), float32)
        first_of_a = cuda.local.array((8, 2), int32)
        more_of_a = cuda.local.array((8, 2), int32)
        if (top >= end) | (left >= weight.columns):
            return
        # The second 16 rows arrive while the first are decoded.
        ahead = min(int32(top + 16 + lane), int32(end - 1))
        ptx.prefetch(row_address(weight, ahead) + uint32(left) * block_bytes // block_values)
        if a.rows:
            _read_a(first_of_a, a, 0, left, lane)
        while top < end:
            row = int32(top + (lane >> 2))
            of_b = _read_b(b, 0, row, lane) if a.rows else (int32(0), int32(0), int32(0), int32(0))
            upper = read_two_eights(row_address(weight, min(row, last)), column, weight.columns)
            lower = read_two_eights(row_address(weight, min(int32(row + 8), last)), column, weight.columns)
            for i in range(8):
                set4(values, i, (upper[2 * i], upper[2 * i + 1], lower[2 * i], lower[2 * i + 1]))
            if a.rows:
                _add_update(values, first_of_a, of_b)
                part = int32(1)
                while part < a.rows:
                    _read_a(more_of_a, a, part, left, lane)
                    _add_update(values, more_of_a, _read_b(b, part, row, lane))
                    part = int32(part + 1)
                if is_on_the_grid:
                    _round_stochastically(values, 2 * (row * (weight.columns + 64) + column))
            for half in range(2):
                start = target + int64(int32(row + 8 * half)) * pitch + 2 * column
                for run in range(2):
                    if (int32(row + 8 * half) <= last) & (int32(column + 32 * run) < weight.columns):
                        _store(start + 64 * run, values, half, run, remainder)
            top = int32(top + 16)

    def decode(
        target: OutMatrix,
        first: Matrix,
        first_a: Matrix,
        first_b: Matrix,
        second: Matrix,
        second_a: Matrix,
        second_b: Matrix,
        third: Matrix,
        third_a: Matrix,
        third_b: Matrix,
        remainder: bool,
    ) -> None:
        """Writes the matrices one below the other, or with `remainder`, what bf16 lacks of them.

        The grid is (columns, rows, matrices).
        """
        above = 0
        weight = first
        a = first_a
        b = first_b
        if cuda.blockIdx.z == 1:
            above = first.rows
            weight = second
            a = second_a
            b = second_b
        elif cuda.blockIdx.z == 2:
            above = first.rows + second.rows
            weight = third
            a = third_a
            b = third_b
        decode_tile(row_address(target, above), target.pitch, weight, a, b, remainder)

    # The most blocks to a multiprocessor that leave each type its registers.
    if is_on_the_grid:
        blocks = 2
    elif dtype is DType.Q4_K:
        blocks = 5
    else:
        blocks = 4
    return kernel(decode, 128, blocks, f"_{dtype.name.lower()}", TENSOR_CORES)


KERNELS = {dtype: _make_kernel(dtype) for dtype in DECODED_TYPES}


def decoded(work: Workspace, parts: Sequence[Part], remainder: bool = False) -> CardArray:
    """Decodes the parts into one bf16 matrix in the workspace. Neighbours of one type share a launch."""
    columns = parts[0].weight.columns
    target = rest = work.take(sum(part.weight.rows for part in parts), columns, DType.BF16)
    for dtype, group in itertools.groupby(parts, lambda part: part.weight.dtype):
        alike = list(group)
        rows = sum(part.weight.rows for part in alike)
        grid = (
            -(-columns // BLOCK_COLUMNS),
            -(-max(part.weight.rows for part in alike) // BLOCK_ROWS),
            len(alike),
        )
        matrices = [*itertools.chain(*alike), *[None] * 3 * (MOST_PARTS - len(alike))]
        work.add(KERNELS[dtype].bind(grid, rest[:rows], *matrices, remainder))
        rest = rest[rows:]
    return target


def as_bf16(work: Workspace, matrix: CardArray) -> CardArray:
    """Returns the matrix itself if the tensor cores' kernels can read it, and otherwise a bf16 copy."""
    return matrix if matrix.dtype is DType.BF16 and matrix.is_aligned else decoded(work, [Part(matrix)])
