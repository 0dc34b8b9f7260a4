"""--matmul bf16 against float64 products of the same operands, cast to bf16."""

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DECODED_TYPES, DType, from_float32, to_float32
from nbllm.graph import fused, ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.precision import BF16, Precision
from tests.backends.cases import (
    CASES,
    GENERATION_CASES,
    Case,
    Values,
    attention,
    capped,
    expert_linear,
    linear,
    loss,
    rope,
    with_sinks,
)
from tests.backends.harness import FORWARD_TOLERANCE, Bench, Problem, assert_close, random_blocks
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
    *(linear(9, 512, 43, dtype) for dtype in DECODED_TYPES),
]

HEADS = [
    attention([1, 200, 3, 64, 129], 3, 1, 128, shared=[0, 0, 150, 70, 0]),
    attention([100, 30], 2, 2, 96, window=37),
    attention([90, 45, 20], 2, 1, 256, shared=[0, 70, 5]),
    capped(attention([70, 9], 2, 1, 256, window=50)),
    capped(with_sinks(attention([130, 31], 2, 1, 128, shared=[0, 99]))),
]


@pytest.fixture(params=["best", "portable"])
def backend(request, monkeypatch):
    card = require_cards()[0]
    from nbllm.backends.cuda.backend import CudaBackend

    if not card.has_tensor_cores:
        pytest.skip("needs compute capability 8.0")
    if request.param == "portable":
        if not card.uses_wgmma:
            pytest.skip("the best kernels of this card are the portable ones")
        monkeypatch.setattr(card, "allows_wgmma", False)
    return CudaBackend(card, BF16)


def rounded(values):
    return to_float32(from_float32(values.astype(np.float32), DType.BF16), DType.BF16).astype(np.float64)


def gradients_of(problem, upstream, passes=1):
    parameters = [problem.inputs[position].root for position in problem.trained]
    gradients = None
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
    x, weight = map(rounded, problem.values[:2])
    targets, (scored,) = problem.values[2:]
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
    [case for case in CASES + GENERATION_CASES if isinstance(case.op, ops.Attention)] + HEADS,
    ids=lambda case: case.id,
)
def test_attention_under_every_mask(case, backend):
    """The inputs fit bf16, which leaves only the casts of the probabilities and of their gradients."""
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


@pytest.mark.parametrize(("strided", "passes"), [(False, 1), (True, 2)], ids=["fresh", "strided-accumulated"])
@pytest.mark.parametrize(
    "case",
    [
        expert_linear([3, 0, 7], 13, 17, addend=True),
        expert_linear([130, 1, 0, 67], 96, 136, addend=True),
        expert_linear([70, 9], 256, 70, DType.Q4_K),
    ],
    ids=lambda case: case.id,
)
def test_the_experts_products(case, backend, strided, passes):
    problem = Problem(case, backend, strided)
    upstream = problem.random.normal(size=problem.outputs[0].shape).astype(np.float32)
    gradients = gradients_of(problem, upstream, passes)
    x, weight, dy = map(rounded, (*problem.values[:2], upstream))
    bounds = problem.values[2]
    (expected,) = problem.expected([x, weight, *problem.values[2:]])
    assert_close(problem.bench.read(problem.outputs[0]), expected, FORWARD_TOLERANCE)
    xs = np.split(x, bounds[1:-1])
    dys = np.split(dy, bounds[1:-1])
    weights = np.split(weight, len(bounds) - 1)
    dx = np.vstack([a @ b for a, b in zip(dys, weights, strict=True)])
    dweight = np.vstack([a.T @ b for a, b in zip(dys, xs, strict=True)])
    for actual, expected in zip(gradients, (dx, dweight), strict=False):
        assert_close(actual, expected, FORWARD_TOLERANCE)


@pytest.mark.parametrize(
    "case", [each for each in LINEARS if min(each.inputs[1].shape) > 64], ids=lambda x: x.id
)
def test_three_terms_give_nearly_float32s_product(case, backend):
    """Two bf16 numbers hold 16 bits of an operand."""
    backend.precision = Precision("bf16x3", "bf16x3")
    problem = Problem(case, backend)
    problem.bench.run(problem.graph.nodes)
    error = relative_error(problem.bench.read(problem.outputs[0]), problem.expected(problem.values)[0])
    assert 5e-7 < error < 2**-16


def placed(bench, values, dtype=DType.BF16):
    bench.write(tensor := Tensor("x", values.shape, dtype), from_float32(np.float32(values), dtype))
    return tensor


def read(bench, tensor):
    return to_float32(bench.read(tensor), tensor.dtype).astype(np.float64)


def assert_only_rounded(actual, exact):
    assert relative_error(actual, exact) < 1.02 * relative_error(rounded(exact), exact) + 2e-6


