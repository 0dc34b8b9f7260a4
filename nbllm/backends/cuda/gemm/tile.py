"""A block's share of a product: one square tile of the result, for every form and weight type.

A tile is one or four 64 × 64 panels, and each of the 256 threads keeps 4 × 4 sums of every panel in
registers. Slices of A and B pass through two shared buffers, transposed and decoded on the way in, so that
the next slice is on its way from memory while this one is multiplied.
"""

from collections.abc import Callable

from numpy import float32, int32

from nbllm.backends.cuda.compiler import THREADS, cooperative, device, hardware
from nbllm.backends.cuda.gemm.product import Form
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.cuda.weights import F32, Quad, read_codebook_quad, read_quad
from nbllm.backends.signatures import Bytes, In, Out

PANEL = 64


@device
def _place_in_panel(thread: int) -> tuple[int, int]:
    """A thread's row and column in a panel.

    Lanes go in Z order. Neighbours then read the same quads, which halves shared memory's work.
    """
    y = (thread >> 1 & 1) | (thread >> 2 & 2) | (thread >> 4 & 12)
    x = (thread & 1) | (thread >> 1 & 2) | (thread >> 2 & 12)
    return 4 * y, 4 * x


@device
def _place_in_slice(thread: int, along_depth: bool, side: int, depth: int) -> tuple[int, int]:
    """The step and the offset across the tile of a thread's quad. It lies along the stored rows."""
    if along_depth:
        return 4 * thread % depth, 4 * thread // depth
    return 4 * thread // side, 4 * thread % side


def _fetcher(read: Callable[..., Quad]) -> Callable[..., Quad]:
    @device
    def fetch(
        stored: Bytes, dtype: int, plain: bool, along_depth: bool, step: int, at: int, k: int, size: int
    ) -> Quad:
        """Reads a quad, which must begin within the matrix."""
        row, column = (at, step) if along_depth else (step, at)
        if plain:
            return hardware.load_quad(stored, row, 4 * column)
        return read(stored, dtype, row, column, row + 1, k if along_depth else size)

    return fetch


_fetch = _fetcher(read_quad)


@device
def _stash(shared: Out, along_depth: bool, step: int, at: int, quad: Quad) -> None:
    """Stores a quad in a shared slice, which has a row for each step of the depth."""
    if along_depth:
        for lane in range(4):
            hardware.store_float(shared, step + lane, at, quad[lane])
    else:
        hardware.store_quad(shared, step, at, quad)


