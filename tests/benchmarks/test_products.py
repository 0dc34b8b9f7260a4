"""Each form of the GEMM beside PyTorch's and NumPy's, and its kernels beside each other.

pytest -s tests/benchmarks/test_products.py
"""

import functools
import itertools
import math
import statistics
import time

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import bind_gemm, matmul_scratch
from nbllm.backends.cpu.gemm.micro_kernels import MICRO_KERNELS
from nbllm.dtypes import DType, from_float32
from nbllm.runtime.backend import CPU
from nbllm.settings.writing import PRESETS
from tests.benchmarks.turns import alternate, ratios, spread
from tests.peers.tools import import_peer

TOKENS, ROUNDS, SECONDS = 512, 9, 0.1


def shapes(preset):
    size = PRESETS[preset]
    width, wide = size["width"], size["feed_forward"]
    return [(width, width), (width, width * size["kv_heads"] // size["heads"]), (width, wide), (wide, width)]


def filled(value, *shape):
    """It starts on a cache line, as nbllm's and PyTorch's tensors do and NumPy's need not."""
    array = CPU.allocate(4 * math.prod(shape)).view(np.float32).reshape(shape)
    array[:] = value
    return array


def timed(product, weights, operations):
    def speed():
        time.sleep(0.05)  # until the last library's threads have stopped spinning
        for _ in range(1 + int(4e9 / operations)):  # the threads take a while to spread over the cores
            product(next(weights))
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            product(next(weights))
            calls += 1
        return calls * operations / (time.perf_counter() - start) / 1e9

    return speed


@pytest.mark.parametrize("form", ["y", "dx", "dw"])
@pytest.mark.parametrize(("inputs", "outputs"), shapes("135m") + shapes("1b"))
def test_product(benchmark, inputs, outputs, form):
    torch, cpu = import_peer("torch"), CpuBackend()
    scratch = [filled(0, *shape) for shape in matmul_scratch(None, cpu.workers)]
    x, y, dw = filled(1, TOKENS, inputs), filled(1, TOKENS, outputs), filled(1, outputs, inputs)
    # As in a model, a weight has left the cache before it is used again.
    weights = itertools.cycle(filled(1 / inputs, 2**26 // dw.size, *dw.shape))

    def operands(w):
        return {"y": (x, w.T, y), "dx": (y, w, x), "dw": (y.T, x, dw)}[form]

    def ours(w):
        a, b, c = operands(w)
        cpu.run([bind_matmul(c, a, w if form == "y" else b, scratch, transpose_b=form == "y")])

    def pytorch(w):
        a, b, c = map(torch.from_numpy, operands(w))
        torch.mm(a, b, out=c)

    products = {"nbllm": ours, "PyTorch": pytorch, "NumPy": lambda w: np.matmul(*operands(w))}
    contestants = {name: timed(each, weights, 2 * TOKENS * dw.size) for name, each in products.items()}
    speeds = alternate(benchmark, contestants, ROUNDS)
    own = speeds.pop("nbllm")
    peer = max(speeds, key=lambda name: statistics.median(speeds[name]))
    ratio = spread(ratios(own, speeds[peer]), 2)
    print(f"\n{inputs} to {outputs}, {form}: {spread(own, 0)} GFLOP/s, {ratio}× {peer}")
    assert len(own) == ROUNDS


def random_weights(outputs, inputs, dtype):
    """Endless copies of one matrix, which together are larger than the caches."""
    stored = from_float32(np.random.default_rng(0).normal(size=(outputs, inputs)).astype(np.float32), dtype)
    return itertools.cycle(np.repeat(stored[None], 2**28 // stored.nbytes, axis=0))


def calls_a_second(cpu, bind, weights):
    def speed():
        launches = [bind(next(weights)) for _ in range(10)]
        start = time.perf_counter()
        cpu.run(launches)
        return len(launches) / (time.perf_counter() - start)

    return speed


@pytest.mark.parametrize("form", ["y", "dx"])
def test_micro_kernels(benchmark, form, inputs=576, outputs=1536):
    cpu, weights = CpuBackend(), random_weights(outputs, inputs, DType.Q8_0)
    scratch = [filled(0, *shape) for shape in matmul_scratch(None, cpu.workers)]
    x, y = filled(1, TOKENS, inputs), filled(1, TOKENS, outputs)
    c, a = (y, x) if form == "y" else (x, y)

    def bind(micro, weight):
        return bind_gemm(c, a, weight, scratch, DType.Q8_0, form == "y", None, micro)

    contestants = {
        name: calls_a_second(cpu, functools.partial(bind, micro), weights)
        for name, micro in MICRO_KERNELS.items()
        if micro.runs_here
    }
    speeds = alternate(benchmark, contestants, ROUNDS)
    for name, own in speeds.items():
        rates = [each * 2 * TOKENS * inputs * outputs / 1e9 for each in own]
        ratio = spread(ratios(own, speeds["float32"]), 2)
        print(f"\n{name}, {form}: {spread(rates, 0)} Gop/s, {ratio}× float32")
        assert len(own) == ROUNDS


@pytest.mark.parametrize("dtype", [DType.F32, DType.Q8_0], ids=lambda dtype: dtype.name)
def test_few_rows(benchmark, dtype, inputs=576, outputs=1536):
    cpu, weights = CpuBackend(), random_weights(outputs, inputs, dtype)
    scratch = [filled(0, *shape) for shape in matmul_scratch(None, cpu.workers)]
    x, y = filled(1, 32, inputs), filled(1, 32, outputs)

    def bind(rows, weight):
        return bind_matmul(y[:rows], x[:rows], weight, scratch, dtype, transpose_b=True)

    contestants = {
        rows: calls_a_second(cpu, functools.partial(bind, rows), weights) for rows in (1, 2, 4, 16, 32)
    }
    speeds = alternate(benchmark, contestants, ROUNDS)
    for rows, own in speeds.items():
        print(f"\n{rows} rows of {dtype.name}: {spread(ratios(speeds[1], own), 2)}× the time of one")
        assert len(own) == ROUNDS
