"""Every row of the table of micro-kernels: as its plain twin anywhere, and itself where it can run."""

import numpy as np
import pytest

from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import bind_gemm
from nbllm.backends.cpu.gemm.micro_kernels import FLOAT32, MICRO_KERNELS
from nbllm.backends.cpu.gemm.panels import KeptWeights, Stored, packed_bytes
from nbllm.backends.cpu.target import FEATURES
from nbllm.dtypes import DType, from_float32, to_float32
from tests.backends import rounded
from tests.backends.rounded import normal, poisoned_scratch, product

TWINS = {f"{name} twin": micro.twin() for name, micro in MICRO_KERNELS.items() if micro is not FLOAT32}
RUNNABLE = {name: micro for name, micro in MICRO_KERNELS.items() if micro.runs_here}
if "avx512vnni" in FEATURES:  # it has AVX-VNNI's instruction too, in another encoding
    RUNNABLE["AVX-VNNI"] = MICRO_KERNELS["AVX-VNNI"]


@pytest.fixture(
    params=[*RUNNABLE, *(pytest.param(name, marks=pytest.mark.other_processors) for name in TWINS)]
)
def micro(request):
    return (RUNNABLE | TWINS)[request.param]


def test_every_form_matches_float64_on_the_rounded_operands(micro):
    rounded.check_every_form(micro)


def test_the_largest_codes_do_not_overflow(micro):
    rounded.check_the_largest_codes(micro)


@pytest.mark.other_processors
@pytest.mark.parametrize("name", ["AVX2 int8", "Arm sdot"])
def test_few_tokens_multiply_the_weights_own_codes_with_any_instruction(name):
    micro = RUNNABLE.get(name) or TWINS[f"{name} twin"]
    rounded.check_codes_of_few_tokens(micro.instruction)


def test_no_bit_depends_on_the_workers_or_on_the_other_rows(micro):
    a = normal(100, 700)
    b = normal(700, 300)
    whole = product(micro, a, b, workers=1)
    np.testing.assert_array_equal(product(micro, a, b, workers=64), whole)
    np.testing.assert_array_equal(product(micro, a[5:42], b, workers=7), whole[5:42])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_rounding_hides_no_overflow(micro, value, transpose_b):
    a = normal(3, 200)
    b = normal(200, 9)
    a[1, 37] = b[199, 4] = value
    c = product(micro, a, b.T.copy() if transpose_b else b, transpose_b=transpose_b)
    spoilt = np.zeros(c.shape, bool)
    spoilt[1] = spoilt[:, 4] = True
    np.testing.assert_array_equal(~np.isfinite(c), spoilt)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_bf16_sees_weights_that_moved_by_less_than_half_a_step(transpose_b):
    micro = RUNNABLE.get("AVX-512 BF16", TWINS["AVX-512 BF16 twin"])
    published = to_float32(from_float32(normal(512, 64), DType.BF16), DType.BF16)
    moved = published + abs(published) * abs(normal(64, 512).T) * 2**-11
    ones = np.ones((1, 512), np.float32)
    before, after = (
        product(micro, ones, b.T.copy() if transpose_b else b, transpose_b=transpose_b).sum()
        for b in (published, moved)
    )
    assert after - before == pytest.approx(np.float64(moved - published).sum(), rel=0.1)


def test_an_outlier_does_not_erase_its_neighbours(micro):
    """Quantized as they stand, values of 1 beside one of 300 would all become zero."""
    a = np.sign(normal(40, 64))
    b = normal(64, 40)
    a[:, 5] = 300
    b[5] = 0
    exact = np.float64(a) @ b
    assert np.linalg.norm(product(micro, a, b) - exact) < 0.5 * np.linalg.norm(exact)


@pytest.mark.parametrize("workers", [1, 5])
@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (515, 1201, 16, DType.F32),
        (77, 50, 27, DType.F32),
        (16, 700, 603, DType.F32),
        (5, 1184, 288, DType.Q5_0),
        (32, 96, 608, DType.Q8_0),
        (9, 45, 1, DType.F16),
        (17, 45, 70, DType.F16),
    ],
)
def test_a_thin_product_has_the_gemms_bits(m, k, n, dtype, transpose_b, turn_a, workers):
    a = np.asfortranarray(normal(m, k)) if turn_a else normal(m, k)
    c = normal(m, n)
    stored = from_float32(normal(n, k) if transpose_b else normal(k, n), dtype)
    expected = product(FLOAT32, a, stored, dtype, transpose_b, addend=c)
    bind_matmul(c, a, stored, poisoned_scratch(workers), dtype, transpose_b, c, products="bf16")()
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_weight_that_is_kept_packed_gives_the_same_bits(micro, transpose_b):
    a = normal(50, 1184)
    stored = from_float32(normal(288, 1184) if transpose_b else normal(1184, 288), DType.Q5_0)
    expected = product(micro, a, stored, DType.Q5_0, transpose_b)
    kept = KeptWeights(room=packed_bytes((1184, 288), micro))
    results = np.zeros((2, *expected.shape), np.float32)
    launches = [
        bind_gemm(c, a, stored, poisoned_scratch(3), DType.Q5_0, transpose_b, None, micro, kept)
        for c in results
    ]
    launches[0]()
    stored[:] = 0  # so the second product cannot have read it
    launches[1]()
    np.testing.assert_array_equal(results, [expected, expected])

    known = Stored(stored, DType.Q5_0, transpose_b, 1184, 288)
    assert kept.packed(known._replace(bytes=stored.copy()), micro) is None
    assert kept.packed(known, micro) is not None
    kept.release()
    assert kept.packed(known, micro) is None
