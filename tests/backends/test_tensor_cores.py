"""--matmul bf16 against float64 products of the same rounded operands."""

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType, from_float32, to_float32
from nbllm.graph import ops
from nbllm.graph.autodiff import differentiate
from nbllm.runtime.precision import BF16
from tests.backends.cases import CASES, GENERATION_CASES, Case, Values, linear, loss
from tests.backends.harness import FORWARD_TOLERANCE, Problem, assert_close
from tests.support import relative_error, require_cards

pytestmark = pytest.mark.cuda

LINEARS = [
    linear(33, 35, 34, residual=True),
    linear(32, 40, 32, DType.BF16),
    linear(32, 32, 33, DType.Q4_0),
    Case("bias", ops.Linear(), [Values((70, 64)), Values((40, 64)), Values((40,), 5.0)], large=True),
    linear(300, 132, 260, residual=True, large=True),
    linear(37, 1201, 131, residual=True, large=True),
    linear(1109, 67, 35, large=True),
    linear(133, 608, 264, DType.BF16, large=True),
    linear(45, 203, 139, DType.BF16, large=True),
    linear(45, 200, 139, DType.F16, large=True),
    linear(40, 768, 143, DType.Q4_K, large=True),
    linear(40, 256, 43, DType.Q6_K, large=True),
]


@pytest.fixture
def backend(case):
    card = require_cards()[0]
    from nbllm.backends.cuda.backend import CudaBackend

    if not card.has_tensor_cores:
        pytest.skip("needs compute capability 8.0")
    if card.model == "simulator" and case.large:
        pytest.skip("too large for the simulator")
    return CudaBackend(card, BF16)


def rounded(values):
    return to_float32(from_float32(values.astype(np.float32), DType.BF16), DType.BF16).astype(np.float64)


def gradients_of(problem, upstream, passes=1):
    parameters, gradients = [problem.inputs[position].root for position in problem.trained], None
    for done in range(passes):
        given = problem.outputs[0], problem.place(upstream), parameters, gradients
        graph, gradients = differentiate(problem.graph, *given)
        problem.bench.run(graph.nodes[done:])
    trained = (problem.inputs[position] for position in problem.trained)
    return [problem.bench.read(each.within(gradients[each.root])) / passes for each in trained]


@pytest.mark.parametrize(("strided", "passes"), [(False, 1), (True, 2)], ids=["fresh", "strided-accumulated"])
@pytest.mark.parametrize("case", LINEARS, ids=lambda case: case.id)
def test_all_three_forms(case, backend, strided, passes):
    problem = Problem(case, backend, strided)
    upstream = problem.random.normal(size=problem.outputs[0].shape).astype(np.float32)
    gradients = gradients_of(problem, upstream, passes)
    x, weight, dy = map(rounded, (*problem.values[:2], upstream))
    expected = x @ weight.T + sum(problem.values[2:])
    assert_close(problem.bench.read(problem.outputs[0]), expected, FORWARD_TOLERANCE)
    for actual, expected in zip(gradients, (dy @ weight, dy.T @ x), strict=False):
        assert_close(actual, expected, FORWARD_TOLERANCE)


@pytest.mark.parametrize(
    "case",
    [
        loss(34, 33, 32, 35),
        loss(40, 0, 32, 35, large=True),
        loss(600, 531, 40, 1031, large=True),
        loss(600, 130, 64, 200, dtype=DType.BF16, large=True),
    ],
    ids=lambda case: case.id,
)
def test_the_output_loss_skips_rows_that_are_not_scored(case, backend):
    problem = Problem(case, backend)
    upstream = problem.random.normal(size=problem.outputs[0].shape).astype(np.float32)
    gradients = gradients_of(problem, upstream)
    (x, weight), (targets, (scored,)) = map(rounded, problem.values[:2]), problem.values[2:]
    losses = problem.expected([x, weight, *problem.values[2:]])[0]
    assert_close(problem.bench.read(problem.outputs[0]), losses, FORWARD_TOLERANCE)

    dlogits = np.exp(x @ weight.T)
    dlogits = (dlogits / dlogits.sum(axis=1, keepdims=True) - np.eye(len(weight))[targets]) * upstream[
        :, None
    ]
    dlogits[scored:] = 0
    # The kernel rounds its own float32 dlogits, each by at most half a unit in bf16's eighth bit.
    for actual, (a, b) in zip(gradients, [(dlogits, weight), (dlogits.T, x)], strict=False):
        assert (np.abs(actual - a @ b) <= (2**-8 + FORWARD_TOLERANCE) * np.abs(a) @ np.abs(b)).all()


@pytest.mark.parametrize(
    "case",
    [case for case in CASES + GENERATION_CASES if isinstance(case.op, ops.Attention)],
    ids=lambda case: case.id,
)
def test_attention_under_every_mask(case, backend):
    """On inputs that bf16 holds, which leaves the rounding of the probabilities and of their gradients."""
    problems = Problem(case, backend), Problem(case, CpuBackend(1))
    for problem in problems:
        for position in problem.trained:
            problem.values[position] = rounded(problem.values[position])
            problem.bench.write(problem.inputs[position], problem.values[position])
    problem = problems[0]
    if case.op.name == "CachedAttention":
        problem.bench.run(problem.graph.nodes)
    else:
        upstream = rounded(problem.random.normal(size=problem.outputs[0].shape))
        for actual, expected in zip(*(gradients_of(each, upstream) for each in problems), strict=True):
            assert relative_error(actual, expected) < 2**-7
    tolerances = 2**-8, FORWARD_TOLERANCE  # the log-sum-exp is of probabilities that are not rounded
    for output, expected, tolerance in zip(
        problem.outputs, problem.expected(problem.values), tolerances, strict=True
    ):
        assert_close(problem.bench.read(output), expected, tolerance)
