"""Every op on every back end, against float64 NumPy and its finite differences."""

import inspect
import itertools

import gguf
import numpy as np
import pytest

from nbllm.dtypes import BLOCK_TYPES, DType
from nbllm.graph import branches, experts, ops, recurrent, updates
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node, Op
from nbllm.graph.tensor import Tensor
from tests.backends.cases import CASES, GENERATION_CASES, Values, delta_rule, scan
from tests.backends.harness import FORWARD_TOLERANCE, Bench, Problem, assert_close, random_blocks


@pytest.mark.parametrize("case", CASES + GENERATION_CASES, ids=lambda case: case.id)
def test_forward(case, backend):
    problem = Problem(case, backend)
    problem.bench.run(problem.graph.nodes)
    problem.claim_outputs()


@pytest.mark.parametrize("mode", ["fresh", "accumulated", "strided"])
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if any(isinstance(x, Values) and x.dtype is DType.F32 for x in case.inputs)],
    ids=lambda case: case.id,
)
def test_gradients(case, mode, backend):
    problem = Problem(case, backend, strided=mode == "strided")
    # Not all ones: the gradient of a plain sum of a softmax is zero, whatever the kernel does.
    upstream = problem.random.normal(size=problem.outputs[0].shape).astype(np.float32)
    parameters = [problem.inputs[position].root for position in problem.trained]
    graph, gradients = differentiate(problem.graph, problem.outputs[0], problem.place(upstream), parameters)
    problem.bench.run(graph.nodes)
    repeats = 1
    if mode == "accumulated":
        graph, _ = differentiate(
            problem.graph, problem.outputs[0], problem.place(upstream), parameters, gradients
        )
        problem.bench.run(graph.nodes[1:])
        repeats = 2
    problem.claim_outputs()
    for position in problem.trained:
        tensor = problem.inputs[position]
        gradient = problem.bench.read(tensor.within(gradients[tensor.root])).astype(np.float64)
        problem.check_gradient(position, gradient / repeats, upstream)


@pytest.mark.parametrize("rows", [1, 9, 50])
@pytest.mark.parametrize("form", ["y", "y with a bias", "dx", "dx accumulated"])
def test_a_product_with_a_branch_is_the_sum_of_both(form, rows, backend):
    random = np.random.default_rng(0)
    x, weight, thin, factor, y = (
        random.normal(size=shape).astype(np.float32)
        for shape in ((rows, 37), (37, 70), (rows, 5), (5, 70), (rows, 70))
    )
    addend = {"y with a bias": y[0], "dx accumulated": y}.get(form, 0)
    if form.startswith("y"):
        op = branches.LinearWithBranch()
        given = [x, weight.T, thin, factor.T, *([addend] if "bias" in form else [])]
    else:
        op = branches.LinearBackwardInputWithBranch()
        given = [x, weight, thin, factor]
    bench = Bench(backend)
    output, *inputs = (Tensor("x", each.shape) for each in (y, *given))
    for tensor, values in zip((output, *inputs), (y, *given), strict=True):
        bench.write(tensor, np.ascontiguousarray(values))
    bench.run([Node(op, (output,), tuple(inputs), accumulate="accumulated" in form)])
    expected = np.float64(x) @ weight + np.float64(thin) @ factor + addend
    assert_close(bench.read(output), expected, FORWARD_TOLERANCE)


