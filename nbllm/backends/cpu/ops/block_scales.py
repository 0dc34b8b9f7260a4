"""Multiplies the scales of a quantized weight's blocks, so that they can train."""

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import implements, kernel
from nbllm.backends.cpu.simd.weights import (
    add_run_products,
    decode,
    row_pointer,
    run_lanes,
    run_values,
    sum_run,
    zero_run,
)
from nbllm.backends.signatures import Bytes, In, Out, OutBytes
from nbllm.dtypes import Array
from nbllm.dtypes.block_scales import SCALE_FIELDS
from nbllm.dtypes.decoders import RUN
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

ZERO = np.float32(0)


@kernel
def rescale(
    y: OutBytes, weight: Bytes, factors: In, block_bytes: int, first_byte: int, per_block: int
) -> None:
    for index in prange(len(y)):
        i = np.int64(index)
        target = row_pointer(y, i, np.uint8)
        source = row_pointer(weight, i, np.uint8)
        for j in range(y.shape[1]):
            target[j] = source[j]
        for block in range(y.shape[1] // block_bytes):
            for field in range(per_block):
                at = block * block_bytes + first_byte + 2 * field
                stored = np.int64(source[at]) | np.int64(source[at + 1]) << 8
                bits = decode.scaled_f16(stored, factors[i, block * per_block + field])
                target[at] = bits & 255
                target[at + 1] = bits >> 8


@kernel
def rescale_backward(dfactors: Out, dy: In, weight: Bytes, dtype: int, runs: int, per_block: int) -> None:
    """A block has so many `runs`."""
    for index in prange(len(dy)):
        i = np.int64(index)
        row = row_pointer(weight, i, np.uint8)
        upstream = row_pointer(dy, i, np.float32)
        for block in range(dfactors.shape[1] // per_block):
            by_scale = by_offset = zero_run()
            for run in range(block * runs, (block + 1) * runs):
                codes, scale, offset = decode.decode_run(dtype, row, run, run_lanes())
                by_scale = add_run_products(by_scale, run_values((codes, scale, ZERO)), upstream, run * RUN)
                by_offset = add_run_products(
                    by_offset, run_values((codes, ZERO, offset)), upstream, run * RUN
                )
            dfactors[i, block * per_block] = sum_run(by_scale)
            if per_block == 2:
                dfactors[i, block * per_block + 1] = sum_run(by_offset)


@implements(ops.Rescale, weight=0, writes_weight=True)
def _rescale(node: Node, y: Array, weight: Array, factors: Array) -> Launch:
    fields = SCALE_FIELDS[node.inputs[0].dtype]
    return rescale.bind(y, weight, factors, fields.block_bytes, fields.first_byte, fields.per_block)


@implements(ops.RescaleBackward, weight=1)
def _rescale_backward(node: Node, dfactors: Array, dy: Array, weight: Array) -> Launch:
    fields = SCALE_FIELDS[dtype := node.inputs[1].dtype]
    return rescale_backward.bind(
        dfactors, dy, weight, int(dtype), fields.block_values // RUN, fields.per_block
    )
