"""The results that a micro-kernel should give, in float64 NumPy.

It needs no pytest, so that it also runs under QEMU. As a program, it checks the micro-kernels that its
arguments name.
"""

import platform
import sys

import numpy as np

from nbllm.backends.cpu.compiler import address_of
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import bind_gemm, matmul_scratch
from nbllm.backends.cpu.gemm.matvec import int8_dot, matvec, quantize_tokens
from nbllm.backends.cpu.gemm.matvec_codes import LAYOUTS
from nbllm.backends.cpu.gemm.micro_kernels import MICRO_KERNELS, dot_instruction
from nbllm.backends.cpu.team import team_of
from nbllm.dtypes import DType, from_float32, to_float32
from nbllm.formats.stored_tensor import StoredTensor

TOLERANCE = 1e-5
#: For each int8 format, the values that share a scale and the largest code.
CODES = {"unsigned": (192, 127), "signed": (192, 127), "small": (64, 90)}
#: Rows, depth, columns and B's type. They leave parts of tiles, groups, panels and blocks over.
SHAPES = [
    (1, 33, 1, DType.F32),
    (7, 96, 160, DType.Q5_1),
    (50, 1184, 288, DType.Q8_0),
    (13, 601, 131, DType.BF16),
    (1040, 64, 32, DType.Q4_0),
]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def hadamard(x):
    """Transforms every 64 columns, in float32 and in the kernels' order, so both round the same numbers."""
    for span in (1, 2, 4, 8, 16, 32):
        pairs = x.reshape(-1, 2, span)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1).reshape(x.shape)
    return x


def to_int8(x, group, largest):
    """Mixes and quantizes the rows of x."""
    mixed = hadamard(np.pad(x, [(0, 0), (0, -x.shape[1] % group)])).reshape(len(x), -1, group)
    peak = abs(mixed).max(axis=-1, keepdims=True)
    codes = np.rint(np.float64(mixed) * (np.float32(largest) / (peak + np.float32(1e-35))))
    return (codes * peak / largest / 8).reshape(len(x), -1)


def in_fours(x, dtype, instruction):
    """Quantizes x as the product for few tokens does."""
    largest = 63 if dtype is DType.Q8_0 and instruction.name.startswith("vpmaddubsw") else 127
    fours = x.reshape(-1, 4)
    peak = abs(fours).max(axis=1, keepdims=True)
    codes = np.rint(np.float64(fours) * (np.float32(largest) / (peak + np.float32(1e-35))))
    return (codes * peak / largest).reshape(x.shape)


def to_bf16_stochastically(x):
    """The value's own bits, hashed, say whether it goes up."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    chance = bits * np.uint32(0x9E3779B1) >> 16
    return (bits + chance & np.uint32(0xFFFF0000)).view(np.float32)


def rounded(micro, x, is_b=False):
    if micro.products == "int8":
        return to_int8(x, *CODES[micro.form.name])
    if micro.products == "bf16" and is_b:
        x = to_bf16_stochastically(x)
    elif micro.products == "bf16":
        x = to_float32(from_float32(np.ascontiguousarray(x), DType.BF16), DType.BF16)
    return np.float64(x)


def expected_product(micro, a, b):
    return rounded(micro, a) @ rounded(micro, b.T, is_b=True).T


def poisoned_scratch(workers):
    return [np.full(shape, np.nan, np.float32) for shape in matmul_scratch(None, workers)]


def product(micro, a, stored, dtype=DType.F32, transpose_b=False, addend=None, workers=3):
    """Runs a product, and checks that nothing around the result is written."""
    columns = len(stored) if transpose_b else to_float32(stored[:1], dtype).shape[1]
    fenced = np.full((len(a) + 8, columns + 70), 7, np.float32)
    c = fenced[1 : 1 + len(a), 3 : 3 + columns]
    team_of(workers).run(
        [bind_gemm(c, a, stored, poisoned_scratch(workers), dtype, transpose_b, addend, micro)]
    )
    result = c.copy()
    c[:] = 7
    assert (fenced == 7).all()
    return result


def assert_close(actual, expected):
    assert abs(actual - expected).max() <= TOLERANCE * abs(expected).max()


def check_every_form(micro):
    for m, k, n, dtype in SHAPES:
        a = normal(m, k)
        addend = normal(m, n)
        a[0, :20] = 0
        stored = from_float32(normal(n, k), dtype)
        y = product(micro, a, stored, dtype, transpose_b=True, addend=addend)
        assert_close(y, expected_product(micro, a, to_float32(stored, dtype).T) + addend)
        stored = from_float32(normal(k, n), dtype)
        for given in a, np.asfortranarray(a):
            dx = product(micro, given, stored, dtype)
            assert_close(dx, expected_product(micro, a, to_float32(stored, dtype)))


def check_the_largest_codes(micro):
    """A lone value is mixed into 64 of one size, so every code is at its limit."""
    a = np.zeros((2, 192), np.float32)
    b = np.zeros((192, 2), np.float32)
    a[0, ::64] = 1
    a[1, ::64] = -1
    b[::64, 0] = 1
    b[::64, 1] = -1
    assert_close(product(micro, a, b), np.float64([[3, -3], [-3, 3]]))


def check_codes_of_few_tokens(instruction, dtypes=LAYOUTS):
    """The first row of x and of the weight have every code at its limit."""
    x = normal(2, 512)
    x[0] = 1
    y = np.zeros((2, 21), np.float32)
    for dtype in dtypes:
        stored = (
            StoredTensor.of(np.vstack([np.ones((1, 512), np.float32), normal(20, 512)])).as_type(dtype).load()
        )
        quantize, dot = map(address_of, int8_dot(dtype, instruction))
        codes = np.full(x.shape, np.nan, np.float32)
        quantize_tokens.bind(codes, x, quantize)()
        matvec.bind(y, y, False, codes, stored, int(dtype), dot, poisoned_scratch(1)[-1])()
        assert_close(y, in_fours(x, dtype, instruction) @ to_float32(stored, dtype).T)


def check_few_rows():
    x = normal(20, 96)
    stored = from_float32(normal(45, 96), DType.Q5_0)
    y = np.zeros((20, 45), np.float32)
    expected = np.float64(x) @ to_float32(stored, DType.Q5_0).T
    for rows in slice(2), slice(2, None):
        bind_matmul(y[rows], x[rows], stored, poisoned_scratch(2), DType.Q5_0, transpose_b=True)()
    assert_close(y, expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        assert MICRO_KERNELS[name].runs_here
        check_every_form(MICRO_KERNELS[name])
        check_the_largest_codes(MICRO_KERNELS[name])
        print(f"{name} agrees on {platform.machine()}")
    check_few_rows()
    check_codes_of_few_tokens(dot_instruction(), [DType.Q8_0, DType.Q4_K])