@device
def _add_outer_product(sums: Out, a_shared: In, b_shared: In, step: int, y: int, x: int) -> None:
    for down in range(sums.shape[0] // 4):
        a = hardware.load_quad(a_shared, step, down * PANEL + y)
        for across in range(sums.shape[1] // 4):
            b = hardware.load_quad(b_shared, step, across * PANEL + x)
            for i in range(4):
                for j in range(4):
                    sums[4 * down + i, 4 * across + j] += a[i] * b[j]


@device
def clear(values: Out) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            values[i, j] = ZERO


@device
def quad_of(sums: In, i: int, j: int) -> Quad:
    return sums[i, j], sums[i, j + 1], sums[i, j + 2], sums[i, j + 3]


@device
def write_quad(c: Out, addend: In, add: bool, plain: bool, row: int, column: int, quad: Quad) -> None:
    if row >= c.shape[0] or column >= c.shape[1]:
        return
    aligned = hardware.is_aligned(c, row, column, 16) and hardware.is_aligned(addend, row, column, 16)
    if plain or (aligned and column + 4 <= c.shape[1]):
        if add:
            old = hardware.load_quad(addend, row, column)
            quad = (quad[0] + old[0], quad[1] + old[1], quad[2] + old[2], quad[3] + old[3])
        hardware.store_quad(c, row, column, quad)
        return
    for at in range(4):
        if column + at < c.shape[1]:
            one = hardware.load_float(addend, row, column + at) if add else ZERO
            hardware.store_float(c, row, column + at, quad[at] + one)


@device
def _write_panel(
    c: Out, addend: In, add: bool, plain: bool, row: int, column: int, sums: In, down: int, across: int
) -> None:
    """Stores a thread's 4 × 4 sums of one panel.

    A loop this large would not be unrolled, and the sums could then not be registers.
    """
    row = row + down * PANEL
    column = column + across * PANEL
    i = 4 * down
    j = 4 * across
    write_quad(c, addend, add, plain, row, column, quad_of(sums, i, j))
    write_quad(c, addend, add, plain, row + 1, column, quad_of(sums, i + 1, j))
    write_quad(c, addend, add, plain, row + 2, column, quad_of(sums, i + 2, j))
    write_quad(c, addend, add, plain, row + 3, column, quad_of(sums, i + 3, j))


def make_product(panels: int, form: Form | None = None, has_codebook: bool = False) -> Callable[..., None]:
    """Makes the device function that multiplies tiles of `panels` × `panels`.

    Given a `form`, it is faster but serves only that one, and only float32 in whole, aligned quads.
    """
    plain = form is not None
    a_is_transposed, b_is_transposed = form or (False, False)
    fetch_b = _fetcher(read_codebook_quad) if has_codebook else _fetch
    side = panels * PANEL
    depth = 4 * THREADS // side  # so that a slice is one quad for each thread
    # Four more columns keep the transposing stores out of each other's banks.
    shared_shape = 2 * depth, side + 4
    sums_shape = 4 * panels, 4 * panels

    @cooperative
    def product(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        m: int,
        steps: tuple[int, int],
        dtype: int,
        transpose_a: bool,
        transpose_b: bool,
        add: bool,
    ) -> None:
        """c = a · b over these steps of the depth, plus addend if `add`. Rows of the product past m are zero.

        A transposed operand is stored the other way.
        """
        a_shared = cuda.shared.array(shared_shape, float32, alignment=QUAD_ALIGNED)
        b_shared = cuda.shared.array(shared_shape, float32, alignment=QUAD_ALIGNED)
        sums = cuda.local.array(sums_shape, float32)
        clear(sums)
        if plain:
            transpose_a = a_is_transposed
            transpose_b = b_is_transposed
        thread = int(cuda.threadIdx.x) & 255
        top = cuda.blockIdx.y * side
        left = cuda.blockIdx.x * side
        y, x = _place_in_panel(thread)
        first, k = steps
        n = c.shape[1]
        a_step, a_at = _place_in_slice(thread, not transpose_a, side, depth)
        b_step, b_at = _place_in_slice(thread, transpose_b, side, depth)
        has_work = top + y < m and left + x < n

        # 32 bits, where they will do, keep the loop's bookkeeping in few registers.
        a_end = int32(k - a_step if top + a_at < m else 0)
        b_end = int32(k - b_step if left + b_at < n else 0)
        half = 0
        end = int32(k + depth if top < m else first)
        for p in range(int32(first), end, int32(depth)):  # slice p is fetched while the last is multiplied
            a_quad = b_quad = ZERO, ZERO, ZERO, ZERO
            if p < a_end:
                a_quad = _fetch(a, F32, plain, not transpose_a, p + a_step, top + a_at, k, m)
            if p < b_end:
                b_quad = fetch_b(b, dtype, plain, transpose_b, p + b_step, left + b_at, k, n)
            if p > int32(first) and has_work:
                for step in range(half, half + depth, 2):  # unrolled, so that loads run ahead of products
                    _add_outer_product(sums, a_shared, b_shared, step, y, x)
                    _add_outer_product(sums, a_shared, b_shared, step + 1, y, x)
            half ^= depth
            _stash(a_shared, not transpose_a, half + a_step, a_at, a_quad)
            _stash(b_shared, transpose_b, half + b_step, b_at, b_quad)
            cuda.syncthreads()

        _write_panel(c, addend, add, plain, top + y, left + x, sums, 0, 0)
        if panels == 2:
            _write_panel(c, addend, add, plain, top + y, left + x, sums, 1, 0)
            _write_panel(c, addend, add, plain, top + y, left + x, sums, 0, 1)
            _write_panel(c, addend, add, plain, top + y, left + x, sums, 1, 1)

    return product
