"""The product for a single token. Each weight is used once, so it is read where it lies and never packed."""

from collections.abc import Sequence

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import kernel
from nbllm.backends.cpu.partition import share
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import load, splat, sum_lanes
from nbllm.backends.cpu.weights import read_block
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, DType
from nbllm.runtime.backend import Launch

#: Rows that are read side by side, which keeps several streams from memory going.
STREAMS = 4


@kernel
def matvec(y: Out, addend: In, x: In, weight: Bytes, dtype: int, add: bool, staging: Scratch) -> None:
    """y (1, N) = x (1, C) · weight (N, C)ᵀ, plus addend if `add`."""
    workers, _, depth = staging.shape
    for index in prange(workers):
        worker = np.int64(index)
        top, bottom = share(len(weight), STREAMS, worker, workers)
        for i in range(top, bottom, STREAMS):
            rows = weight[i : i + STREAMS]
            last = len(rows) - 1  # at the edge it stands in for the missing rows
            a = b = c = d = splat(0.0)
            for p in range(0, x.shape[1], depth):
                block = read_block(staging[worker], rows, dtype, p, min(depth, x.shape[1] - p))
                for j in range(0, block.shape[1], WIDTH):
                    value = load(x, 0, p + j)
                    a = a + value * load(block, 0, j)
                    b = b + value * load(block, min(1, last), j)
                    c = c + value * load(block, min(2, last), j)
                    d = d + value * load(block, last, j)
            totals = sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)
            for r in range(last + 1):
                y[0, i + r] = totals[r] + addend[0, i + r] if add else totals[r]


def bind_matvec(
    y: Array, x: Array, weight: Array, scratch: Sequence[Array], dtype: DType, addend: Array | None
) -> Launch:
    """`scratch` is the GEMM's."""
    operands = x, weight.view(np.uint8), int(dtype), addend is not None
    return matvec.bind(y, y if addend is None else addend, *operands, scratch[-1])
