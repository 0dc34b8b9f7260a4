"""The product for a token or a few, where a GEMM's tile would be almost empty. It is in float32.

A block takes some rows of the weight, and its threads share the columns. The grid is (rows, tokens).
"""

from typing import Any

from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import load_value, row_address, store_value
from nbllm.backends.cuda.arguments import Matrix, OutMatrix, int32, int64
from nbllm.backends.cuda.compiler import cooperative, device, hardware, kernel
from nbllm.backends.cuda.driver.card import TENSOR_CORES, WARP
from nbllm.backends.cuda.gemm.k_quants import Q4_K_BYTES, q4_k_factors, two_eights_reader
from nbllm.backends.cuda.gemm.product import Product
from nbllm.backends.cuda.gemm.sums import get4, set4
from nbllm.backends.cuda.reductions import ZERO, lanes_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import dot_sixteen
from nbllm.dtypes import DECODED_TYPES, DType
from nbllm.runtime.backend import Launch

#: The rows and the warps of a block, in the kernel for any type.
ROWS = 2
WARPS = 4
_read_floats = two_eights_reader(DType.F32)


@cooperative
def _finish(y: OutMatrix, addend: Matrix, totals: Any, parts: Any) -> None:
    """Adds up the threads' totals. `parts` is a shared array of (warps, rows)."""
    thread = cuda.threadIdx.x
    for row in range(len(totals)):
        total = lanes_sum(totals[row], WARP)
        if thread % WARP == 0:
            parts[thread // WARP, row] = total
    cuda.syncthreads()
    column = cuda.blockIdx.x * len(totals) + thread
    if thread < len(totals) and column < y.columns:
        total = load_value(addend, cuda.blockIdx.y, column) if addend.rows else ZERO
        for warp in range(len(parts)):
            total += parts[warp, thread]
        store_value(y, cuda.blockIdx.y, column, total)


def _make_kernel(dtype: DType) -> kernel:
    read_two_eights = two_eights_reader(dtype)

    @device
    def dot(weight: Matrix, row: int, column: int, xs: Any) -> Any:
        values = read_two_eights(row_address(weight, min(row, weight.rows - 1)), column, weight.columns)
        return dot_sixteen(values, xs)

    def matvec(y: OutMatrix, addend: Matrix, x: Matrix, weight: Matrix) -> None:
        totals = cuda.local.array(ROWS, float32)
        parts = cuda.shared.array((WARPS, ROWS), float32)
        top = cuda.blockIdx.x * ROWS
        totals[0] = totals[1] = ZERO
        first = 64 * (cuda.threadIdx.x >> 2) + 8 * (cuda.threadIdx.x & 3)
        for column in range(first, x.columns, 16 * WARP * WARPS):
            xs = _read_floats(row_address(x, cuda.blockIdx.y), column, x.columns)
            totals[0] += dot(weight, top, column, xs)
            totals[1] += dot(weight, top + 1, column, xs)
        _finish(y, addend, totals, parts)

    return kernel(matvec, WARP * WARPS, blocks=3, variant=f"_{dtype.name.lower()}")


_SCALES_OF_X = tuple(float32(2.0 ** (64 - shift)) for shift in (0, 4, 8, 12))
_UNDOING = float32(2.0**85)


def _make_q4_k_kernel(rows: int, warps: int) -> kernel:
    """Makes the kernel for Q4_K.

    A warp takes 1,024 columns at a time, and a lane 16 values of each of two runs. A code costs one `and` and
    one fma. Masked where it lies in its word, at bit s, it is the denormal float code × 2^(s − 149), which
    fma takes at full speed. x is multiplied by 2^(64 − s) to match, once for all rows. Nothing is rounded
    that float32 would not round. It needs |x| < 2⁶⁴, and denormals, so no fast-math.
    """
    loaded_shape = 2 * rows, 4
    parts_shape = warps, rows

    @device
    def read_x(xs: Any, start: int) -> Any:
        """Reads and scales a lane's values of x, and returns their sums over the two runs."""
        for i in range(8):
            set4(xs, i, ptx.read_floats(start + 128 * (i >> 2) + 16 * (i & 3)))
        low_sum = high_sum = ZERO
        for i in range(4):
            for j in range(4):
                low_sum += xs[i, j]
                high_sum += xs[4 + i, j]
                xs[i, j] *= _SCALES_OF_X[2 * (j & 1)]
                xs[4 + i, j] *= _SCALES_OF_X[2 * (j & 1) + 1]
        return low_sum, high_sum

    def matvec_q4_k(y: OutMatrix, addend: Matrix, x: Matrix, weight: Matrix) -> None:
        thread = int64(cuda.threadIdx.x) & (WARP * warps - 1)
        top = cuda.blockIdx.x * rows
        part = thread & 7
        blocks = int32(x.columns >> 8)
        x_row = row_address(x, cuda.blockIdx.y)
        loaded = cuda.local.array(loaded_shape, int32)
        xs = cuda.local.array((8, 4), float32)
        totals = cuda.local.array(rows, float32)
        for row in range(rows):
            totals[row] = ZERO
        block = int32(thread >> 3)
        while block < blocks:
            for row in range(rows):  # all the loads start before the first is used
                number = ptx.opaque(min(int32(top + row), int32(weight.rows - 1)) * blocks + block)
                start = weight.address + Q4_K_BYTES * int64(number)
                set4(loaded, 2 * row, ptx.read_words(start))
                set4(loaded, 2 * row + 1, ptx.read_words(start + 16 + 16 * part))
            low_sum, high_sum = read_x(xs, x_row + 4 * (256 * block + 64 * (part >> 1) + 16 * (part & 1)))
            for row in range(rows):
                low = high = ZERO
                for i in range(4):
                    for j in range(4):
                        word = (
                            ptx.shift_right(loaded[2 * row + 1, i], 16) if j >= 2 else loaded[2 * row + 1, i]
                        )
                        low = hardware.fma(ptx.as_float(word & 0x0F << 8 * (j & 1)), xs[i, j], low)
                        high = hardware.fma(ptx.as_float(word & 0xF0 << 8 * (j & 1)), xs[4 + i, j], high)
                scale, offset, next_scale, next_offset = q4_k_factors(get4(loaded, 2 * row), part >> 1)
                totals[row] += scale * (low * _UNDOING) - offset * low_sum
                totals[row] += next_scale * (high * _UNDOING) - next_offset * high_sum
            block = int32(block + 4 * warps)
        _finish(y, addend, totals, cuda.shared.array(parts_shape, float32))

    return kernel(matvec_q4_k, WARP * warps, 16 // warps, f"_{rows}x{warps}", TENSOR_CORES)


KERNELS = {dtype: _make_kernel(dtype) for dtype in DECODED_TYPES}
#: The kernels by a block's rows and warps: for small matrices, tall ones, and those with long rows.
Q4_K_KERNELS = {shape: _make_q4_k_kernel(*shape) for shape in ((4, 2), (8, 2), (8, 8))}
LARGE = 4096


def bind(product: Product) -> Launch:
    y = product.c
    x = product.a
    weight = product.b
    function = KERNELS[weight.dtype]
    rows = ROWS
    if weight.dtype is DType.Q4_K and x.is_aligned and y.card.has_tensor_cores:
        has_long_rows = x.columns > LARGE
        rows = 8 if has_long_rows or y.columns > LARGE else 4
        warps = 8 if has_long_rows else 2
        function = Q4_K_KERNELS[rows, warps]
    return function.bind((-(-y.columns // rows), y.rows), y, product.addend, x, weight)
