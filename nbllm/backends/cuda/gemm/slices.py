"""How a slice of A or B gets to shared memory, and from there to mma.sync's registers.

A slice lies as it is stored, whether its rows run along the depth or not, and ldmatrix transposes where
needed.
"""

from typing import Any

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import row_address
from nbllm.backends.cuda.arguments import Matrix
from nbllm.backends.cuda.casts import int32, int64
from nbllm.backends.cuda.compiler import device, namespace


def make_slices(along: bool, side: int, depth: int, threads: int, is_b: bool) -> Any:
    """For slices of `side` × `depth`. Below, `start` is the tile's first row of A or column of B."""
    rows = side if along else depth
    chunks = (depth if along else side) // 8
    pitch = 16 * chunks
    rows_a_turn = threads // chunks
    turns = rows // rows_a_turn

    @device
    def place(row: int, chunk: int) -> int:
        """The xor puts the same chunk of eight neighbouring rows in eight different groups of banks."""
        return pitch * row + 16 * (chunk ^ (row >> 1 & 3 if chunks == 4 else row & 7))

    @device
    def target(thread: int, turn: int) -> Any:
        """It is written so that most turns differ only by an immediate offset."""
        ahead = turn * rows_a_turn
        return ptx.opaque(place(thread // chunks + (ahead & 7), thread % chunks)) + pitch * (ahead & ~7)

    @device
    def find_sources(sources: Any, matrix: Matrix, start: int, thread: int) -> None:
        """This thread's chunks of the first slice, counted from the start of the matrix and clamped to it."""
        for turn in range(turns):
            row = thread // chunks + turn * rows_a_turn
            chunk = thread % chunks
            if along:
                row = min(start + row, matrix.rows - 1)
            else:
                chunk = min((start >> 3) + chunk, (matrix.columns - 1) >> 3)
            sources[turn] = ptx.opaque(row * (matrix.pitch >> 4) + chunk)

    @device
    def copy(
        stage: int, matrix: Matrix, sources: Any, at: int, thread: int, wanted: bool, share: Any
    ) -> None:
        """Starts a `share`, as (number, out of so many), of the copy of the whole slice at depth `at`."""
        first = matrix.address + int64(at) * (2 if along else matrix.pitch)
        for turn in range(turns):
            if turn * share[1] // turns == share[0]:
                ptx.copy_chunk_if(stage + target(thread, turn), first, sources[turn], wanted)

    @device
    def copy_tested(stage: int, matrix: Matrix, start: int, at: int, k: int, thread: int) -> None:
        """Starts the copy of any slice, with zeros past the edges."""
        top, left = (int32(start), int32(at)) if along else (int32(at), int32(start))
        height, width = (matrix.rows, int32(k)) if along else (int32(k), matrix.columns)
        column = int32(left + 8 * (thread % chunks))
        for turn in range(turns):
            row = int32(top + thread // chunks + turn * rows_a_turn)
            inside = (row < height) & (column < width)
            source = row_address(matrix, row) + 2 * column if inside else matrix.address
            size = min(int32(16), int32(2 * (width - column))) if inside else int32(0)
            ptx.copy_padded_chunk(stage + target(thread, turn), source, size)

    @device
    def fragment(stage: int, first: int, block: int, step: int, lane: int) -> Any:
        """The 16 × 16 block number `block` from the warp's `first` row or column on, at depth 16 × step.

        mma wants A's four registers across first, and B's depth first. Any other order costs moves.
        """
        across = lane >> 4 if is_b else lane >> 3 & 1
        deep = lane >> 3 & 1 if is_b else lane >> 4
        if along:
            own = ptx.opaque(place(first + 8 * across + (lane & 7), deep) ^ 32 * step)
            return ptx.load_matrices(stage + own + 16 * pitch * block)
        own = ptx.opaque(place(8 * deep + (lane & 7), (first >> 3) + across) ^ 32 * block)
        return ptx.load_transposed(stage + own + 16 * pitch * step)

    return namespace(
        TURNS=turns, find_sources=find_sources, copy=copy, copy_tested=copy_tested, fragment=fragment
    )
