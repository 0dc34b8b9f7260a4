"""The product for a single token, where a tile of the GEMM would be almost empty."""

from nbllm.backends.cuda.compiler import kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import WARP, WARPS, ZERO, lanes_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import F32, read_float_quad, read_quad
from nbllm.backends.signatures import Bytes, In, Out
from nbllm.dtypes import DType
from nbllm.runtime.backend import Launch


@kernel
def matvec(y: Out, addend: In, x: Bytes, weight: Bytes, dtype: int, add: bool) -> None:
    """y (1, N) = x (1, C) · weight (N, C)ᵀ, plus addend if `add`. A warp takes each row of the weight."""
    row, lane = cuda.blockIdx.x * WARPS + cuda.threadIdx.x // WARP, cuda.threadIdx.x % WARP
    columns, total = x.shape[1] // 4, ZERO
    for j in range(4 * lane, columns, 4 * WARP):
        a, b = (
            read_float_quad(x, F32, 0, j, 1, columns),
            read_quad(weight, dtype, row, j, len(weight), columns),
        )
        total += a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]
    total = lanes_sum(total, WARP)
    if lane == 0 and row < len(weight):
        y[0, row] = total + addend[0, row] if add else total


def bind_matvec(
    y: CardArray, x: CardArray, weight: CardArray, dtype: DType, addend: CardArray | None
) -> Launch:
    operands = x.as_bytes(), weight.as_bytes(), int(dtype), addend is not None
    return matvec.bind((-(-weight.rows // WARPS),), y, addend or y, *operands)
