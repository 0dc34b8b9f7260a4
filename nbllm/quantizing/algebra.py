"""Products and triangular systems on the CPU's own kernels."""

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import bind_gemm, matmul_scratch
from nbllm.backends.cpu.gemm.micro_kernels import micro_kernel_for
from nbllm.backends.cpu.gemm.tile import LINE
from nbllm.backends.cpu.quantizing import PANEL_ROWS, bind_factoring
from nbllm.dtypes import Array, DType
from nbllm.runtime.backend import CPU
from nbllm.runtime.precision import Products

#: The columns of a factor that are made at a time, and the least rows of a symmetric product.
STRIP = 48
BAND = 192


def zeros(*shape: int) -> Array:
    """Gives zeros that start on a cache line."""
    return CPU.allocate(4 * int(np.prod(shape))).view(np.float32).reshape(shape)


def as_panels(matrix: Array) -> Array:
    """Lays out a matrix as the kernels take it. Rows of zeros fill the last panel."""
    panels = zeros(-(-len(matrix) // PANEL_ROWS), matrix.shape[1], PANEL_ROWS)
    for panel, start in zip(panels, range(0, len(matrix), PANEL_ROWS), strict=True):
        rows = matrix[start : start + PANEL_ROWS]
        panel[:, : len(rows)] = rows.T
    return panels


def as_rows(panels: Array, rows: int) -> Array:
    return np.ascontiguousarray(panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[:rows])


def transposed(matrix: Array) -> Array:
    """Copies a few rows at a time, which stay in the cache. NumPy's own copy is several times slower."""
    result = np.empty(matrix.shape[::-1], np.float32)
    for start in range(0, len(matrix), LINE):
        result[:, start : start + LINE] = matrix[start : start + LINE].T
    return result


class Algebra:
    def __init__(self, cpu: CpuBackend, statistics: Products = "f32") -> None:
        """`statistics` is the precision of the sums over many tokens, whose rounding errors average out."""
        self.cpu = cpu
        self._micro_kernel = micro_kernel_for(statistics)
        self._scratch = [zeros(*shape) for shape in matmul_scratch(None, cpu.workers)]

    def add_product(self, c: Array, a: Array, b: Array, transpose_b: bool = False) -> None:
        self.cpu.run([bind_matmul(c, a, b, self._scratch, transpose_b=transpose_b, addend=c)])

    def rough_linear(self, x: Array, weight: Array, dtype: DType) -> Array:
        y = np.empty((len(x), len(weight)), np.float32)
        self.cpu.run([bind_gemm(y, x, weight, self._scratch, dtype, True, None, self._micro_kernel)])
        return y

    def add_moments(self, sums: Array, y: Array, x: Array) -> None:
        """Adds yᵀ·x, where each has a row for each token."""
        self.cpu.run([bind_gemm(sums, y.T, x, self._scratch, DType.F32, False, sums, self._micro_kernel)])

    def add_second_moments(self, lower: Array, x: Array) -> None:
        """Adds xᵀ·x on and below the diagonal, which saves nearly half the work. `mirror` completes it."""
        band = max(BAND, len(lower) // 8)
        for start in range(0, len(lower), band):
            stop = start + band
            self.add_moments(lower[start:stop, :stop], x[:, start:stop], x[:, :stop])

    @staticmethod
    def mirror(lower: Array) -> None:
        for start in range(0, len(lower), BAND):
            lower[:start, start : start + BAND] = lower[start : start + BAND, :start].T
            square = lower[start : start + BAND, start : start + BAND]
            square[:] = np.tril(square) + np.tril(square, -1).T

    def factor(self, matrix: Array) -> None:
        """Replaces a positive definite matrix with Cholesky's lower triangular L, where matrix = L·Lᵀ."""
        for start in range(0, len(matrix), STRIP):
            stop = start + STRIP
            strip = matrix[start:, start:stop]
            if start:
                self.add_product(strip, matrix[start:, :start], -matrix[start:stop, :start], transpose_b=True)
            self.cpu.run([bind_factoring(strip)])
            matrix[start:stop, start:] = np.tril(matrix[start:stop, start:])
