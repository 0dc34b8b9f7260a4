"""The output projection and the cross-entropy, over one chunk of rows at a time.

Every chunk is launched. The kernels read the count of scored rows on the card and skip the rest.
"""

import functools
import math

from numpy import float32

from nbllm.backends.cuda.activation import soft_cap
from nbllm.backends.cuda.compiler import THREADS, implements, kernel
from nbllm.backends.cuda.linear import bind_product, product_scratch
from nbllm.backends.cuda.matmul import FORMS, Product
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARPS, ZERO, block_max, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, Ints, Out, OutFloats, OutInts
from nbllm.dtypes import DType, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import InTurn, Launch

#: Enough rows to repay reading the whole output matrix.
CHUNK_ROWS = 512


@kernel
def cross_entropy(
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    count: Ints,
    skipped: int,
    cap: float,
    backward: bool,
) -> None:
    """A block takes a row of logits (rows, V) at a time. If `backward`, their gradient replaces them."""
    slots = cuda.shared.array(WARPS, float32)
    thread, vocabulary = cuda.threadIdx.x, logits.shape[1]
    for t in range(cuda.blockIdx.x, len(logits), cuda.gridDim.x):
        if skipped + t >= count[0]:
            losses[t], top[t] = ZERO, 0
            continue
        target_logit, own_peak, place = soft_cap(logits[t, targets[t]], cap), -INFINITY, vocabulary
        for j in range(thread, vocabulary, THREADS):
            if logits[t, j] > own_peak:
                own_peak, place = logits[t, j], j
        peak = block_max(own_peak, slots)
        first_peak = -block_max(-float32(place if own_peak == peak else vocabulary), slots)
        peak, total = soft_cap(peak, cap), ZERO
        for j in range(thread, vocabulary, THREADS):
            total += math.exp(soft_cap(logits[t, j], cap) - peak)
        total = block_sum(total, slots)
        if thread == 0:
            losses[t], top[t] = math.log(total) + (peak - target_logit), first_peak
        if backward:
            upstream, target = dlosses[t], targets[t]
            factor, bend = upstream / total, ONE / (cap * cap) if cap > ZERO else ZERO
            for j in range(thread, vocabulary, THREADS):
                logit = soft_cap(logits[t, j], cap)
                gradient = math.exp(logit - peak) * factor - (upstream if j == target else ZERO)
                logits[t, j] = gradient * (ONE - logit * bend * logit)


def _scratch(node: Node, multiprocessors: int, *, bf16: bool = False) -> list[Shape]:
    (tokens, width), vocabulary = node.inputs[0].shape, node.inputs[1].shape[0]
    chunks = {min(CHUNK_ROWS, tokens), tokens % CHUNK_ROWS or min(CHUNK_ROWS, tokens)}
    needs = []
    for rows in chunks:
        products = (rows, vocabulary, width), (rows, width, vocabulary), (vocabulary, width, rows)
        for sizes, form in zip(products[: len(node.outputs) - 1], FORMS, strict=False):
            dtype = DType.F32 if form[0] else node.inputs[1].dtype
            needs.append(product_scratch(*sizes, form, dtype, multiprocessors, bf16))
    return [(max(chunks), -(-vocabulary // 4) * 4), max(needs)]  # rows of whole quads


@implements(ops.OutputLoss, _scratch, weight=1)
@implements(ops.OutputLossBackward, _scratch, weight=1)
@implements(ops.OutputLossBackwardInput, _scratch, weight=1)
def _output_loss(node: Node[ops.OutputLoss], *arrays: CardArray, bf16: bool = False) -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, weight, targets, count, *upstream, chunk, scratch = arrays[len(node.outputs) :]
    dtype, dlosses, launches = node.inputs[1].dtype, upstream[0] if upstream else losses, []
    for start in range(0, x.rows, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        logits = chunk[: x[rows].rows, : weight.rows]
        product = functools.partial(Product, live=count, skipped=start)
        by_row = losses[rows], top[rows], logits, targets[rows], dlosses[rows]
        launches += [
            bind_product(product(logits, x[rows], weight, dtype, transpose_b=True), scratch, bf16),
            cross_entropy.bind_rows(logits.rows, *by_row, count, start, node.op.cap, bool(gradients)),
        ]
        backward = [product(dx[rows], logits, weight, dtype) for dx in gradients[:1]]
        for dweight in gradients[1:]:
            addend = dweight if node.accumulate or start > 0 else None
            backward.append(product(dweight, logits, x[rows], transpose_a=True, addend=addend))
        launches += [bind_product(each, scratch, bf16) for each in backward]
    return InTurn(launches)
