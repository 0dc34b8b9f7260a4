"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

A block of 16 × 16 threads computes a tile of one to four 64 × 64 panels, and each thread keeps 4 × 4 sums of
every panel in registers. Slices of A and B pass through two shared buffers, transposed and decoded on the way
in, so that the next slice is on its way from memory while this one is multiplied.
"""

from collections.abc import Callable

from numpy import float32

from nbllm.backends.cuda.compiler import cooperative, device, hardware, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import QUAD_ALIGNED, cuda
from nbllm.backends.cuda.weights import F32, Quad, read_quad
from nbllm.backends.signatures import Bytes, In, Ints, Out
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

PANEL = 64
DEPTH = 16  # so that a panel's slice is one quad for each thread


@device
def _fetch(stored: Bytes, dtype: int, along_depth: bool, first: int, size: int, p: int, depth: int) -> Quad:
    """This thread's quad of a panel's slice. It lies along the stored rows, so a warp's loads coalesce."""
    thread = cuda.threadIdx.x
    if along_depth:
        row, column, rows, columns = first + thread // 4, p + thread % 4 * 4, size, depth
    else:
        row, column, rows, columns = p + thread // 16, first + thread % 16 * 4, depth, size
    return read_quad(stored, dtype, row, column, rows, columns)


@device
def _stash(shared: Out, top: int, left: int, along_depth: bool, quad: Quad) -> None:
    """A shared slice has a row for each step of the depth."""
    thread = cuda.threadIdx.x
    if along_depth:
        for at in range(4):
            shared[top + thread % 4 * 4 + at, left + thread // 4] = quad[at]
    else:
        hardware.store_quad(shared, top + thread // 16, left + thread % 16 * 4, quad)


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
def _quad_of(sums: In, i: int, j: int) -> Quad:
    return sums[i, j], sums[i, j + 1], sums[i, j + 2], sums[i, j + 3]


@device
def _write(c: Out, addend: In, add: bool, row: int, column: int, quad: Quad) -> None:
    if row >= c.shape[0]:
        return
    aligned = hardware.is_aligned(c, row, column, 16) and hardware.is_aligned(addend, row, column, 16)
    if aligned and column + 4 <= c.shape[1]:
        if add:
            old = hardware.load_quad(addend, row, column)
            quad = (quad[0] + old[0], quad[1] + old[1], quad[2] + old[2], quad[3] + old[3])
        hardware.store_quad(c, row, column, quad)
        return
    for at in range(4):
        if column + at < c.shape[1]:
            c[row, column + at] = quad[at] + addend[row, column + at] if add else quad[at]


@device
def _write_panel(
    c: Out, addend: In, add: bool, row: int, column: int, sums: In, down: int, across: int
) -> None:
    """Written out, as a loop this large would not be unrolled, and the sums could then not be registers."""
    row, column, i, j = row + down * PANEL, column + across * PANEL, 4 * down, 4 * across
    _write(c, addend, add, row, column, _quad_of(sums, i, j))
    _write(c, addend, add, row + 1, column, _quad_of(sums, i + 1, j))
    _write(c, addend, add, row + 2, column, _quad_of(sums, i + 2, j))
    _write(c, addend, add, row + 3, column, _quad_of(sums, i + 3, j))


def make_product(down: int, across: int) -> Callable[..., None]:
    """A block's work on its tile of `down` × `across` panels."""
    # Four more columns keep the transposing stores out of each other's banks.
    a_shape, b_shape = (2 * DEPTH, down * PANEL + 4), (2 * DEPTH, across * PANEL + 4)
    sums_shape = (4 * down, 4 * across)

    @cooperative
    def product(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        rows: int,
        dtype: int,
        transpose_a: bool,
        transpose_b: bool,
        add: bool,
    ) -> None:
        """c (m, n) = a (m, k) · b (k, n), plus addend if `add`. A transposed operand is stored the other way.

        Only the first `rows` stored rows of `a` count.
        """
        a_shared = cuda.shared.array(a_shape, float32, alignment=QUAD_ALIGNED)
        b_shared = cuda.shared.array(b_shape, float32, alignment=QUAD_ALIGNED)
        sums = cuda.local.array(sums_shape, float32)
        for i in range(4 * down):
            for j in range(4 * across):
                sums[i, j] = ZERO
        top, left = cuda.blockIdx.y * down * PANEL, cuda.blockIdx.x * across * PANEL
        y, x = cuda.threadIdx.x // 16 * 4, cuda.threadIdx.x % 16 * 4
        m, k = (c.shape[0], rows) if transpose_a else (rows, a.shape[1] // 4 if top < rows else 0)
        n = c.shape[1]
        has_work = top + y < m and left + x < n

        half = 0
        for p in range(0, k + DEPTH, DEPTH):  # slice p is fetched while slice p − DEPTH is multiplied
            a_first = a_last = _fetch(a, F32, not transpose_a, top, m, p, k)
            b_first = b_last = _fetch(b, dtype, transpose_b, left, n, p, k)
            if down == 2:
                a_last = _fetch(a, F32, not transpose_a, top + PANEL, m, p, k)
            if across == 2:
                b_last = _fetch(b, dtype, transpose_b, left + PANEL, n, p, k)
            if p > 0 and has_work:
                for step in range(half, half + DEPTH, 4):  # unrolled, so that loads run ahead of products
                    _add_outer_product(sums, a_shared, b_shared, step, y, x)
                    _add_outer_product(sums, a_shared, b_shared, step + 1, y, x)
                    _add_outer_product(sums, a_shared, b_shared, step + 2, y, x)
                    _add_outer_product(sums, a_shared, b_shared, step + 3, y, x)
            half = DEPTH - half
            _stash(a_shared, half, 0, not transpose_a, a_first)
            _stash(b_shared, half, 0, transpose_b, b_first)
            if down == 2:
                _stash(a_shared, half, PANEL, not transpose_a, a_last)
            if across == 2:
                _stash(b_shared, half, PANEL, transpose_b, b_last)
            cuda.syncthreads()

        _write_panel(c, addend, add, top + y, left + x, sums, 0, 0)
        if down == 2:
            _write_panel(c, addend, add, top + y, left + x, sums, 1, 0)
        if across == 2:
            _write_panel(c, addend, add, top + y, left + x, sums, 0, 1)
            _write_panel(c, addend, add, top + y, left + x, sums, 1, 1)

    return product


def _make_kernel(down: int, across: int) -> kernel:
    product = make_product(down, across)

    def matmul(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        live: Ints,
        skipped: int,
        dtype: int,
        transpose_a: bool,
        transpose_b: bool,
        add: bool,
    ) -> None:
        """If `live` has an element, only the first live[0] − skipped stored rows of `a` count."""
        rows = min(a.shape[0], live[0] - skipped) if len(live) else a.shape[0]
        product(c, addend, a, b, rows, dtype, transpose_a, transpose_b, add)

    return kernel(matmul, blocks=1 if across == 2 else 2, variant=f"_{down}x{across}")


#: From the most efficient tile to the one that gives the most blocks.
TILES = {panels: _make_kernel(*panels) for panels in [(2, 2), (2, 1), (1, 1)]}


def bind_matmul(
    c: CardArray,
    a: CardArray,
    b: CardArray,
    dtype: DType = DType.F32,
    transpose_a: bool = False,
    transpose_b: bool = False,
    addend: CardArray | None = None,
    live: CardArray | None = None,
    skipped: int = 0,
) -> Launch:
    m, n = c.shape
    for down, across in TILES:
        grid = (-(-n // (across * PANEL)), -(-m // (down * PANEL)))
        fills_tiles = m > (down - 1) * PANEL and n > (across - 1) * PANEL
        if fills_tiles and grid[0] * grid[1] >= 0.9 * c.card.multiprocessors:
            break
    operands = c, addend or c, a.as_bytes(), b.as_bytes(), live or c.nothing(), skipped
    return TILES[down, across].bind(grid, *operands, int(dtype), transpose_a, transpose_b, addend is not None)


@implements(ops.Linear, weight=1)
def _linear(node: Node, y: CardArray, x: CardArray, weight: CardArray, *rest: CardArray) -> Launch:
    addend = rest[0].broadcast(y.rows) if rest else None
    return bind_matmul(y, x, weight, node.inputs[1].dtype, transpose_b=True, addend=addend)


@implements(ops.LinearBackwardInput, weight=1)
def _linear_backward_input(node: Node, dx: CardArray, dy: CardArray, weight: CardArray) -> Launch:
    return bind_matmul(dx, dy, weight, node.inputs[1].dtype, addend=dx if node.accumulate else None)


@implements(ops.LinearBackwardWeight)
def _linear_backward_weight(node: Node, dweight: CardArray, dy: CardArray, x: CardArray) -> Launch:
    return bind_matmul(dweight, dy, x, transpose_a=True, addend=dweight if node.accumulate else None)
