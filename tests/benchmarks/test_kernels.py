"""Each op at SmolLM2-135M's sizes, beside PyTorch's equivalent: pytest tests/benchmarks/test_kernels.py"""

import numpy as np
import pytest

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.dtypes import DType
from nbllm.graph import ops, updates
from nbllm.graph.autodiff import differentiate
from nbllm.graph.graph import Node
from tests.backends import cases
from tests.backends.cases import Case, Values
from tests.backends.harness import Problem
from tests.peers.tools import import_peer

TOKENS = 512
CASES = [
    cases.linear(TOKENS, 576, 576),
    cases.linear(TOKENS, 576, 1536),
    cases.linear(TOKENS, 1536, 576),
    cases.linear(TOKENS, 2048, 8192),
    cases.attention([TOKENS], 9, 3, 64),
    cases.attention([4 * TOKENS], 9, 3, 64),
    cases.rope(TOKENS, 9, 64),
    cases.loss(TOKENS, TOKENS, 576, 49152, spread=0.05),
    Case("576", ops.Norm(1e-5), [Values((TOKENS, 576)), Values((576,))]),
    Case("1536", ops.Activation(ops.Curve.SILU), [Values((TOKENS, 1536)), Values((TOKENS, 1536))]),
    Case("49152", ops.GetRows(), [Values((49152, 576)), cases.ids(TOKENS, 49152)]),
]
both_tools = pytest.mark.parametrize("tool", ["nbllm", "pytorch"])


def pytorch_equivalent(torch, op):
    functional = torch.nn.functional

    def attention(q, k, v, *_):
        q, k, v = (x.view(1, len(x), -1, op.head_size).transpose(1, 2) for x in (q, k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def rope(x, table):
        cos, sin = table[:, None].chunk(2, -1)
        heads = x.view(len(x), -1, cos.shape[-1])
        return heads * cos + heads.roll(cos.shape[-1] // 2, -1) * sin

    return {
        ops.Linear: functional.linear,
        ops.Attention: attention,
        ops.Rope: rope,
        ops.OutputLoss: lambda x, weight, targets, _: functional.cross_entropy(x @ weight.T, targets.long()),
        ops.Norm: lambda x, weight: functional.rms_norm(x, weight.shape, weight, op.epsilon),
        ops.Activation: lambda gate, up: functional.silu(gate) * up,
        ops.GetRows: lambda table, rows: functional.embedding(rows, table),
    }[type(op)]


def bound(bench, nodes):
    launches = [bench.bind(node) for node in nodes]
    return lambda: bench.backend.run(launches)


@both_tools
@pytest.mark.parametrize("passes", ["forward", "forward+backward"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_op(benchmark, case, passes, tool):
    benchmark.group, benchmark.name = f"{case.id} {passes}", tool
    problem, backward = Problem(case, CpuBackend()), passes != "forward"
    output = problem.outputs[0]
    if tool == "nbllm":
        nodes = problem.graph.nodes
        if backward:
            upstream = problem.place(np.full(output.shape, 0.01, np.float32))
            graph, _ = differentiate(
                problem.graph, output, upstream, [problem.inputs[at] for at in problem.trained]
            )
            nodes = graph.nodes[isinstance(case.op, ops.OutputLoss) :]  # its backward op includes the forward
        benchmark(bound(problem.bench, nodes))
        assert np.isfinite(problem.bench.read(output)).all()
        return
    torch = import_peer("torch")
    function, inputs = (
        pytorch_equivalent(torch, case.op),
        [torch.tensor(problem.bench.read(x)) for x in problem.inputs],
    )
    trained = [inputs[at].requires_grad_(backward) for at in problem.trained]
    upstream = torch.full_like(function(*inputs), 0.01)
    result = benchmark(
        lambda: (
            torch.autograd.grad(function(*inputs), trained, upstream)[0] if backward else function(*inputs)
        )
    )
    assert result.isfinite().all()


@both_tools
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_optimizer_step(benchmark, optimizer, tool):
    benchmark.group, benchmark.name = optimizer, tool
    ones = np.ones((49152, 576), np.float32)
    if tool == "nbllm":
        problem = Problem(Case("", ops.Copy(), [Values((1,))]), CpuBackend())
        op, count = (updates.AdamW(), 3) if optimizer == "AdamW" else (updates.Sgd(), 1)
        outputs = (*(problem.place(ones) for _ in range(count)), problem.place(np.zeros(1)))
        rates, key = problem.place(np.float32([1e-3, 1, 1, 1, 1])), problem.place(np.zeros(1), DType.I32)
        benchmark(bound(problem.bench, [Node(op, outputs, (problem.place(ones), rates, key))]))
        weight = problem.bench.read(outputs[0])
    else:
        torch = import_peer("torch")
        weight = torch.tensor(ones, requires_grad=True)
        weight.grad = torch.tensor(ones)
        benchmark(getattr(torch.optim, optimizer)([weight], 1e-3, fused=True).step)
    assert (weight < 1).all()
