"""The float32 GEMM, for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

Where the result has too few tiles to keep the card busy, the depth is split too. Each part goes to its own
copy of the result in scratch space, and a second kernel adds them up in a fixed order.
"""

import math
from dataclasses import dataclass
from typing import Any

from nbllm.backends.cuda.compiler import THREADS, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.tile import PANEL, Form, make_product
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Bytes, In, Ints, Out
from nbllm.dtypes import DType, Shape
from nbllm.runtime.backend import InTurn, Launch

#: A shorter part would not repay its trip through memory. A multiple of every tile's depth.
SHORTEST_PART = 128


@dataclass(frozen=True)
class Product:
    """c = a · b, plus any addend. A transposed operand is stored the other way."""

    c: CardArray
    a: CardArray
    b: CardArray
    #: The stored type of b.
    dtype: DType = DType.F32
    transpose_a: bool = False
    transpose_b: bool = False
    addend: CardArray | None = None
    #: If given, only the first live[0] − skipped stored rows of `a` count.
    live: CardArray | None = None
    skipped: int = 0

    @property
    def form(self) -> Form:
        return self.transpose_a, self.transpose_b

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.c.shape[0], self.c.shape[1], self.a.shape[not self.transpose_a]

    def counted(self, parts: int, depth: int) -> tuple[CardArray, int, int]:
        """A kernel's `live`, `skipped` and `part`, which is a multiple of its tile's depth."""
        return self.live or self.c.nothing(), self.skipped, -(-self.sizes[2] // (depth * parts)) * depth


def form_name(form: Form) -> str:
    return "".join("_" + "nt"[transposed] for transposed in form)


def _make_kernel(panels: int, form: Form | None) -> kernel:
    product = make_product(panels, form)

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
        height, z = a.shape[1] // 4 if transpose_a else a.shape[0], int(cuda.blockIdx.z)
        m, k = (height, rows) if transpose_a else (rows, a.shape[1] // 4)
        steps = z * part, min(k, (z + 1) * part)
        product(
            c[z * height : (z + 1) * height], addend, a, b, m, steps, dtype, transpose_a, transpose_b, add
        )

    variant = f"_{panels * PANEL}" + (form_name(form) if form else "")
    # The large tile that decodes every type needs more than half of a multiprocessor's registers.
    return kernel(matmul, blocks=1 if (panels, form) == (2, None) else 2, variant=variant)


FORMS = (False, True), (False, False), (True, False)
#: By a tile's panels across, and the form if the operands are plain.
TILES = {(panels, form): _make_kernel(panels, form) for panels in (1, 2) for form in (None, *FORMS)}


@kernel
def sum_parts(c: Out, addend: In, parts: In, add: bool) -> None:
    """The grid is (rows, runs of columns)."""
    i, j = cuda.blockIdx.x, cuda.blockIdx.y * THREADS + cuda.threadIdx.x
    if j < c.shape[1]:
        total = ZERO
        for row in range(i, len(parts), len(c)):
            total += parts[row, j]
        c[i, j] = total + addend[i, j] if add else total


def bind_sum(c: CardArray, parts: CardArray, addend: CardArray | None = None) -> Launch:
    return sum_parts.bind((c.rows, -(-c.shape[1] // THREADS)), c, addend or c, parts, addend is not None)


def count_parts(tiles: int, k: int, multiprocessors: int) -> int:
    return max(1, min(2 * multiprocessors // tiles, k // SHORTEST_PART))


def stacked_shape(m: int, n: int, parts: int) -> Shape:
    return (parts * m, -(-n // 4) * 4) if parts > 1 else (1, 4)


def bind_in_parts(
    multiply: kernel, side: int, parts: int, product: Product, scratch: CardArray, arguments: tuple[Any, ...]
) -> Launch:
    """`arguments` are those of the kernel between its `addend` and its `add`."""
    c, addend, (m, n) = product.c, product.addend, product.c.shape
    grid = -(-n // side), -(-m // side), parts
    if parts == 1:
        return multiply.bind(grid, c, addend or c, *arguments, addend is not None)
    stacked = scratch.reshape(stacked_shape(m, n, parts))[:, :n]
    return InTurn([multiply.bind(grid, stacked, stacked, *arguments, False), bind_sum(c, stacked, addend)])


def _tiling(m: int, n: int, k: int, multiprocessors: int) -> tuple[int, int]:
    """A tile's panels across, and the number of parts."""
    for panels in (2, 1):
        tiles = -(-m // (panels * PANEL)) * -(-n // (panels * PANEL))
        parts = count_parts(tiles, k, multiprocessors)
        if min(m, n) > PANEL and tiles * parts >= 0.9 * multiprocessors:
            break
    return panels, parts


def scratch_size(m: int, n: int, k: int, multiprocessors: int) -> int:
    return math.prod(stacked_shape(m, n, _tiling(m, n, k, multiprocessors)[1]))


def is_plain(matrix: CardArray) -> bool:
    return not (matrix.address | matrix.stride | matrix.as_bytes().shape[1]) % 16


def bind(product: Product, scratch: CardArray) -> Launch:
    a, b, c = product.a, product.b, product.c
    panels, parts = _tiling(*product.sizes, c.card.multiprocessors)
    plain = product.dtype is DType.F32 and all(map(is_plain, (a, b, c, product.addend or c)))
    multiply = TILES[panels, product.form if plain else None]
    arguments = a.as_bytes(), b.as_bytes(), *product.counted(parts, 16), int(product.dtype), *product.form
    return bind_in_parts(multiply, panels * PANEL, parts, product, scratch, arguments)
