"""A block's share of a product on tensor cores: a 128 × 128 tile, from bf16 operands with float32 sums.

Each of the eight warps keeps 64 × 32 sums in registers. Slices of A and B, 32 steps deep, pass through
three stages of shared memory, so that two are on their way while one is multiplied. A slice keeps the
orientation in which it is stored, as 512 chunks of eight values, and `ldmatrix` transposes where needed.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32, int32, uint8, uint32

from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware
from nbllm.backends.cuda.tile import Form, clear, quad_of, write_quad
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.cuda.weights import Quad, read_quad
from nbllm.backends.signatures import Bytes, In, Out, OutBytes

SIDE, DEPTH, STAGES = 128, 32, 3
#: A row for each stage of A, and then for each of B.
SHARED_SHAPE = (2 * STAGES, 2 * SIDE * DEPTH)
#: A stored matrix, whether its rows run along the depth, the tile's offset across it, and its size that way.
Operand = tuple[Bytes, bool, int, int]


@device
def chunk_offset(along_depth: bool, row: int, chunk: int) -> int:
    """In bytes. The xor puts the same chunk of eight neighbouring rows in eight different groups of banks."""
    if along_depth:
        return 64 * row + 16 * (chunk ^ (row >> 1 & 3))
    return 256 * row + 16 * (chunk ^ (row & 7))


@device
def _locate(operand: Operand, step: int, k: int, value: int) -> tuple[int, int, int, int, int]:
    """For a slice's value number `value`: its offset there, its stored row and column, and their limits."""
    _, along_depth, start, size = operand
    row, column = (value >> 5, value & 31) if along_depth else (value >> 7, value & 127)
    offset = chunk_offset(along_depth, row, column >> 3) + 2 * (column & 7)
    if along_depth:
        return offset, start + row, step + column, size, k
    return offset, step + row, start + column, k, size


@device
def _copy_slice(shared: OutBytes, stage: int, operand: Operand, step: int, k: int, thread: int) -> None:
    """Starts to copy bf16 values, whose stored rows are whole, aligned chunks."""
    for turn in range(2):
        offset, row, column, rows, columns = _locate(operand, step, k, 8 * (thread + turn * THREADS))
        # 32 bits, where they will do, keep the loop's bookkeeping in few registers.
        inside = (int32(row) < int32(rows)) & (int32(column) < int32(columns))
        row, column = (row, column) if inside else (0, 0)
        hardware.copy_async(shared, stage, offset, operand[0], uint32(row), uint32(2 * column), inside)


@device
def _decode_slice(
    shared: OutBytes, stage: int, operand: Operand, dtype: int, step: int, k: int, thread: int
) -> None:
    for value in range(int32(4 * thread), int32(SIDE * DEPTH), int32(4 * THREADS)):
        offset, row, column, rows, columns = _locate(operand, step, k, value)
        quad = read_quad(operand[0], dtype, row, column, rows, columns)
        hardware.store_bf16_quad(shared, stage, offset, quad)


@device
def _fragments(shared: Bytes, stage: int, along_depth: bool, at: int, step: int, lane: int) -> Any:
    """A 16 × 16 block as four 8 × 8 ones: both halves across for the first eight steps, then the rest."""
    at, step = at + (lane & 8), step + (lane >> 1 & 8)
    if along_depth:
        return hardware.load_matrices(shared, stage, chunk_offset(True, at + (lane & 7), step >> 3))
    return hardware.load_transposed(shared, stage, chunk_offset(False, step + (lane & 7), at >> 3))


@device
def _add_product(sums: Out, block: int, a: Any, b_first: Any, b_second: Any) -> None:
    result = hardware.mma(a, (b_first, b_second), quad_of(sums, block, 0))
    sums[block, 0], sums[block, 1], sums[block, 2], sums[block, 3] = result