@pytest.mark.parametrize("tile", range(4))
@pytest.mark.parametrize("addend", ["none", "bias", "residual", "itself"])
def test_every_tile_with_a_result_in_bf16(backend, monkeypatch, tile, addend):
    for module in ("mma", "wgmma"):
        monkeypatch.setattr(f"nbllm.backends.cuda.gemm.{module}.fastest_tile", lambda tiles, *_: tiles[tile])
    bench = Bench(backend)
    random = np.random.default_rng(0)
    x, weight, other = (rounded(random.normal(size=shape)) for shape in [(301, 200), (264, 200), (301, 264)])
    wide = placed(bench, np.pad(other, [(0, 0), (8, 16)], constant_values=7))
    y = wide.columns(8, 272)
    if addend == "itself":
        node = Node(ops.LinearBackwardInput(), (y,), (placed(bench, x), placed(bench, weight.T.copy())), True)
    else:
        other = {"none": 0, "bias": other[0], "residual": other}[addend]
        addends = (
            [placed(bench, other, DType.F32 if addend == "bias" else DType.BF16)] if addend != "none" else []
        )
        node = Node(ops.Linear(), (y,), (placed(bench, x), placed(bench, weight), *addends))
    bench.run([node])
    before, actual, after = np.split(read(bench, wide), [8, 272], axis=1)
    assert_only_rounded(actual, x @ weight.T + other)
    assert (before == 7).all() and (after == 7).all()


def packed(bench, kind, factor):
    given = placed(bench, factor, DType.F32)
    bench.run([Node(fused.PackFactors((kind,)), (result := kind.packed(given),), (given,))])
    return result


def folded(bench, stored, dtype, a, b, scale):
    """The matrix that the product uses: that of an identity, whose result is in float32."""
    bench.write(weight := Tensor("weight", (len(b), a.shape[1]), dtype), stored)
    factors = packed(bench, fused.Factor(True, 1), a), packed(bench, fused.Factor(False, scale), b)
    y = Tensor("y", weight.shape[::-1])
    bench.run(
        [Node(fused.JoinedLinear(1, True), (y,), (placed(bench, np.eye(a.shape[1])), weight, *factors))]
    )
    return read(bench, y).T


@pytest.mark.parametrize("dtype", [DType.Q4_K, DType.Q6_K, DType.Q5_0], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("rank", [1, 16, 50])
def test_an_adapter_is_added_before_the_one_rounding(backend, dtype, rank):
    random = np.random.default_rng(0)
    stored = random_blocks(random, (72, 512), dtype, 3)
    a, b = (rounded(random.normal(0, 0.2, shape)) for shape in [(rank, 512), (72, rank)])
    assert_only_rounded(folded(Bench(backend), stored, dtype, a, b, 2), to_float32(stored, dtype) + 2 * b @ a)


@pytest.mark.parametrize(
    "dtype", [DType.BF16, DType.F16, DType.F32, DType.MXFP4], ids=lambda dtype: dtype.name
)
def test_a_small_update_of_weights_on_bf16s_grid_is_kept(backend, dtype):
    """Rounding to the nearest keeps a fifth of an update that is 1e-4 of the weights' size."""
    random = np.random.default_rng(0)
    stored = from_float32(np.float32(rounded(random.normal(size=(1024, 256)))), dtype)
    base = to_float32(stored, dtype)
    a, b = (rounded(random.normal(size=shape)) for shape in [(16, 256), (1024, 16)])
    update = 2**-15 * b @ a
    change = folded(Bench(backend), stored, dtype, a, b, 2**-15) - base
    assert (change * update).sum() / np.square(update).sum() == pytest.approx(1, abs=0.06)
    assert (folded(Bench(backend), stored, dtype, a, 0 * b, 1) == rounded(base)).all()


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "rank"), [(5, 8, 13, 1), (97, 1096, 72, 16), (64, 64, 200, 37)]
)
@pytest.mark.parametrize("op", [fused.FactorsBackward, fused.AddFactorsBackward])
def test_the_factors_gradients(backend, op, tokens, inputs, outputs, rank):
    """Whole numbers keep the thin projections exact in bf16."""
    bench = Bench(backend)
    random = np.random.default_rng(0)
    shapes = (tokens, inputs), (tokens, outputs), (rank, inputs), (outputs, rank)
    x, dy, a, b = (np.float64(random.integers(-1, 2, shape)) for shape in shapes)
    da, db = (placed(bench, each, DType.F32) for each in (a, b))
    wide_x = placed(bench, x)
    wide_dy = placed(bench, dy)
    kinds = (fused.Factor(True, 1), fused.Factor(False, 2))
    given = wide_x, wide_dy, packed(bench, kinds[1], b), wide_dy, wide_x, packed(bench, kinds[0], a)
    bench.run([Node(op(kinds), (da, db), given)])
    np.testing.assert_array_equal(bench.read(da), 2 * (dy @ b).T @ x + a * op.in_place)
    np.testing.assert_array_equal(bench.read(db), 2 * dy.T @ (x @ a.T) + b * op.in_place)


