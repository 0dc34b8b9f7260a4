"""The short causal convolution. A thread has a channel."""

from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import In, Ints, Out
from nbllm.graph import recurrent
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def convolution(y: Out, x: In, weight: In, starts: Ints, direction: int) -> None:
    taps = weight.shape[1]
    for t in range(cuda.blockIdx.x, len(y), cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            total = ZERO
            for distance in range(taps):
                other = t + direction * distance
                if other < len(y) and starts[max(t, other)] <= min(t, other):
                    total += x[other, j] * weight[j, taps - 1 - distance]
            y[t, j] = total


@kernel
def convolution_backward_weight(dweight: Out, dy: In, x: In, starts: Ints) -> None:
    """The grid is (runs of channels, taps)."""
    j = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    distance = cuda.blockIdx.y
    total = ZERO
    if j < len(dweight):
        for t in range(len(x)):
            if starts[t] <= t - distance:
                total += dy[t, j] * x[t - distance, j]
        dweight[j, dweight.shape[1] - 1 - distance] = total


@implements(recurrent.Convolution)
def _convolution(node: Node[recurrent.Convolution], *arrays: CardArray) -> Launch:
    return convolution.bind_rows(arrays[0].rows, *arrays, 1 if node.op.reverse else -1)


@implements(recurrent.ConvolutionBackwardWeight)
def _backward_weight(node: Node, *arrays: CardArray) -> Launch:
    channels, taps = arrays[0].shape
    return convolution_backward_weight.bind((-(-channels // THREADS), taps), *arrays)