@device
def _write_block(c: Out, addend: In, add: bool, row: int, column: int, quad: Quad, lane: int) -> None:
    """A lane has two columns of two rows of a 16 × 8 block. It trades with its neighbour for four of one."""
    odd = lane & 1
    first = hardware.shuffle_xor(quad[0] if odd else quad[2], 1)
    second = hardware.shuffle_xor(quad[1] if odd else quad[3], 1)
    traded = (first, second, quad[2], quad[3]) if odd else (quad[0], quad[1], first, second)
    write_quad(c, addend, add, False, row + (lane >> 2) + 8 * odd, column + 2 * (lane & 2), traded)


@device
def _write_sums(c: Out, addend: In, add: bool, top: int, left: int, sums: Out, lane: int) -> None:
    """Written out, this would spill. But registers cannot be indexed, so the sums move up for their turn."""
    for turn in range(int32(0), int32(min(8, (len(c) - top + 15) // 16 * 2))):
        row, column = top + 16 * (turn >> 1), left + 16 * (turn & 1)
        _write_block(c, addend, add, row, column, quad_of(sums, 0, 0), lane)
        _write_block(c, addend, add, row, column + 8, quad_of(sums, 1, 0), lane)
        for block in range(14):
            for at in range(4):
                sums[block, at] = sums[block + 2, at]


def make_product(form: Form, decoding: bool) -> Callable[..., None]:
    """A is bf16 in whole, aligned chunks. So is B, unless `decoding`, when it may be anything."""
    a_along_depth, b_along_depth = not form[0], form[1]

    @device
    def multiply(sums: Out, shared: Bytes, stage: int, step: int, y: int, x: int, lane: int) -> None:
        left = _fragments(shared, STAGES + stage, b_along_depth, x, step, lane)
        right = _fragments(shared, STAGES + stage, b_along_depth, x + 16, step, lane)
        for band in range(4):
            a = _fragments(shared, stage, a_along_depth, y + 16 * band, step, lane)
            _add_product(sums, 4 * band, a, left[0], left[2])
            _add_product(sums, 4 * band + 1, a, left[1], left[3])
            _add_product(sums, 4 * band + 2, a, right[0], right[2])
            _add_product(sums, 4 * band + 3, a, right[1], right[3])

    @cooperative
    def product(
        c: Out, addend: In, a: Bytes, b: Bytes, m: int, steps: tuple[int, int], dtype: int, add: bool
    ) -> None:
        """c = a · b over these steps of the depth, plus addend if `add`. Its rows past m get zero."""
        shared = cuda.shared.array(SHARED_SHAPE, uint8, alignment=QUAD_ALIGNED)
        sums = cuda.local.array((16, 4), float32)
        clear(sums)
        thread, top, left = int(cuda.threadIdx.x) & 255, cuda.blockIdx.y * SIDE, cuda.blockIdx.x * SIDE
        lane, y, x, (first, k), n = thread & 31, thread >> 1 & 64, thread & 96, steps, c.shape[1]
        a_operand, b_operand = (a, a_along_depth, top, m), (b, b_along_depth, left, n)
        has_work = top + y < m and left + x < n

        filled, end = 0, k + 2 * DEPTH if top < m else first
        for p in range(int32(first), int32(end), int32(DEPTH)):  # slice p is fetched, two ahead of its turn
            hardware.wait_for_older_copies()
            cuda.syncthreads()
            if p < int32(k):
                _copy_slice(shared, filled, a_operand, p, k, thread)
                if decoding:
                    _decode_slice(shared, STAGES + filled, b_operand, dtype, p, k, thread)
                else:
                    _copy_slice(shared, STAGES + filled, b_operand, p, k, thread)
            hardware.commit_copies()
            oldest = filled + 1 if filled < STAGES - 1 else 0
            if p >= int32(first + 2 * DEPTH) and has_work:
                for step in range(0, DEPTH, 16):
                    multiply(sums, shared, oldest, step, y, x, lane)
            filled = oldest

        if left + x < n:
            _write_sums(c, addend, add, top + y, left + x, sums, lane)

    return product
