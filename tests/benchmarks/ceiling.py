"""The most arithmetic that this machine can do: multiply-adds that touch no memory, on every thread."""

import timeit

import numba
import numpy as np

from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import load, store
from nbllm.host import default_threads

ROUNDS, VECTORS = 2_000_000, 6


@numba.njit(parallel=True)
def _spin(sums):
    for worker in numba.prange(len(sums)):
        own = sums[worker]
        a, b, c, d, e, f = (
            load(own, 0, 0),
            load(own, 1, 0),
            load(own, 2, 0),
            load(own, 3, 0),
            load(own, 4, 0),
            load(own, 5, 0),
        )
        for _ in range(ROUNDS):
            a, b, c = a * 0.5 + 1.0, b * 0.5 + 1.0, c * 0.5 + 1.0
            d, e, f = d * 0.5 + 1.0, e * 0.5 + 1.0, f * 0.5 + 1.0
        store(own, 0, 0, a + b + c + d + e + f)


def ceiling():
    """In operations a second."""
    sums = np.ones((default_threads(), VECTORS, WIDTH), np.float32)
    return 2 * ROUNDS * sums.size / min(timeit.repeat(lambda: _spin(sums), number=1, repeat=20))
