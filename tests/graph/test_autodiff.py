"""The sums of gradients across a graph. Single ops are checked in tests/backends."""

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Graph, Node
from nbllm.graph.passes import interleave, prune, recompute
from nbllm.graph.tensor import Role, Tensor
from nbllm.graph.updates import Sgd
from tests.backends import reference
from tests.backends.harness import Bench, assert_close

SHAPES = {"x": (5, 6), "w": (6, 6), "fused": (18, 6)}


class OnGraph:
    def __init__(self):
        self.graph = Graph()

    def linear(self, *inputs):
        return self.graph.apply(ops.Linear(), *inputs, name="linear")

    def swiglu(self, *inputs):
        return self.graph.apply(ops.Activation(ops.Curve.SILU), *inputs, name="swiglu")

    rows = staticmethod(Tensor.rows)
    columns = staticmethod(Tensor.columns)


class OnArrays:
    linear = staticmethod(lambda *inputs: reference.linear(*inputs)[0])
    swiglu = staticmethod(lambda *inputs: reference.activation(*inputs, curve=ops.Curve.SILU, limit=0)[0])
    rows = staticmethod(lambda x, start, stop: x[start:stop])
    columns = staticmethod(lambda x, start, stop: x[:, start:stop])


def weight_used_twice(on, x, w):
    return on.linear(on.swiglu(on.linear(x, w), x), w)


def one_tensor_as_both_inputs(on, x):
    return on.swiglu(x, x)


def residual_is_also_the_input(on, x, w):
    return on.swiglu(on.linear(x, w, x), x)


def residual_feeds_two_branches(on, x, w):
    first = on.linear(on.swiglu(x, x), w, x)
    second = on.linear(x, w, x)
    return on.swiglu(on.linear(first, w, second), first)


def overlapping_views_of_a_weight(on, x, fused):
    q = on.rows(fused, 0, 6)
    k = on.rows(on.rows(fused, 2, 16), 2, 8)
    return on.swiglu(on.linear(x, q), on.linear(x, k))


def views_of_an_activation(on, x, fused):
    qkv = on.linear(x, fused)
    return on.swiglu(on.columns(qkv, 0, 6), on.columns(qkv, 12, 18))


@pytest.mark.parametrize(
    "function",
    [
        weight_used_twice,
        one_tensor_as_both_inputs,
        residual_is_also_the_input,
        residual_feeds_two_branches,
        overlapping_views_of_a_weight,
        views_of_an_activation,
    ],
)
def test_gradients_equal_finite_differences(function):
    random = np.random.default_rng(0)
    bench = Bench(CpuBackend())
    on = OnGraph()
    names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
    values = {name: random.normal(size=SHAPES[name]).astype(np.float32).astype(float) for name in names}
    tensors = {name: Tensor(name, SHAPES[name], role=Role.WEIGHT) for name in names}
    output = function(on, **tensors)
    upstream = output.like("upstream", Role.INPUT)
    upstream_values = random.normal(size=output.shape)
    graph, gradients = differentiate(on.graph, output, upstream, list(tensors.values()))
    graph.check()
    bench.write(upstream, upstream_values)
    for name in names:
        bench.write(tensors[name], values[name])
    bench.run(graph.nodes)

    for name in names:
        expected = np.zeros(SHAPES[name])
        for at in np.ndindex(expected.shape):
            nudged = values[name].astype(complex)
            nudged[at] += 1e-30j
            expected[at] = (
                function(OnArrays, **values | {name: nudged}).imag * upstream_values
            ).sum() / 1e-30
        assert_close(bench.read(gradients[tensors[name]]), expected, 1e-5)


def chain(length):
    on = OnGraph()
    x = Tensor("x", (5, 6), role=Role.INPUT)
    weights = [Tensor(f"w{at}", (6, 6), role=Role.WEIGHT) for at in range(length)]
    for weight in weights:
        x = on.linear(x, weight)
    return on.graph, x, x.like("upstream", Role.INPUT), weights


def test_a_graph_may_be_far_deeper_than_the_stack():
    graph, gradients = differentiate(*chain(20_000))
    assert len(gradients) == 20_000
    assert len(graph.nodes) == 3 * 20_000 - 1


def test_the_backward_pass_stops_at_the_lowest_parameter():
    forward, output, upstream, weights = chain(5)
    graph, _ = differentiate(forward, output, upstream, [weights[3]])
    assert [node.op.name for node in graph.nodes[5:]] == ["LinearBackwardInput", "LinearBackwardWeight"]


def test_a_parameter_that_would_get_no_gradient_is_an_error():
    forward, output, upstream, weights = chain(2)
    with pytest.raises(ValueError, match=r"does not depend on .*stray"):
        differentiate(forward, output, upstream, [*weights, Tensor("stray", (1,))])


def test_a_step_runs_once_its_weight_is_done_with():
    forward, output, upstream, weights = chain(3)
    graph, gradients = differentiate(forward, output, upstream, weights)
    steps = [Node(Sgd(), (weight,), (gradient,)) for weight, gradient in gradients.items()]
    nodes = interleave(graph, [[step] for step in steps]).nodes
    names = [node.op.name.removeprefix("LinearBackward") for node in nodes[3:]]
    assert names == ["Input", "Weight", "Sgd", "Input", "Weight", "Sgd", "Weight", "Sgd"]


def test_recomputation_repeats_only_what_the_backward_pass_reads_within_a_span():
    forward, output, upstream, weights = chain(9)
    graph, _ = differentiate(forward, output, upstream, weights)
    nodes = recompute(graph, [range(3), range(3, 6), range(6, 9)], 9).nodes
    repeated = [weights.index(node.inputs[1]) for node in nodes[9:] if node.op.name == "Linear"]
    assert repeated == [3, 4, 0, 1]
    read_later = {tensor for node in nodes[9:] for tensor in node.inputs}
    assert [at for at in range(9) if forward.nodes[at].outputs[0] in read_later] == [2, 5, 6, 7]


def test_pruning_keeps_what_is_read_and_what_lasts():
    unread = Tensor("unread", (1,))
    read = Tensor("read", (1,))
    result = Tensor("r", (1,), role=Role.RESULT)
    dead = [Node(ops.Zero(), (unread,)), Node(ops.Zero(), (result,))]
    live = [
        Node(ops.Zero(), (read,)),
        Node(ops.Zero(), (result,)),
        Node(ops.Copy(), (result,), (read,), True),
    ]
    assert prune(Graph(dead + live)).nodes == live


def test_reading_an_unwritten_temporary_is_an_error():
    with pytest.raises(ValueError, match="Copy reads x"):
        Graph([Node(ops.Copy(), (Tensor("y", (1,)),), (Tensor("x", (1,)),))]).check()


def test_shape_rules_stop_a_mismatch_before_a_kernel_sees_it():
    with pytest.raises(ValueError, match=r"x\[5, 6\].*should be \[5, 7\]"):
        OnGraph().linear(Tensor("x", (5, 6)), Tensor("w", (3, 7)))


def test_an_in_place_op_is_refused_by_name():
    graph = Graph()
    table = Tensor("table", (4, 6), role=Role.STATE)
    x = Tensor("x", (2, 6), role=Role.WEIGHT)
    graph.nodes.append(Node(ops.SetRows(), (table,), (x, Tensor("first", (1,), DType.I32))))
    y = graph.apply(ops.Copy(), table, name="y")
    with pytest.raises(ValueError, match=r"SetRows changes .*table.* in place"):
        differentiate(graph, y, y.like("dy"), [x])