@pytest.mark.parametrize("dtype", BLOCK_TYPES, ids=lambda dtype: dtype.name)
def test_each_block_decoder_equals_the_gguf_packages(dtype, backend):
    stored = random_blocks(np.random.default_rng(0), (6, 1024), dtype)
    bench = Bench(backend)
    graph = Graph()
    table = Tensor("table", (6, 1024), dtype)
    rows = Tensor("rows", (6,), DType.I32)
    bench.write(table, stored)
    bench.write(rows, range(6))
    decoded = graph.apply(ops.GetRows(), table, rows, name="y")
    bench.run(graph.nodes)
    np.testing.assert_array_equal(bench.read(decoded), gguf.dequantize(stored, dtype))


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=lambda dtype: dtype.name)
def test_every_16_bit_value_is_decoded_exactly(dtype, backend):
    bits = np.arange(2**16, dtype=np.uint16).reshape(2, -1)
    bench = Bench(backend)
    graph = Graph()
    table = Tensor("table", bits.shape, dtype)
    rows = Tensor("rows", (2,), DType.I32)
    bench.write(table, bits)
    bench.write(rows, [0, 1])
    decoded = graph.apply(ops.GetRows(), table, rows, name="y")
    bench.run(graph.nodes)
    expected = (
        bits.view(np.float16) if dtype is DType.F16 else (bits.astype(np.uint32) << 16).view(np.float32)
    )
    np.testing.assert_array_equal(bench.read(decoded), expected.astype(np.float32))


@pytest.mark.parametrize(
    "case",
    {case.op.name: case for case in reversed(CASES) if isinstance(case.inputs[0], Values)}.values(),
    ids=lambda case: case.op.name,
)
def test_nan_is_never_swallowed(case, backend):
    problem = Problem(case, backend)
    first = problem.inputs[0]
    problem.bench.write(first, np.full(first.shape, np.nan))
    problem.bench.run(problem.graph.nodes)
    assert np.isnan(problem.bench.read(problem.outputs[0]).flat[0])


def test_narrowing_rounds_to_the_nearest_bf16_with_ties_to_even(backend):
    tails = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    heads = np.uint32([0, 1, 0x3F80, 0x3F81, 0xBF80, 0xBF81, 0x3FFF, 0x7F7F, 0x7F80, 0x7FFF, 0xFFFF, 0x8000])
    values = (heads[:, None] << 16 | tails).view(np.float32).reshape(2, -1)
    bench = Bench(backend)
    x, narrow, y = (Tensor("x", values.shape, dtype) for dtype in (DType.F32, DType.BF16, DType.F32))
    bench.write(x, values)
    bench.run([Node(ops.Narrow(), (narrow,), (x,)), Node(ops.Widen(), (y,), (narrow,))])
    # A NaN whose payload lies in the dropped bits alone is one that no arithmetic gives.
    compared = ~np.isnan(values) | (values.view(np.uint32) >> 16 != 0x7F80)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(gguf.quantize(values, DType.BF16), DType.BF16)
    np.testing.assert_array_equal(bench.read(y)[compared], expected[compared])


