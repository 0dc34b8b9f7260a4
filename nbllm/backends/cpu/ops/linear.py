"""A linear layer's three products."""

import numpy as np

from nbllm.backends.cpu.compiler import implements
from nbllm.backends.cpu.gemm.choice import bind_matmul
from nbllm.backends.cpu.gemm.matmul import Branch, matmul_scratch
from nbllm.backends.cpu.gemm.micro_kernels import FLOAT32
from nbllm.backends.cpu.gemm.panels import KeptWeights, panels_shape
from nbllm.dtypes import Array, Shape
from nbllm.graph import branches, ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products


@implements(ops.Linear, matmul_scratch, weight=1)
def _linear(
    node: Node,
    y: Array,
    x: Array,
    weight: Array,
    *rest: Array,
    products: Products = "f32",
    kept: KeptWeights | None = None,
) -> Launch:
    has_addend = len(node.inputs) > 2
    addend = np.broadcast_to(rest[0], y.shape) if has_addend else None
    scratch = rest[1:] if has_addend else rest
    return bind_matmul(y, x, weight, scratch, node.inputs[1].dtype, True, addend, products, kept)


@implements(ops.LinearBackwardInput, matmul_scratch, weight=1)
def _backward_input(
    node: Node,
    dx: Array,
    dy: Array,
    weight: Array,
    *scratch: Array,
    products: Products = "f32",
    kept: KeptWeights | None = None,
) -> Launch:
    addend = dx if node.accumulate else None
    return bind_matmul(dx, dy, weight, scratch, node.inputs[1].dtype, False, addend, products, kept)


def _branch_scratch(node: Node, workers: int) -> list[Shape]:
    factor = panels_shape(node.inputs[2].shape[1], node.outputs[0].shape[1], FLOAT32)
    return [*matmul_scratch(node, workers), factor]


@implements(branches.LinearWithBranch, _branch_scratch, weight=(1, 3))
@implements(branches.LinearBackwardInputWithBranch, _branch_scratch, weight=(1, 3))
def _with_branch(
    node: Node, y: Array, *arrays: Array, products: Products = "f32", kept: KeptWeights | None = None
) -> Launch:
    x, weight, thin, factor, *addends = arrays[: len(node.inputs)]
    *scratch, panels = arrays[len(node.inputs) :]
    is_forward = isinstance(node.op, branches.LinearWithBranch)
    addend = np.broadcast_to(addends[0], y.shape) if addends else y if node.accumulate else None
    branch = Branch(thin, factor, node.inputs[3].dtype, panels)
    return bind_matmul(
        y, x, weight, scratch, node.inputs[1].dtype, is_forward, addend, products, kept, branch
    )


@implements(ops.LinearBackwardWeight, matmul_scratch)
def _backward_weight(
    node: Node, dweight: Array, dy: Array, x: Array, *scratch: Array, products: Products = "f32"
) -> Launch:
    addend = dweight if node.accumulate else None
    return bind_matmul(dweight, dy.T, x, scratch, addend=addend, products=products)
