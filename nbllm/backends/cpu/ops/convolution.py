"""The short causal convolution. Its weight is transposed into `taps` (K, C), so that lanes are channels."""

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, kernel
from nbllm.backends.cpu.gemm.tile import transpose_block
from nbllm.backends.cpu.simd.vector import load, splat, store
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.signatures import In, Ints, Out
from nbllm.dtypes import Array
from nbllm.graph import recurrent
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def convolution(y: Out, x: In, weight: In, starts: Ints, taps: Out, direction: int) -> None:
    transpose_block(taps, weight)
    for index in prange(len(y)):
        t = np.int64(index)
        for j in range(0, y.shape[1], WIDTH):
            total = splat(0.0)
            for distance in range(len(taps)):
                other = t + direction * distance
                if other < len(y) and starts[max(t, other)] <= min(t, other):
                    total = total + load(x, other, j) * load(taps, len(taps) - 1 - distance, j)
            store(y, t, j, total)


@kernel
def convolution_backward_weight(dweight: Out, dy: In, x: In, starts: Ints, taps: Out) -> None:
    for vector in prange((x.shape[1] + WIDTH - 1) // WIDTH):
        j = np.int64(vector) * WIDTH
        for distance in range(len(taps)):
            total = splat(0.0)
            for t in range(len(x)):
                if starts[t] <= t - distance:
                    total = total + load(dy, t, j) * load(x, t - distance, j)
            store(taps, len(taps) - 1 - distance, j, total)
    transpose_block(dweight, taps)


@implements(recurrent.Convolution, lambda node, _: [node.inputs[1].shape[::-1]])
def _convolution(node: Node[recurrent.Convolution], *arrays: Array) -> Launch:
    return convolution.bind(*arrays, 1 if node.op.reverse else -1)


@implements(recurrent.ConvolutionBackwardWeight, lambda node, _: [node.outputs[0].shape[::-1]])
def _backward_weight(node: Node, *arrays: Array) -> Launch:
    return convolution_backward_weight.bind(*arrays)
