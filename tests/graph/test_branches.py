"""Which of LoRA's products are joined with their weights'."""

from collections import Counter

import pytest

from nbllm.graph import ops
from nbllm.graph.branches import join_branches
from nbllm.graph.graph import Graph, Node
from nbllm.graph.tensor import Role, Tensor


def adapted(rank=4):
    graph = Graph()
    x = Tensor("x", (8, 64), role=Role.STATE)
    weight, a, b = (Tensor("w", shape, role=Role.WEIGHT) for shape in ((48, 64), (rank, 64), (48, rank)))
    base = graph.apply(ops.Linear(), x, weight, name="base")
    thin = graph.apply(ops.Linear(), x, a, name="thin")
    graph.apply(ops.Linear(), thin, b, base, name="y")
    return graph.nodes, x, base


def names(nodes, own=None):
    return Counter(node.op.name for node in join_branches(nodes, nodes if own is None else own))


def test_a_thin_branch_joins_its_weight():
    assert names(adapted()[0]) == {"Linear": 1, "LinearWithBranch": 1}


@pytest.mark.parametrize("obstacle", ["rank", "device", "changed input", "second reader"])
def test_nothing_is_joined_where_that_would_change_the_result_or_not_pay(obstacle):
    nodes, x, base = adapted(rank=33 if obstacle == "rank" else 4)
    if obstacle == "changed input":
        nodes.insert(1, Node(ops.Zero(), (x,)))
    if obstacle == "second reader":
        nodes.append(Node(ops.Copy(), (base.like("copy"),), (base,)))
    assert names(nodes, nodes[1:] if obstacle == "device" else None)["Linear"] == 3
