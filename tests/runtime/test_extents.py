"""A graph that is planned for a full batch runs on the first rows of a shorter one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbllm
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.formats.gguf_reader import read_gguf
from nbllm.graph import ops
from nbllm.graph.extent import PARTS, ROW_UNIT, Extent, Rows
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.inference.scoring import SCORE, TokenLosses
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.runtime.backend import CPU
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import KEPT_EXTENTS, Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.text.batches import Batch, Segment
from nbllm.training.step import GRADIENTS
from tests.models.zoo import RECURRENT, ZOO, random_gguf
from tests.support import HARBOUR, TINY
from tests.training.steps import adamw_step


@given(st.integers(1, 5000), st.floats(0, 1))
def test_an_extent_holds_its_tokens_and_little_more(capacity, share):
    tokens = int(share * capacity)
    rows = Extent.covering(tokens, tokens, capacity).size(Rows(capacity))
    assert max(1, tokens) <= rows <= min(capacity, tokens + capacity / PARTS + ROW_UNIT)


@pytest.mark.parametrize("name", ZOO)
def test_a_shortened_step_has_the_shapes_of_one_built_for_fewer_rows(tmp_path, name):
    """No shape rule may drop the mark on a size, or give it to a size that is fixed."""
    model = read_gguf(random_gguf(tmp_path / "model.gguf", name))
    long, short = (adamw_step(model, rows).graphs[GRADIENTS].nodes for rows in (128, 48))
    for ours, expected in zip(map(Extent.covering(48, 48, 128).node, long), short, strict=True):
        assert [x.shape for x in ours.tensors] == [x.shape for x in expected.tensors], ours.op.name


@pytest.mark.parametrize("name", ZOO)
def test_the_last_block_finishes_only_the_scored_rows(tmp_path, name):
    ending_in_attention = {"block_count": 4} if name in RECURRENT else {}
    if name in RECURRENT and not name.startswith("qwen35"):
        ending_in_attention["attention.head_count_kv"] = [0, 2, 0, 2]
    if name == "nemotron_h":
        ending_in_attention["feed_forward_length"] = [0, 0, 96, 0]
    model = read_gguf(random_gguf(tmp_path / "model.gguf", name, **ending_in_attention))
    forward = TokenLosses(Body(Weights(model), 128, 128))
    nodes = map(Extent.covering(128, 16, 128).node, forward.graph.nodes)
    *earlier, last = (x.outputs[0].shape[0] for x in nodes if x.outputs[0].name.endswith("attn_output"))
    assert (set(earlier), last) == ({128}, 16)

    program = Program(plan_memory(schedule({SCORE: forward.graph}, Placement([CpuBackend(1)]))))
    tokens = np.random.default_rng(0).integers(261, size=129)
    few = np.arange(128) % 9 == 5
    of_all, _ = forward.run(program, SCORE, Batch([Segment(tokens, np.ones(128, bool))], 128))
    of_few, _ = forward.run(program, SCORE, Batch([Segment(tokens, few)], 128))
    np.testing.assert_allclose(of_few, of_all[few], rtol=1e-6)


def doubling(backend):
    x = Tensor("x", (Rows(128), 3), role=Role.INPUT)
    graph = Graph()
    y = graph.apply(ops.Copy(2.0), x, name="y")
    y.role = Role.RESULT
    return x, y, plan_memory(schedule({"double": graph}, Placement([backend])))


def test_a_short_run_touches_only_its_rows():
    x, y, plan = doubling(CpuBackend(1))
    program = Program(plan)
    program.write(x, np.ones(x.shape, np.float32))
    program.run("double", Extent.covering(20, 0, 128))
    assert program.read(y)[:, 0].tolist() == [2] * 32 + [0] * 96
    program.run("double")
    assert (program.read(y) == 2).all()


def test_only_the_latest_extents_stay_bound():
    timings = []  # one for each time that the graph's one node is bound
    program = Program(doubling(CpuBackend(1))[2], timings)
    extents = [Extent(1 + at % PARTS, 1 + at // PARTS) for at in range(KEPT_EXTENTS + 1)]
    for extent in *extents, *extents[1:], extents[0]:
        program.run("double", extent)
    assert len(timings) == 1 + len(extents) + 1


def test_the_plan_has_room_for_the_scratch_space_of_shorter_runs():
    class Splitting(CpuBackend):
        def scratch(self, node):
            return [Tensor("scratch", (2**14 // node.outputs[0].shape[0],))]

    assert doubling(Splitting(1))[2].usage[CPU]["scratch"] == 4 * 2**14 // 16


def test_a_short_last_batch_costs_only_its_tokens():
    def operations(chunks):
        settings = nbllm.PerplexitySettings(context=65, chunks=chunks, micro_batch_size=128, profile=True)
        profile = nbllm.perplexity(TINY, HARBOUR, settings).profile
        return next(each.operations for each in profile if each.op == "Linear")

    assert operations(3) == pytest.approx(1.5 * operations(2))
