"""The GEMM of `--matmul bf16`.

Every tile of a row or column would read and round the same float32 values again, so those are rounded once,
into scratch space. Narrower weights are there to save memory, so each tile decodes its own.
"""

import math

from nbllm.backends.cuda import matmul
from nbllm.backends.cuda.card import TENSOR_CORES
from nbllm.backends.cuda.compiler import hardware, kernel
from nbllm.backends.cuda.matmul import Product, bind_in_parts, count_parts, form_name, stacked_shape
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import WARP, WARPS
from nbllm.backends.cuda.tensor_tile import DEPTH, SIDE, make_product
from nbllm.backends.cuda.tile import Form
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F32, read_float_quad
from nbllm.backends.signatures import Bytes, In, Ints, Out, OutBytes
from nbllm.dtypes import DType, Shape
from nbllm.runtime.backend import InTurn, Launch

#: The values of a row that one warp rounds.
RUN = 512


def _make_kernel(form: Form, decoding: bool) -> kernel:
    product, transpose_a = make_product(form, decoding), form[0]

    def matmul_bf16(
        c: Out,
        addend: In,
        a: Bytes,
        b: Bytes,
        live: Ints,
        skipped: int,
        part: int,
        dtype: int,
        columns: int,
        add: bool,
    ) -> None:
        """As `matmul`. Rows of `a` are padded, and `columns` is their true length."""
        rows = min(a.shape[0], live[0] - skipped) if len(live) else a.shape[0]
        height, z = columns if transpose_a else a.shape[0], int(cuda.blockIdx.z)
        m, k = (columns, rows) if transpose_a else (rows, columns)
        steps = z * part, min(k, (z + 1) * part)
        product(c[z * height : (z + 1) * height], addend, a, b, m, steps, dtype, add)

    variant = form_name(form) + "_decoding" * decoding
    return kernel(matmul_bf16, blocks=1 if decoding else 2, variant=variant, oldest=TENSOR_CORES)


#: By form, and whether B is decoded. Where A is transposed, B is always float32.
TILES = {
    (form, decoding): _make_kernel(form, decoding)
    for form in matmul.FORMS
    for decoding in (False, True)
    if not (form[0] and decoding)
}


def round_to_bf16(target: OutBytes, source: Bytes) -> None:
    """Pads each row with zeros. A warp takes a run of one row, and the grid is (rows / warps, runs)."""
    i, start = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP, cuda.blockIdx.y * RUN
    lane, end = cuda.threadIdx.x % WARP, min(start + RUN, target.shape[1] // 2)
    if i < len(target):
        for j in range(start + 4 * lane, end, 4 * WARP):
            quad = read_float_quad(source, F32, i, j, len(source), source.shape[1] // 4)
            hardware.store_bf16_quad(target, i, 2 * j, quad)


ROUND = kernel(round_to_bf16, oldest=TENSOR_CORES)


def suits(m: int, n: int, k: int) -> bool:
    """A thinner product, such as a LoRA factor's, is bound by memory, and rounding would only add a pass."""
    return min(m, n, k) >= DEPTH


def _parts(m: int, n: int, k: int, multiprocessors: int) -> int:
    return count_parts(-(-m // SIDE) * -(-n // SIDE), k, multiprocessors)


def _scratch_shapes(m: int, n: int, k: int, form: Form, dtype: DType, multiprocessors: int) -> list[Shape]:
    """In floats: the parts of the result, and each rounded operand in whole chunks."""
    operands = (k, m) if form[0] else (m, k), (n, k) if form[1] else (k, n)
    rounded = operands if dtype is DType.F32 else operands[:1]
    stacked = stacked_shape(m, n, _parts(m, n, k, multiprocessors))
    return [stacked, *((rows, -(-columns // 8) * 4) for rows, columns in rounded)]


def scratch_size(m: int, n: int, k: int, form: Form, dtype: DType, multiprocessors: int) -> int:
    return sum(map(math.prod, _scratch_shapes(m, n, k, form, dtype, multiprocessors)))


def bind(product: Product, scratch: CardArray) -> Launch:
    (m, n, k), multiprocessors = product.sizes, scratch.card.multiprocessors
    areas, rest = [], scratch.flat()
    for shape in _scratch_shapes(m, n, k, product.form, product.dtype, multiprocessors):
        areas.append(rest.reshape(shape))
        rest = rest[:, math.prod(shape) :]
    operands, launches = [product.a.as_bytes(), product.b.as_bytes()], []
    for at, area in enumerate(areas[1:]):
        grid = -(-area.rows // WARPS), -(-2 * area.shape[1] // RUN)
        launches.append(ROUND.bind(grid, area.as_bytes(), operands[at]))
        operands[at] = area.as_bytes()
    copied = product.dtype is DType.F32 or (product.dtype is DType.BF16 and matmul.is_plain(product.b))
    parts = _parts(m, n, k, multiprocessors)
    arguments = *operands, *product.counted(parts, DEPTH), int(product.dtype), product.a.shape[1]
    multiply = bind_in_parts(TILES[product.form, not copied], SIDE, parts, product, areas[0], arguments)
    return InTurn([*launches, multiply])
