"""Random graphs on random placements. The cards are the CPU's kernels behind memories of their own."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbllm import NbllmError
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node
from nbllm.graph.passes import interleave
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import AdamW
from nbllm.runtime.backend import CPU, CPU_MAPPED, HostBuffer
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule

ROWS = 3
WIDTH = 4


class FakeCard(CpuBackend):
    def __init__(self, name):
        super().__init__(1)
        self.name = name
        self.buffer_type = HostBuffer(name)

    def reaches(self, buffer_type):
        return buffer_type is self.buffer_type

    def scratch(self, node):
        return [] if isinstance(node.op, ops.Transfer) else super().scratch(node)

    def bind(self, node, arrays):
        return (
            (lambda: np.copyto(*arrays)) if isinstance(node.op, ops.Transfer) else super().bind(node, arrays)
        )


class Host(CpuBackend):
    def reaches(self, buffer_type):
        return buffer_type in (CPU, CPU_MAPPED, STAGING)


STAGING = HostBuffer("staging")
BACKENDS = [Host(1), FakeCard("card0"), FakeCard("card1")]
WRITABLE = [CPU, STAGING, *(card.buffer_type for card in BACKENDS[1:])]


def weight(name, *shape, dtype=DType.F32):
    values = np.random.default_rng(list(name.encode())).normal(0, 0.5, shape).astype(np.float32)
    return Tensor(name, shape, dtype, Role.WEIGHT, lambda: values)


@st.composite
def training_problems(draw):
    """Graphs that share weights, views and activations at random, trained with or without accumulation."""
    matrices = [weight(f"w{at}", 2 * WIDTH, WIDTH) for at in range(draw(st.integers(1, 4)))]
    vectors = [weight(f"v{at}", WIDTH) for at in range(2)]
    ids = Tensor("ids", (ROWS,), DType.I32, Role.INPUT)
    forward = Graph()
    values = [forward.apply(ops.GetRows(), matrices[0], ids, name="x")]
    for _ in range(draw(st.integers(1, 10))):
        x = values[-1]
        other = draw(st.sampled_from(values))
        matrix = draw(st.sampled_from(matrices))
        match draw(st.integers(0, 3)):
            case 0:
                y = forward.apply(ops.Linear(), x, matrix.rows(1, 1 + WIDTH), other, name="x")
            case 1:
                y = forward.apply(ops.Linear(), x, matrix, name="x").columns(2, 2 + WIDTH)
            case 2:
                y = forward.apply(ops.Norm(1e-2), x, draw(st.sampled_from(vectors)), name="x")
            case 3:
                y = forward.apply(ops.Activation(ops.Curve.SILU), x, other, name="x")
        values.append(y)
    output = forward.apply(ops.Copy(), values[-1], name="output")
    output.role = Role.RESULT

    used = [
        each
        for each in matrices + vectors
        if any(x.root is each for node in forward.nodes for x in node.inputs)
    ]
    trained = draw(st.lists(st.sampled_from(used), min_size=1, unique=True))
    sums = {each: each.like("sum", Role.STATE) for each in trained if draw(st.booleans())}
    graph, gradients = differentiate(forward, output, weight("upstream", ROWS, WIDTH), trained, sums)
    rates = Tensor("rates", (5,), role=Role.INPUT)
    squares = Tensor("squares", (1,), role=Role.RESULT)
    moments = {each: [each.like("moment", Role.STATE) for _ in range(2)] for each in trained}
    steps = {
        each: Node(AdamW(), (each, *moments[each], squares), (gradients[each], rates, ids))
        for each in trained
    }
    graphs = {"train": interleave(graph, [[steps[each]] for each in trained if each not in sums])}
    graphs["update"] = Graph([steps[each] for each in sums])

    pins = {each: draw(st.sampled_from(WRITABLE + [CPU_MAPPED] * (each not in trained))) for each in used}
    pins |= {moment: CPU for each in trained if draw(st.booleans()) for moment in moments[each]}
    if draw(st.booleans()):
        pins[output] = draw(st.sampled_from(WRITABLE))
    inputs = {ids: np.int32([1, 7, 1]), rates: np.float32([0.1, 0.99, 1, 10, 1000])}
    return graphs, Placement(BACKENDS, pins, STAGING), inputs, [output, squares, *trained]


def results(graphs, placement, inputs, wanted):
    program = Program(plan_memory(schedule(graphs, placement)))
    for tensor, values in inputs.items():
        program.write(tensor, values)
    for name in [*graphs] * 2:
        program.run(name)
    return [program.read(tensor) for tensor in wanted]


@settings(max_examples=200)
@given(training_problems())
def test_results_equal_the_cpus_bit_for_bit(problem):
    graphs, placement, inputs, wanted = problem
    expected = results(graphs, Placement(BACKENDS[:1]), inputs, wanted)
    assert all(np.isfinite(each).all() for each in expected)
    np.testing.assert_equal(results(graphs, placement, inputs, wanted), expected)


@settings(max_examples=200)
@given(training_problems())
def test_every_tensor_is_reachable_pinned_as_asked_and_copied_once(problem):
    graphs, placement, _, _ = problem
    scheduled = schedule(graphs, placement)
    homes = scheduled.homes
    for tensor in filter(placement.pin_of, homes):
        assert homes[tensor] is (STAGING if tensor.role is Role.RESULT else placement.pin_of(tensor))
    for splits in scheduled.splits.values():
        assert all(first.backend is not second.backend for first, second in itertools.pairwise(splits))
        copied = set()
        for backend, node in ((split.backend, node) for split in splits for node in split.nodes):
            reached = [backend.reaches(homes[tensor.root]) for tensor in node.tensors]
            if isinstance(node.op, ops.Transfer):
                assert sum(reached) == 1
                trip = (node.inputs[0], placement.backend_for(homes[node.outputs[0]]))
                assert trip not in copied
                copied.add(trip)
            else:
                assert all(reached)
                changed = {tensor.root for tensor in node.outputs}
                names = {tensor.name for tensor in changed}
                copied = {
                    trip for trip in copied if trip[0] not in changed and trip[0].name not in names - {"x"}
                }


@settings(max_examples=200)
@given(training_problems())
def test_no_two_live_tensors_overlap_in_any_buffer(problem):
    plan = plan_memory(schedule(*problem[:2]))
    for name, splits in plan.schedule.splits.items():
        steps = [{tensor.root for tensor in node.tensors} for split in splits for node in split.nodes]
        offsets = plan.lasting | plan.temporaries[name]
        for at in range(len(steps)):
            alive = set(plan.lasting) | (set().union(*steps[: at + 1]) & set().union(*steps[at:]))
            for home in plan.usage:
                spans = sorted(
                    (offsets[x], offsets[x] + x.nbytes) for x in alive if plan.schedule.homes[x] is home
                )
                assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
                assert all(stop <= plan.scratch_offset(home) for _, stop in spans)


def test_a_value_read_many_times_crosses_a_boundary_once():
    graph = Graph()
    near = weight("near", WIDTH, WIDTH)
    far = weight("far", WIDTH, WIDTH)
    x = graph.apply(ops.Linear(), Tensor("input", (ROWS, WIDTH), role=Role.INPUT), near, name="x")
    for _ in range(3):
        graph.apply(ops.Linear(), x, far, name="y")
    splits = schedule({"": graph}, Placement(BACKENDS, {near: CPU, far: BACKENDS[1].buffer_type})).splits[""]
    assert [(split.backend.name, [node.op.name for node in split.nodes]) for split in splits] == [
        ("CPU", ["Linear"]),
        ("card0", ["Transfer", "Linear", "Linear", "Linear"]),
    ]


def test_an_op_that_a_card_lacks_names_tensor_buffer_op_and_a_suggestion():
    graph = Graph()
    quantized = weight("blk.0.up", WIDTH, 256, dtype=DType.TQ2_0)
    graph.apply(ops.Linear(), Tensor("x", (ROWS, 256), role=Role.INPUT), quantized, name="y")
    with pytest.raises(
        NbllmError, match=r"blk.0.up is in the buffer card0, which cannot run Linear: .*TQ2_0.* -ot "
    ):
        schedule({"": graph}, Placement(BACKENDS, {quantized: BACKENDS[1].buffer_type}))
