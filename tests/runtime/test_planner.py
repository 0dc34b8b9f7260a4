import itertools
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.formats.gguf_reader import read_gguf
from nbllm.graph import ops
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.inference.scoring import Scoring, TokenLosses
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.planning.placement import Machine
from nbllm.runtime.backend import CPU, CPU_MAPPED
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.settings import RunSettings
from nbllm.training.step import GRADIENTS
from tests.support import TINY
from tests.training.steps import adamw_step


@given(st.data())
def test_tensors_that_are_alive_together_never_overlap(data):
    tensors = [Tensor("input", (3,), role=Role.INPUT)]
    nodes = []
    for _ in range(data.draw(st.integers(1, 40))):
        inputs = tuple(data.draw(st.lists(st.sampled_from(tensors), max_size=3)))
        role = data.draw(st.sampled_from([Role.TEMPORARY] * 5 + [Role.STATE]))
        tensors.append(Tensor("t", (data.draw(st.integers(1, 200)),), role=role))
        nodes.append(Node(ops.Copy(), (tensors[-1],), inputs))
    plan = plan_memory(schedule({"graph": Graph(nodes)}, Placement([CpuBackend()])))
    offsets = plan.lasting | plan.temporaries["graph"]
    uses = {tensor: [at for at, node in enumerate(nodes) if tensor in node.tensors] for tensor in offsets}
    for at in range(len(nodes)):
        alive = [t for t in offsets if t.role is not Role.TEMPORARY or uses[t][0] <= at <= uses[t][-1]]
        spans = sorted((offsets[tensor], offsets[tensor] + tensor.nbytes) for tensor in alive)
        assert all(start % 64 == 0 for start, _ in spans)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        assert spans[-1][1] <= plan.scratch_offset(CPU)


def test_a_chain_of_any_length_needs_room_for_two_tensors():
    graph = Graph()
    x = Tensor("x", (1024,), role=Role.INPUT)
    for _ in range(100):
        x = graph.apply(ops.Copy(), x, name="y")
    assert (
        plan_memory(schedule({"graph": graph}, Placement([CpuBackend()]))).usage[CPU]["activations"]
        == 2 * 4096
    )


def test_scoring_uses_the_weights_where_they_lie():
    body = Body(Weights(read_gguf(TINY)), 64)
    plan = Machine(RunSettings()).place(Scoring(TokenLosses(body))).memory
    assert {plan.schedule.homes[weight] for weight in body.weights.values()} == {CPU_MAPPED}
    assert plan.usage[CPU]["weights"] == 64  # RoPE's frequencies


def training_plan(rows):
    step = adamw_step(read_gguf(TINY), rows)
    return plan_memory(schedule(step.graphs, Placement([CpuBackend()])))


def test_memory_is_linear_in_the_context():
    assert training_plan(32_768).total < 8.01 * training_plan(4096).total


def test_a_step_allocates_no_arrays():
    program = Program(training_plan(512))
    program.run(GRADIENTS)
    tracemalloc.start()
    program.run(GRADIENTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000  # the smallest activation has 131,072 bytes
