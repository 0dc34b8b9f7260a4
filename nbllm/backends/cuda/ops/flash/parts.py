"""The tiles and device functions that the three attention kernels share.

A lane's `half` h is row lane / 4 + 8h of its warp's 16. Rows of a head lie in shared memory at a pitch that
may be more than the head needs. The own rows are padded with zeros there, so the streamed ones' padding is
harmless.
"""

from typing import Any, NamedTuple

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Matrix, OutMatrix, int32, int64
from nbllm.backends.cuda.compiler import device, kernel, namespace
from nbllm.backends.cuda.driver.card import TENSOR_CORES
from nbllm.backends.cuda.gemm.sums import add_products, clear, get4, set4
from nbllm.backends.cuda.ops.activation import soft_cap
from nbllm.backends.cuda.reductions import ONE, ZERO

THREADS = 128
#: The rows that a block owns.
ROWS = 64
HIDDEN = float32("-inf")
NEVER = 2**31 - 1


class Tile(NamedTuple):
    #: The largest head that the tile takes.
    size: int
    #: The rows in a stage, and those of them whose scores are in registers at once.
    streamed: int
    width: int
    #: The blocks that the registers of a multiprocessor must hold.
    blocks: int
    #: The own rows stay in registers. Otherwise they are read from shared memory each time.
    is_resident: bool = True
    #: This many blocks share the columns of the result, if one has too few registers for them.
    sharers: int = 1


def as_kernel(function: Any, tile: Tile, is_capped: bool, shared: int) -> kernel:
    variant = f"_{tile.size}" + ("_capped" if is_capped else "")
    return kernel(function, THREADS, tile.blocks, variant, TENSOR_CORES, shared)


@device
def entry(vector: Matrix, token: int) -> Any:
    """Reads a token's entry of an int32 vector. Tokens past the end repeat the last."""
    return ptx.read_word(vector.address + 4 * min(token, vector.columns - 1))


@device
def apply_cap(scores: Any, limit: float) -> None:
    for i in range(len(scores)):
        for e in range(4):
            scores[i, e] = soft_cap(scores[i, e], limit)


@device
def slope_of_cap(score: Any, limit: float) -> Any:
    """The cap's derivative, from a score that has been capped and may have been hidden."""
    ratio = score * ptx.reciprocal(limit)
    return ptx.maximum(ZERO, ONE - ratio * ratio)


def make_parts(tile: Tile) -> Any:
    width = tile.width
    is_resident = tile.is_resident
    pitch = 2 * tile.size
    chunks = tile.size // 8
    steps = tile.size // 16
    summed_chunks = chunks // tile.sharers
    rows_a_turn = THREADS // chunks

    @device
    def place(row: int, chunk: int) -> int:
        return pitch * row + 16 * (chunk ^ (row & 7))  # the xor avoids bank conflicts

    @device
    def moved(at: int, step: int) -> Any:
        """The place 16 × step values further along the row. Only four steps need a register each."""
        return ptx.opaque(at ^ 32 * (step & 3)) + 128 * (step >> 2)

    @device
    def target(thread: int, turn: int) -> Any:
        ahead = turn * rows_a_turn
        return ptx.opaque(place(thread // chunks + (ahead & 7), thread % chunks)) + pitch * (ahead & ~7)

    @device
    def source_of(matrix: Matrix, head: int, size: int, thread: int) -> Any:
        """The address of this thread's chunk of a head, in the first row."""
        return matrix.address + 2 * (head * size + min(8 * (thread % chunks), size - 8))

    @device
    def copy_streamed(stage: int, matrix: Matrix, source: int, first: int, count: int, thread: int) -> None:
        """Starts to copy `count` rows into a stage.

        Rows past the end repeat the last. They are finite, and the mask hides them.
        """
        for turn in range(count // rows_a_turn):
            token = min(int32(first + thread // chunks + turn * rows_a_turn), int32(matrix.rows - 1))
            ptx.copy_chunk(stage + target(thread, turn), source, token, matrix.pitch)

    @device
    def copy_own(area: int, matrix: Matrix, head: int, size: int, first: int, thread: int) -> None:
        source = source_of(matrix, head, size, thread)
        length = 16 if 8 * (thread % chunks) < size else 0
        for turn in range(ROWS // rows_a_turn):
            token = min(first + thread // chunks + turn * rows_a_turn, matrix.rows - 1)
            ptx.copy_padded_chunk(area + target(thread, turn), source + token * int64(matrix.pitch), length)

    @device
    def own_fragment(area: int, step: int, lane: int) -> Any:
        return ptx.load_matrices(area + moved(place(lane & 15, lane >> 4), step))

    @device
    def load_own(own: Any, area: int, lane: int) -> None:
        if is_resident:
            for step in range(steps):
                set4(own, step, own_fragment(area, step, lane))

    @device
    def dots(scores: Any, own: Any, area: int, rows: int, lane: int) -> None:
        """scores = own · rowsᵀ, for `width` rows in shared memory."""
        clear(scores)
        for step in range(steps):
            a = get4(own, step) if is_resident else own_fragment(area, step, lane)
            at = rows + moved(place(8 * (lane >> 4) + (lane & 7), lane >> 3 & 1), step)
            for pair in range(width // 16):
                add_products(scores, 2 * pair, a, ptx.load_matrices(at + 16 * pitch * pair))

    @device
    def add_weighted(sums: Any, weights: Any, rows: int, lane: int) -> None:
        """sums += weights · rows. The weights are cast to bf16."""
        for step in range(width // 16):
            u = get4(weights, 2 * step)
            w = get4(weights, 2 * step + 1)
            a = (
                ptx.pack_bf16(u[0], u[1]),
                ptx.pack_bf16(u[2], u[3]),
                ptx.pack_bf16(w[0], w[1]),
                ptx.pack_bf16(w[2], w[3]),
            )
            for pair in range(summed_chunks // 2):
                at = rows + moved(place(lane & 15, lane >> 4), pair) + 16 * pitch * step
                add_products(sums, 2 * pair, a, ptx.load_transposed(at))

    @device
    def store_rows(
        matrix: OutMatrix, left: int, size: int, first: int, sums: Any, factor: Any, area: int, lane: int
    ) -> None:
        """Stores `size` columns through the warp's shared memory, so that a lane has 16 bytes at a time."""
        ptx.sync_warp()
        for i in range(summed_chunks):
            at = area + place(lane >> 2, i) + 4 * (lane & 3)
            ptx.store_shared_word(at, ptx.pack_bf16(sums[i, 0] * factor, sums[i, 1] * factor))
            ptx.store_shared_word(at + 8 * pitch, ptx.pack_bf16(sums[i, 2] * factor, sums[i, 3] * factor))
        ptx.sync_warp()
        for turn in range(summed_chunks // 2):
            row = turn * (32 // summed_chunks) + lane // summed_chunks
            chunk = lane % summed_chunks
            words = ptx.load_shared_words(area + place(row, chunk))
            if (int32(first + row) < matrix.rows) & (8 * chunk < size):
                ptx.store_words(row_address(matrix, first + row) + 2 * (left + 8 * chunk), words)

    return namespace(
        source_of=source_of,
        copy_streamed=copy_streamed,
        copy_own=copy_own,
        load_own=load_own,
        dots=dots,
        add_weighted=add_weighted,
        store_rows=store_rows,
        OWN=(steps, 4),
        SCORES=(width // 8, 4),
        SUMS=(summed_chunks, 4),
    )
