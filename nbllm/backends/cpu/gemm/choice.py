"""Chooses the kernel that suits a product's shape and precision."""

from collections.abc import Sequence

from nbllm.backends.cpu.gemm.matmul import Branch, bind_gemm
from nbllm.backends.cpu.gemm.matvec import MOST_TOKENS, bind_matvec
from nbllm.backends.cpu.gemm.micro_kernels import (
    FLOAT32,
    MicroKernel,
    micro_kernel_for,
)
from nbllm.backends.cpu.gemm.panels import KeptWeights
from nbllm.backends.cpu.gemm.thin import THIN, bind_few_columns, bind_few_rows
from nbllm.backends.cpu.stages import in_turn
from nbllm.dtypes import BLOCK_TYPES, Array, DType, Shape
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products


def micro_kernel_of(sides: Shape, dtype: DType, products: Products) -> MicroKernel:
    """The micro-kernel for a product with those sides.

    int8 is for quantized weights only, and a thin product would gain nothing from a lower precision.
    """
    is_exact = min(sides) <= THIN or (products == "int8" and dtype not in BLOCK_TYPES)
    return FLOAT32 if is_exact else micro_kernel_for(products)


def rounding_kernel(rows: int, weight: Shape, dtype: DType, products: Products) -> MicroKernel | None:
    """The int8 or bf16 micro-kernel that takes a weight's product with so many rows, if one does."""
    micro = micro_kernel_of(weight, dtype, products)
    too_few_rows = MOST_TOKENS if micro.products == "int8" else THIN
    return micro if micro is not FLOAT32 and rows > too_few_rows else None


def _bind_thin(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType,
    transpose_b: bool,
    addend: Array | None,
    products: Products,
) -> Launch | None:
    """Binds a kernel for few rows or columns, if one suits the product."""
    m, n = c.shape
    if m <= MOST_TOKENS and transpose_b and a.strides[1] == 4:
        return bind_matvec(c, a, b, scratch, dtype, addend, products)
    if a.shape[1] * THIN > scratch[1].size:
        return None
    if n <= THIN and n < m and dtype is DType.F32:
        return bind_few_columns(c, a, b.T if transpose_b else b, scratch, addend)
    if m <= THIN and (transpose_b or dtype is not DType.F32):  # otherwise packing B is a cheap copy
        return bind_few_rows(c, a, b, scratch, dtype, transpose_b, addend)
    return None


def bind_matmul(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType = DType.F32,
    transpose_b: bool = False,
    addend: Array | None = None,
    products: Products = "f32",
    kept: KeptWeights | None = None,
    branch: Branch | None = None,
) -> Launch:
    """c = a · B + addend + branch, by the kernel that suits its shape. `b` holds B or its transpose.

    `products` allows a lower precision. Weights that never change may be `kept` as they are packed for it.
    """
    operands = c, a, b, scratch, dtype, transpose_b, addend
    if micro := rounding_kernel(len(a), (a.shape[1], c.shape[1]), dtype, products):
        return bind_gemm(*operands, micro, kept, branch)
    launch = _bind_thin(c, a, b, scratch, dtype, transpose_b, c if branch else addend, products)
    if launch is None:
        return bind_gemm(*operands, FLOAT32, None, branch)
    if branch is None:
        return launch
    first = bind_matmul(c, branch.thin, branch.factor, scratch, branch.dtype, transpose_b, addend)
    return in_turn([first, launch])