@pytest.mark.parametrize(("vocabulary", "cap"), [(1000, 0), (1003, 0), (1000, 30), (1003, 30), (40_000, 0)])
def test_logits_in_float16_keep_the_loss_of_a_model_with_large_ones(backend, vocabulary, cap):
    """GPT-2's lie near −100, where bf16's steps are 0.5 and float16's 0.06."""
    bench = Bench(backend)
    random = np.random.default_rng(0)
    x = rounded(random.normal(size=(9, 16)))
    head = rounded(random.normal(size=(vocabulary, 16)))
    x[:, 0] = 10
    head[:, 0] = -1 if cap else -10
    targets = np.int32([0, vocabulary - 1, *random.integers(vocabulary, size=7)])
    given = [Tensor("x", (size,), DType.I32) for size in (9, 1)]
    for tensor, values in zip(given, (targets, [8]), strict=True):
        bench.write(tensor, values)
    losses = Tensor("losses", (9,))
    top = Tensor("top", (9,), DType.I32)
    dx = Tensor("dx", x.shape)
    inputs = placed(bench, x), placed(bench, head), *given, placed(bench, np.ones(9), DType.F32)
    bench.run([Node(ops.OutputLossBackwardInput(cap, None), (losses, top, dx), inputs)])
    logits = cap * np.tanh(x @ head.T / cap) if cap else x @ head.T
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    assert np.abs(bench.read(losses) + np.log(shares[range(9), targets]))[:8].max() < 2**-4
    assert (logits.max(axis=1) - logits[range(9), bench.read(top)])[:8].max() < 2**-4
    shares[range(9), targets] -= 1
    expected = (shares * (1 - (logits / cap) ** 2 if cap else 1)) @ head
    assert relative_error(bench.read(dx)[:8], expected[:8]) < 2**-5
    assert bench.read(losses)[8] == 0 and not bench.read(dx)[8].any()


ROW_WISE = [
    Case("rms", ops.Norm(1e-5), [Values((5, 2056)), Values((2056,))]),
    Case("heads", ops.Norm(1e-5, True), [Values((70, 3 * 72)), Values((72,)), Values((72,))]),
    Case("SwiGLU", ops.Activation(ops.Curve.SILU), [Values((7, 2056), 3.0), Values((7, 2056))]),
    Case("GELU", ops.Activation(ops.Curve.GELU), [Values((7, 72), 3.0)]),
    Case("other", ops.Activation(ops.Curve.SOFTPLUS), [Values((7, 72), 3.0), Values((7, 72))]),
    Case("bias", ops.Add(), [Values((70, 24)), Values((24,))]),
    rope(7, 3, 64),
    rope(7, 3, 64, distance=32),
    rope(7, 2, 80, distance=16),
    rope(7, 2, 24, distance=4),
]


@pytest.mark.parametrize("case", ROW_WISE, ids=lambda case: case.id)
def test_a_row_wise_op_in_bf16_only_rounds_its_results(case, backend):
    """Both passes are compared with the CPU's float32 results from the same inputs."""
    problem = Problem(case, CpuBackend(1))
    for position in problem.trained:
        problem.bench.write(problem.inputs[position], rounded(problem.values[position]))
    upstream = problem.place(np.float32(rounded(problem.random.normal(size=problem.outputs[0].shape))))
    graph, _ = differentiate(
        problem.graph, problem.outputs[0], upstream, [problem.inputs[x] for x in problem.trained]
    )
    problem.bench.run(graph.nodes)
    for node in graph.nodes:
        bench = Bench(backend)
        tensors = []
        for position, tensor in enumerate(node.tensors):
            is_narrow = position in backend.bf16_positions(node) and len(tensor.shape) == 2
            values = problem.bench.read(tensor) * (np.nan if position < len(node.outputs) else 1)
            tensors.append(placed(bench, values, DType.BF16 if is_narrow else DType.F32))
        outputs = tensors[: len(node.outputs)]
        inputs = tensors[len(node.outputs) :]
        bench.run([Node(node.op, tuple(outputs), tuple(inputs))])
        for ours, theirs in zip(outputs, node.outputs, strict=True):
            check = (
                assert_only_rounded if ours.dtype is DType.BF16 else lambda *pair: assert_close(*pair, 1e-5)
            )
            check(read(bench, ours), np.float64(problem.bench.read(theirs)))
