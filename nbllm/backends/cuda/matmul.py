"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type.

Where the result has too few tiles to keep the card busy, the depth is split too. Each part goes to its own
copy of the result in scratch space, and a second kernel adds them up in a fixed order.
"""

from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.matvec import bind_matvec
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.tile import PANEL, Form, make_product
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Bytes, In, Ints, Out
from nbllm.dtypes import DType, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch, in_turn

#: A shorter part would not repay its trip through memory. A multiple of every tile's depth.
SHORTEST_PART = 128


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
        """c stacks a result for each `part` steps of the depth, which is the grid's third axis.

        If `live` has an element, only the first live[0] − skipped stored rows of `a` count.
        """
        rows = min(a.shape[0], live[0] - skipped) if len(live) else a.shape[0]
        height, z = a.shape[1] // 4 if transpose_a else a.shape[0], int(cuda.blockIdx.z)
        m, k = (height, rows) if transpose_a else (rows, a.shape[1] // 4)
        steps = z * part, min(k, (z + 1) * part)
        product(
            c[z * height : (z + 1) * height], addend, a, b, m, steps, dtype, transpose_a, transpose_b, add
        )

    variant = f"_{panels * PANEL}" + "".join("_" + "nt"[transposed] for transposed in form or ())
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


def _tiling(m: int, n: int, k: int, multiprocessors: int) -> tuple[int, int]:
    """A tile's panels across, and the number of parts."""
    for panels in (2, 1):
        tiles = -(-m // (panels * PANEL)) * -(-n // (panels * PANEL))
        parts = max(1, min(2 * multiprocessors // tiles, k // SHORTEST_PART))
        if min(m, n) > PANEL and tiles * parts >= 0.9 * multiprocessors:
            break
    return panels, parts


def parts_shape(m: int, n: int, k: int, multiprocessors: int) -> Shape:
    """The scratch space of one product."""
    parts = _tiling(m, n, k, multiprocessors)[1]
    return (parts * m, -(-n // 4) * 4) if parts > 1 else (1, 4)


def _is_plain(matrix: CardArray) -> bool:
    return not (matrix.address | matrix.stride | matrix.as_bytes().shape[1]) % 16


def bind_matmul(
    c: CardArray,
    a: CardArray,
    b: CardArray,
    scratch: CardArray,
    dtype: DType = DType.F32,
    transpose_a: bool = False,
    transpose_b: bool = False,
    addend: CardArray | None = None,
    live: CardArray | None = None,
    skipped: int = 0,
) -> Launch:
    (m, n), k = c.shape, a.shape[not transpose_a]
    panels, parts = _tiling(m, n, k, c.card.multiprocessors)
    plain = dtype is DType.F32 and all(map(_is_plain, (a, b, c, addend or c)))
    form = transpose_a, transpose_b
    multiply = TILES[panels, form if plain else None]
    grid, part = (-(-n // (panels * PANEL)), -(-m // (panels * PANEL)), parts), -(-k // (16 * parts)) * 16
    operands = a.as_bytes(), b.as_bytes(), live or c.nothing(), skipped, part, int(dtype), *form
    if parts == 1:
        return multiply.bind(grid, c, addend or c, *operands, addend is not None)
    stacked = scratch.reshape(parts_shape(m, n, k, c.card.multiprocessors))[:, :n]
    return in_turn([multiply.bind(grid, stacked, stacked, *operands, False), bind_sum(c, stacked, addend)])


def _scratch(node: Node, multiprocessors: int) -> list[Shape]:
    (m, n), a = node.outputs[0].shape, node.inputs[0]
    return [parts_shape(m, n, a.shape[not isinstance(node.op, ops.LinearBackwardWeight)], multiprocessors)]


@implements(ops.Linear, _scratch, weight=1)
def _linear(node: Node, y: CardArray, x: CardArray, weight: CardArray, *rest: CardArray) -> Launch:
    addend = rest[0].broadcast(y.rows) if node.inputs[2:] else None
    if y.rows == 1:
        return bind_matvec(y, x, weight, node.inputs[1].dtype, addend)
    return bind_matmul(y, x, weight, rest[-1], node.inputs[1].dtype, transpose_b=True, addend=addend)


@implements(ops.LinearBackwardInput, _scratch, weight=1)
def _linear_backward_input(
    node: Node, dx: CardArray, dy: CardArray, weight: CardArray, scratch: CardArray
) -> Launch:
    return bind_matmul(dx, dy, weight, scratch, node.inputs[1].dtype, addend=dx if node.accumulate else None)


@implements(ops.LinearBackwardWeight, _scratch)
def _linear_backward_weight(
    node: Node, dweight: CardArray, dy: CardArray, x: CardArray, scratch: CardArray
) -> Launch:
    return bind_matmul(dweight, dy, x, scratch, transpose_a=True, addend=dweight if node.accumulate else None)
