"""The gated activation. Every matrix is (T, C)."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import ONE
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import In, Out
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

SATURATED = float32(-80)


@device
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + math.exp(-(SATURATED if x < SATURATED else x)))


@kernel
def swiglu(y: Out, gate: In, up: In) -> None:
    for t in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            g = gate[t, j]
            y[t, j] = g * sigmoid(g) * up[t, j]


@kernel
def swiglu_backward(dgate: Out, dup: Out, dy: In, gate: In, up: In) -> None:
    for t in range(cuda.blockIdx.x, dy.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, dy.shape[1], THREADS):
            g, d = gate[t, j], dy[t, j]
            s = sigmoid(g)
            dgate[t, j] = d * up[t, j] * s * (ONE + g * (ONE - s))
            dup[t, j] = d * g * s


@implements(ops.SwiGlu)
def _swiglu(node: Node, *arrays: CardArray) -> Launch:
    return swiglu.bind_rows(arrays[0].rows, *arrays)


@implements(ops.SwiGluBackward)
def _swiglu_backward(node: Node, *arrays: CardArray) -> Launch:
    return swiglu_backward.bind_rows(arrays[0].rows, *arrays)
