"""The gated activation. Every matrix is (T, C)."""

from numba import prange

from nbllm.backends.cpu.compiler import implements, inline, kernel
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.vector import Vector, exp, load, store
from nbllm.backends.signatures import In, Out
from nbllm.dtypes import Array
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@kernel
def swiglu(y: Out, gate: In, up: In) -> None:
    for t in prange(y.shape[0]):
        for j in range(0, y.shape[1], WIDTH):
            g = load(gate, t, j)
            store(y, t, j, g * sigmoid(g) * load(up, t, j))


@kernel
def swiglu_backward(dgate: Out, dup: Out, dy: In, gate: In, up: In) -> None:
    for t in prange(dy.shape[0]):
        for j in range(0, dy.shape[1], WIDTH):
            g, d = load(gate, t, j), load(dy, t, j)
            s = sigmoid(g)
            store(dgate, t, j, d * load(up, t, j) * s * (1.0 + g * (1.0 - s)))
            store(dup, t, j, d * g * s)


@implements(ops.SwiGlu)
def _swiglu(node: Node, *arrays: Array) -> Launch:
    return swiglu.bind(*arrays)


@implements(ops.SwiGluBackward)
def _swiglu_backward(node: Node, *arrays: Array) -> Launch:
    return swiglu_backward.bind(*arrays)
