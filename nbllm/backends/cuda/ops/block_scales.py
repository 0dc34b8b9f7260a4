"""Multiplies the scales of a quantized weight's blocks, so that they can train. A block takes a row."""

from numpy import float32, int32, int64, uint8

from nbllm.backends.cuda.compiler import THREADS, hardware, implements, kernel
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.reductions import WARP, WARPS, ZERO, lanes_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import decode
from nbllm.backends.signatures import Bytes, In, Out, OutBytes
from nbllm.dtypes.block_scales import SCALE_FIELDS
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch


@kernel
def rescale(
    y: OutBytes, weight: Bytes, factors: In, block_bytes: int, first_byte: int, per_block: int
) -> None:
    """A thread writes one byte at a time, so the two bytes of a scale each compute it."""
    for i in range(cuda.blockIdx.x, y.shape[0], cuda.gridDim.x):
        for j in range(cuda.threadIdx.x, y.shape[1], THREADS):
            byte = int64(weight[i, j])
            place = j % block_bytes - first_byte
            if 0 <= place < 2 * per_block:
                at = j - (place & 1)
                factor = factors[i, j // block_bytes * per_block + (place >> 1)]
                bits = decode.scaled_f16(int64(weight[i, at]) | int64(weight[i, at + 1]) << 8, factor)
                byte = bits >> 8 * (place & 1) & 255
            y[i, j] = byte


@kernel
def rescale_backward(
    dfactors: Out, dy: In, weight: Bytes, dtype: int, block_values: int, per_block: int
) -> None:
    """A warp takes one of the weight's blocks at a time."""
    warp = cuda.threadIdx.x // WARP
    lane = cuda.threadIdx.x % WARP
    for i in range(cuda.blockIdx.x, dy.shape[0], cuda.gridDim.x):
        row = hardware.row_as(weight, i, uint8)
        for block in range(warp, dy.shape[1] // block_values, WARPS):
            by_scale = by_offset = ZERO
            for j in range(block * block_values + lane, (block + 1) * block_values, WARP):
                code, scale, offset = decode.decode_run(dtype, row, j >> 4, j & 15)
                by_scale += dy[i, j] * float32(int32(code)) * scale
                by_offset += dy[i, j] * offset
            by_scale = lanes_sum(by_scale, WARP)
            by_offset = lanes_sum(by_offset, WARP)
            if lane < per_block:
                dfactors[i, block * per_block + lane] = by_offset if lane else by_scale


@implements(ops.Rescale, weight=0, writes_weight=True)
def _rescale(node: Node, y: CardArray, weight: CardArray, factors: CardArray) -> Launch:
    fields = SCALE_FIELDS[node.inputs[0].dtype]
    return rescale.bind_rows(
        y.rows, y, weight, factors, fields.block_bytes, fields.first_byte, fields.per_block
    )


@implements(ops.RescaleBackward, weight=1)
def _rescale_backward(node: Node, dfactors: CardArray, dy: CardArray, weight: CardArray) -> Launch:
    fields = SCALE_FIELDS[dtype := node.inputs[1].dtype]
    arguments = dfactors, dy, weight, int(dtype), fields.block_values, fields.per_block
    return rescale_backward.bind_rows(dy.rows, *arguments)
