"""The float32 GEMM, for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

Where the result has too few tiles to keep the card busy, the depth is split too. Each part goes to its own
copy of the result in scratch space, and a second kernel adds them up in a fixed order.
"""

from nbllm.backends.cuda.compiler import THREADS, kernel
from nbllm.backends.cuda.driver.memory import CardArray, Workspace
from nbllm.backends.cuda.gemm.product import FORMS, Form, Product, form_name
from nbllm.backends.cuda.gemm.tile import PANEL, make_product
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Bytes, In, Ints, Out
from nbllm.dtypes import CODEBOOK_TYPES, DType
from nbllm.runtime.backend import Launch

#: A shorter part would not repay its trip through memory. A multiple of every tile's depth.
SHORTEST_PART = 128
_CODEBOOK = "_codebook"


def _make_kernel(panels: int, form: Form | None, has_codebook: bool = False) -> kernel:
    product = make_product(panels, form, has_codebook)

    def matmul(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        live: Ints,
        skipped: int,
        part: int,
        dtype: int,
        transpose_a: bool,
        transpose_b: bool,
        add: bool,
    ) -> None:
        """c stacks a result for each `part` steps of the depth, which is the grid's third axis."""
        rows = min(a.shape[0], live[0] - skipped) if len(live) else a.shape[0]
        height = a.shape[1] // 4 if transpose_a else a.shape[0]
        z = int(cuda.blockIdx.z)
        m, k = (height, rows) if transpose_a else (rows, a.shape[1] // 4)
        steps = z * part, min(k, (z + 1) * part)
        product(
            c[z * height : (z + 1) * height], addend, a, b, m, steps, dtype, transpose_a, transpose_b, add
        )

    variant = f"_{panels * PANEL}" + (form_name(form) if form else "") + _CODEBOOK * has_codebook
    # The large tile that decodes every type needs more than half of a multiprocessor's registers.
    return kernel(matmul, blocks=1 if (panels, form) == (2, None) else 2, variant=variant)


#: The kernels by a tile's panels across, and by the form if the operands are plain.
TILES = {(panels, form): _make_kernel(panels, form) for panels in (1, 2) for form in (None, *FORMS)}
_CODEBOOK_TILE = _make_kernel(1, None, has_codebook=True)


@kernel
def sum_parts(c: Out, addend: In, parts: In, add: bool) -> None:
    """Adds up the stacked parts of a product. The grid is (rows, runs of columns)."""
    i = cuda.blockIdx.x
    j = cuda.blockIdx.y * THREADS + cuda.threadIdx.x
    if j < c.shape[1]:
        total = ZERO
        for row in range(i, len(parts), len(c)):
            total += parts[row, j]
        c[i, j] = total + addend[i, j] if add else total


def bind_sum(c: CardArray, parts: CardArray, addend: CardArray | None = None) -> Launch:
    return sum_parts.bind((c.rows, -(-c.shape[1] // THREADS)), c, addend or c, parts, addend is not None)


def _make_expert_kernel(has_codebook: bool) -> kernel:
    product = make_product(1, None, has_codebook)

    def expert_matmul(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        bounds: Ints,
        dtype: int,
        transpose_a: bool,
        transpose_b: bool,
        add: bool,
    ) -> None:
        """Computes each expert's product, along the grid's third axis.

        Routes index `a`, and `b` if that is no weight, or else `c`.
        """
        expert = cuda.blockIdx.z
        weight_rows = (len(c) if transpose_a else len(b)) // cuda.gridDim.z
        routes = int(bounds[expert]), int(bounds[expert + 1])
        own = expert * weight_rows, (expert + 1) * weight_rows
        (top, bottom), (first, end) = (own, routes) if transpose_a else (routes, own)
        if cuda.blockIdx.y * PANEL < bottom - top:
            rows = a[routes[0] : routes[1]]
            m = bottom - top
            steps = 0, len(rows) if transpose_a else a.shape[1] // 4
            product(
                c[top:bottom],
                addend[top:bottom],
                rows,
                b[first:end],
                m,
                steps,
                dtype,
                transpose_a,
                transpose_b,
                add,
            )

    return kernel(expert_matmul, blocks=2, variant=_CODEBOOK * has_codebook)


_EXPERT_KERNELS = {has_codebook: _make_expert_kernel(has_codebook) for has_codebook in (False, True)}


def _bind_experts(product: Product, bounds: CardArray) -> Launch:
    c = product.c
    grid = -(-c.columns // PANEL), -(-product.longest // PANEL), bounds.columns - 1
    operands = c, product.addend or c, product.a.as_bytes(), product.b.as_bytes(), bounds
    return _EXPERT_KERNELS[product.b.dtype in CODEBOOK_TYPES].bind(
        grid, *operands, int(product.b.dtype), *product.form, product.addend is not None
    )


def _tiling(m: int, n: int, k: int, multiprocessors: int, most_panels: int) -> tuple[int, int]:
    """Chooses a tile's panels across, and the number of parts."""
    for panels in range(most_panels, 0, -1):
        tiles = -(-m // (panels * PANEL)) * -(-n // (panels * PANEL))
        parts = max(1, min(2 * multiprocessors // tiles, k // SHORTEST_PART))
        if min(m, n) > PANEL and tiles * parts >= 0.9 * multiprocessors:
            break
    return panels, parts


def multiply(work: Workspace, product: Product) -> Launch:
    if product.bounds:
        return work.add(_bind_experts(product, product.bounds))
    a = product.a
    b = product.b
    c = product.c
    addend = product.addend
    m, n, k = product.sizes
    has_codebook = b.dtype in CODEBOOK_TYPES
    panels, parts = _tiling(m, n, k, work.card.multiprocessors, 1 if has_codebook else 2)
    is_plain = b.dtype is DType.F32 and all(each.is_chunked for each in (a, b, c, addend or c))
    function = _CODEBOOK_TILE if has_codebook else TILES[panels, product.form if is_plain else None]
    grid = -(-n // (panels * PANEL)), -(-m // (panels * PANEL)), parts
    part = -(-k // (16 * parts)) * 16
    counted = product.live or c.nothing(), product.skipped, part
    arguments = a.as_bytes(), b.as_bytes(), *counted, int(b.dtype), *product.form
    if parts == 1:
        return work.add(function.bind(grid, c, addend or c, *arguments, addend is not None))
    stacked = work.take(parts * m, n)
    return work.add(function.bind(grid, stacked, stacked, *arguments, False), bind_sum(c, stacked, addend))