@pytest.mark.parametrize(
    "case",
    [x for x in CASES if isinstance(x.op, ops.OutputLoss) and not x.op.teaching and x.inputs[1].shape[0] > 2],
    ids=lambda case: case.id,
)
def test_the_bands_of_a_heads_gradient(case, backend):
    problem = Problem(case, backend)
    bench = problem.bench
    x, head, *scored = problem.inputs
    upstream = problem.random.normal(size=x.shape[0]).astype(np.float32)
    scored.append(problem.place(upstream))
    dx = x.like("dx")
    dhead = head.like("dhead")
    softmaxes = Tensor("softmaxes", (x.shape[0], 2))
    deferred = ops.OutputLossBackwardDeferred(case.op.cap, None)
    nodes = [Node(deferred, (*problem.outputs, dx, softmaxes), (x, head, *scored))]
    for band in itertools.pairwise([0, head.shape[0] // 3, head.shape[0]]):
        inputs = x, head.rows(*band), *scored, softmaxes
        nodes.append(Node(ops.OutputLossBackwardBand(case.op.cap, band[0]), (dhead.rows(*band),), inputs))
    bench.run(nodes)
    problem.claim_outputs()
    for position, gradient in enumerate([dx, dhead]):
        problem.check_gradient(position, bench.read(gradient).astype(np.float64), upstream)


def test_a_band_of_an_embeddings_gradient_takes_its_own_rows_alone(backend):
    bench = Bench(backend)
    values = np.random.default_rng(0).normal(size=(5, 67))
    band = Tensor("band", (2, 67))
    dy = Tensor("dy", (5, 67))
    rows = Tensor("rows", (5,), DType.I32)
    for tensor, each in {band: 1, dy: values, rows: [2, 4, 5, 3, 4]}.items():
        bench.write(tensor, each)
    bench.run([Node(ops.GetRowsBackward(first=3), (band,), (dy, rows))])
    assert_close(bench.read(band), 1 + np.stack([values[3], values[1] + values[4]]), FORWARD_TOLERANCE)


def test_set_rows_changes_those_rows_alone(backend):
    bench = Bench(backend)
    before, new = np.random.default_rng(0).normal(size=(2, 7, 67)).astype(np.float32)
    table = Tensor("table", (7, 67))
    x = Tensor("x", (3, 67))
    places = Tensor("places", (3,), DType.I32)
    for tensor, values in {table: before, x: new[:3], places: [5, 0, 2]}.items():
        bench.write(tensor, values)
    bench.run([Node(ops.SetRows(), (table,), (x, places))])
    expected = before.copy()
    expected[[5, 0, 2]] = new[:3]
    np.testing.assert_array_equal(bench.read(table), expected)


@pytest.mark.parametrize(
    ("case", "cached"),
    [
        (delta_rule([4], 1, 2, 3), recurrent.CachedDeltaRule()),
        (scan([4], 1, 2, 3, 3), recurrent.CachedScan(1)),
    ],
    ids=["delta_rule", "scan"],
)
def test_a_cached_recurrence_goes_on_where_it_stopped_and_skips_padding(backend, case, cached):
    problem = Problem(case, backend)
    bench = problem.bench
    expected, *_ = problem.expected(problem.values)
    y = Tensor("y", (4, 6))
    state = Tensor("state", (3, 6))
    last_row = Tensor("last_row", (1,), DType.I32)
    bench.write(state, np.zeros(state.shape))
    for first, last in (0, 2), (3, 0):
        bench.write(last_row, [last])
        inputs = (*(each.rows(first, 4) for each in problem.inputs[:-1]), last_row)
        bench.run([Node(cached, (y.rows(first, 4), state), inputs)])
    assert_close(bench.read(y), expected, FORWARD_TOLERANCE)


def test_the_top_choice_is_the_first_of_equals(backend):
    bench = Bench(backend)
    graph = Graph()
    x = Tensor("x", (1, 1))
    weight = Tensor("weight", (400, 1))
    targets = Tensor("targets", (1,), DType.I32)
    count = Tensor("count", (1,), DType.I32)
    for tensor, values in {
        x: [[1]],
        weight: np.isin(np.arange(400), [47, 66, 303])[:, None],
        targets: [0],
        count: [1],
    }.items():
        bench.write(tensor, values)
    _, top = graph.apply_all(ops.OutputLoss(), x, weight, targets, count, name="y")
    bench.run(graph.nodes)
    assert bench.read(top)[0] == 47


def test_equal_experts_are_chosen_in_order(backend):
    bench = Bench(backend)
    graph = Graph()
    logits = Tensor("logits", (2, 5))
    bench.write(logits, [[1, 2, 1, 2, 1], [0, np.nan, 0, 0, 0]])
    shares, chosen, *_ = graph.apply_all(experts.Route(3), logits, name="y")
    bench.run(graph.nodes)
    assert bench.read(chosen)[:3].tolist() == [1, 3, 0]
    assert np.isnan(bench.read(shares)[1]).all()


def test_every_op_has_a_kernel(backend):
    for _, op in (
        x
        for module in (ops, experts, recurrent, updates)
        for x in inspect.getmembers(module, inspect.isclass)
    ):
        if (
            issubclass(op, Op)
            and not issubclass(op, ops.Transfer | ops.OnHost)
            and op not in (Op, ops.AttentionOp, updates.Update)
        ):
            assert backend.refusal(Node(object.__new__(op), ())) is None, op.__name__
