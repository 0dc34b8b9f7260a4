"""The output projection and the cross-entropy, over one chunk of rows at a time."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numba import prange

from nbllm.backends.cpu.activation import soft_cap
from nbllm.backends.cpu.compiler import implements, kernel
from nbllm.backends.cpu.matmul import bind_matmul, matmul_scratch
from nbllm.backends.cpu.partition import padded
from nbllm.backends.cpu.rows import zero
from nbllm.backends.cpu.target import WIDTH
from nbllm.backends.cpu.tile import LINE
from nbllm.backends.cpu.vector import (
    exp,
    lane_numbers,
    load,
    max_lane,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
    where,
)
from nbllm.backends.signatures import Floats, Ints, Out, OutFloats, OutInts
from nbllm.dtypes import Array, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch
from nbllm.runtime.precision import Products

#: Enough rows to repay packing the whole output matrix. Its gradient is also rewritten for each chunk, so
#: there twice as many pay, while the logits stay a small part of what training the matrix takes.
CHUNK_ROWS = 256
#: A chunk is larger than the caches, so the first pass over a row asks for the logits this far ahead.
AHEAD = 1024


@kernel
def cross_entropy(
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    vocabulary: int,
    cap: float,
    backward: bool,
) -> None:
    """logits (rows, V padded to whole vectors) are replaced by their gradient, if `backward`."""
    columns, bend = logits.shape[1], 1 / (cap * cap) if cap else 0.0
    for t in prange(logits.shape[0]):
        for j in range(0, columns if cap else 0, WIDTH):
            store(logits, t, j, soft_cap(load(logits, t, j), cap))
        for j in range(vocabulary, columns):
            logits[t, j] = -math.inf
        peaks, places = splat(-math.inf), splat(0.0)
        for j in range(0, columns, WIDTH):
            for line in range(j, j + WIDTH, LINE):
                prefetch(logits, t, line + AHEAD)
            places = where(peaks < load(logits, t, j), float(j), places)
            peaks = maximum(load(logits, t, j), peaks)
        peak = max_lane(peaks)
        top[t] = -max_lane(
            where(peaks < peak, -float(columns), 0.0 - places - lane_numbers())
        )  # first on a tie
        shortfall = peak - logits[t, targets[t]]
        totals = splat(0.0)
        keeps_weights = backward and not cap  # a cap's slope needs the logits once more
        at_target = dlosses[t] * (1 - logits[t, targets[t]] * bend * logits[t, targets[t]])
        for j in range(0, columns, WIDTH):
            weights = exp(load(logits, t, j) - peak)
            totals = totals + weights
            if keeps_weights:
                store(logits, t, j, weights)
        total = sum_lanes(totals)
        losses[t] = math.log(total) + shortfall
        if backward:
            factor = dlosses[t] / total
            for j in range(0, vocabulary, WIDTH):
                value = load(logits, t, j)
                if keeps_weights:
                    store(logits, t, j, value * factor)
                else:
                    store(logits, t, j, exp(value - peak) * factor * (1.0 - value * bend * value))
            logits[t, targets[t]] -= at_target


def _scratch(node: Node, workers: int) -> list[Shape]:
    x, weight = node.inputs[:2]
    rows = min(x.shape[0], CHUNK_ROWS * (2 if isinstance(node.op, ops.OutputLossBackward) else 1))
    # The extra vector keeps the rows of a round-sized vocabulary out of each other's cache sets.
    return [(rows, padded(weight.shape[0]) + WIDTH), *matmul_scratch(node, workers)]


@implements(ops.OutputLoss, _scratch, weight=1)
@implements(ops.OutputLossBackward, _scratch, weight=1)
@implements(ops.OutputLossBackwardInput, _scratch, weight=1)
def _output_loss(node: Node[ops.OutputLoss], *arrays: Array, products: Products = "f32") -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, weight, targets, count, *upstream = arrays[len(node.outputs) : len(node.tensors)]
    chunk, *scratch = arrays[len(node.tensors) :]
    dtype, vocabulary = node.inputs[1].dtype, weight.shape[0]
    dlosses = upstream[0] if upstream else losses

    def bind_chunk(start: int, stop: int) -> Sequence[Launch]:
        rows, padded_logits = slice(start, stop), chunk[: stop - start]
        logits = padded_logits[:, :vocabulary]
        launches = [
            bind_matmul(logits, x[rows], weight, scratch, dtype, transpose_b=True, products=products),
            cross_entropy.bind(
                losses[rows],
                top[rows],
                padded_logits,
                targets[rows],
                dlosses[rows],
                vocabulary,
                node.op.cap,
                bool(gradients),
            ),
        ]
        for dx in gradients[:1]:
            launches.append(bind_matmul(dx[rows], logits, weight, scratch, dtype, products=products))
        for dweight in gradients[1:]:
            addend = dweight if node.accumulate or start > 0 else None
            launches.append(
                bind_matmul(dweight, logits.T, x[rows], scratch, addend=addend, products=products)
            )
        return launches

    @functools.lru_cache(maxsize=4)
    def bind_rows(scored: int) -> Sequence[Launch]:
        unscored = [losses[None, scored:], top[None, scored:].view(np.float32)]
        unscored += [dx[scored:] for dx in gradients[:1]]
        if scored == 0 and not node.accumulate:
            unscored += gradients[1:]
        chunks = math.ceil(scored / len(chunk))
        bounds = [(scored * part // chunks, scored * (part + 1) // chunks) for part in range(chunks)]
        return [*map(zero.bind, unscored), *(launch for pair in bounds for launch in bind_chunk(*pair))]

    def run() -> None:
        for launch in bind_rows(int(count[0])):
            launch()

    bind_rows(len(x))  # compiles now, not in the first step
    return run
