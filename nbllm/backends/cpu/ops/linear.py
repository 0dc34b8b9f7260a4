"""A linear layer's three products."""

import numpy as np

from nbllm.backends.cpu.compiler import implements
from nbllm.backends.cpu.gemm.kept import KeptWeights
from nbllm.backends.cpu.gemm.matmul import bind_matmul, matmul_scratch
from nbllm.dtypes import Array
from nbllm.graph import ops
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


@implements(ops.LinearBackwardWeight, matmul_scratch)
def _backward_weight(
    node: Node, dweight: Array, dy: Array, x: Array, *scratch: Array, products: Products = "f32"
) -> Launch:
    addend = dweight if node.accumulate else None
    return bind_matmul(dweight, dy.T, x, scratch, addend=addend, products=products)
