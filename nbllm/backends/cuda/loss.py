"""The output projection and the loss, over one chunk of rows at a time.

Every chunk is launched. The kernels read the count of scored rows on the card and skip the rest.
"""

import functools
import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.activation import soft_cap
from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.linear import bind_product, product_scratch
from nbllm.backends.cuda.matmul import FORMS, Product
from nbllm.backends.cuda.memory import CardArray
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARPS, ZERO, block_max, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, In, Ints, Out, OutFloats, OutInts
from nbllm.dtypes import DType, Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node, Op
from nbllm.runtime.backend import InTurn, Launch

#: Enough rows to repay reading the whole output matrix.
CHUNK_ROWS = 512
#: Which of the three products each op has: for the logits, for dx and for dweight.
_PRODUCTS: dict[type[Op], tuple[int, ...]] = {
    ops.OutputLoss: (0,),
    ops.OutputLossBackward: (0, 1, 2),
    ops.OutputLossBackwardInput: (0, 1),
    ops.OutputLossBackwardDeferred: (0, 1),
    ops.OutputLossBackwardBand: (0, 2),
}


@device
def _peak(logits: Out, t: int, thread: int, slots: OutFloats) -> tuple[Any, Any]:
    """The largest logit of a row, and the first place that has it."""
    own_peak, place = -INFINITY, logits.shape[1]
    for j in range(thread, logits.shape[1], THREADS):
        if logits[t, j] > own_peak:
            own_peak, place = logits[t, j], j
    peak = block_max(own_peak, slots)
    return peak, -block_max(-float32(place if own_peak == peak else logits.shape[1]), slots)


@device
def _write_gradient(
    logits: Out, t: int, thread: int, target: int, dloss: Any, peak: Any, factor: Any, cap: float
) -> None:
    bend = ONE / (cap * cap) if cap > ZERO else ZERO
    for j in range(thread, logits.shape[1], THREADS):
        logit = soft_cap(logits[t, j], cap)
        gradient = math.exp(logit - peak) * factor - (dloss if j == target else ZERO)
        logits[t, j] = gradient * (ONE - logit * bend * logit)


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
    softmaxes: Out,
) -> None:
    """A block takes a row of logits (rows, V) at a time. If `backward`, their gradient replaces them."""
    slots = cuda.shared.array(WARPS, float32)
    thread, vocabulary = cuda.threadIdx.x, logits.shape[1]
    for t in range(cuda.blockIdx.x, len(logits), cuda.gridDim.x):
        if skipped + t >= count[0]:
            losses[t], top[t] = ZERO, 0
            continue
        target_logit = soft_cap(logits[t, targets[t]], cap)
        peak, first_peak = _peak(logits, t, thread, slots)
        peak, total = soft_cap(peak, cap), ZERO
        for j in range(thread, vocabulary, THREADS):
            total += math.exp(soft_cap(logits[t, j], cap) - peak)
        total = block_sum(total, slots)
        if thread == 0:
            losses[t], top[t] = math.log(total) + (peak - target_logit), first_peak
        if backward:
            factor = dlosses[t] / total
            if thread == 0 and len(softmaxes):
                softmaxes[t, 0], softmaxes[t, 1] = peak, factor
            _write_gradient(logits, t, thread, targets[t], dlosses[t], peak, factor, cap)


@kernel
def band_gradient(
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    softmaxes: In,
    count: Ints,
    skipped: int,
    first: int,
    cap: float,
) -> None:
    """Replaces the logits of the tokens from `first` on by their gradient."""
    for t in range(cuda.blockIdx.x, min(len(logits), count[0] - skipped), cuda.gridDim.x):
        peak, factor = softmaxes[t, 0], softmaxes[t, 1]
        _write_gradient(logits, t, cuda.threadIdx.x, targets[t] - first, dlosses[t], peak, factor, cap)


@kernel
def divergence(
    losses: OutFloats,
    top: OutInts,
    logits: Out,
    targets: Ints,
    dlosses: Floats,
    count: Ints,
    skipped: int,
    cap: float,
    backward: bool,
    teacher: Out,
    temperature: float,
    weight: float,
    teacher_cap: float,
) -> None:
    """The same for the loss of `ops.Teaching`. The teacher's logits may have fewer columns."""
    slots = cuda.shared.array(WARPS, float32)
    thread, vocabulary, sharpness = cuda.threadIdx.x, logits.shape[1], ONE / temperature
    for t in range(cuda.blockIdx.x, len(logits), cuda.gridDim.x):
        if skipped + t >= count[0]:
            losses[t], top[t] = ZERO, 0
            continue
        target_logit = soft_cap(logits[t, targets[t]], cap)
        peak, first_peak = _peak(logits, t, thread, slots)
        peak, teacher_peak = soft_cap(peak, cap), soft_cap(_peak(teacher, t, thread, slots)[0], teacher_cap)
        total = soft_total = teacher_total = difference = ZERO
        for j in range(thread, vocabulary, THREADS):
            ours = soft_cap(logits[t, j], cap) - peak
            total += math.exp(ours)
            soft_total += math.exp(ours * sharpness)
            if j < teacher.shape[1]:
                theirs = soft_cap(teacher[t, j], teacher_cap) - teacher_peak
                teacher[t, j] = share = math.exp(theirs * sharpness)
                teacher_total += share
                difference += share * (theirs - ours) * sharpness
        total, soft_total = block_sum(total, slots), block_sum(soft_total, slots)
        teacher_total, difference = block_sum(teacher_total, slots), block_sum(difference, slots)
        if thread == 0:
            kl = difference / teacher_total + math.log(soft_total / teacher_total)
            losses[t] = weight * kl + (ONE - weight) * (math.log(total) + (peak - target_logit))
            top[t] = first_peak
        if backward:
            soft, hard, target = dlosses[t] * weight * sharpness, dlosses[t] * (ONE - weight), targets[t]
            bend = ONE / (cap * cap) if cap > ZERO else ZERO
            for j in range(thread, vocabulary, THREADS):
                logit = soft_cap(logits[t, j], cap)
                wanted = teacher[t, j] / teacher_total if j < teacher.shape[1] else ZERO
                gradient = soft * (math.exp((logit - peak) * sharpness) / soft_total - wanted)
                gradient += hard * (math.exp(logit - peak) / total - (ONE if j == target else ZERO))
                logits[t, j] = gradient * (ONE - logit * bend * logit)


def _scratch(node: Node[ops.OutputLoss], multiprocessors: int, *, bf16: bool = False) -> list[Shape]:
    """A teacher's chunk lies below the student's."""
    (tokens, width), vocabulary = node.inputs[0].shape, node.inputs[1].shape[0]
    chunks = {min(CHUNK_ROWS, tokens), tokens % CHUNK_ROWS or min(CHUNK_ROWS, tokens)}
    teaching, needs = getattr(node.op, "teaching", None), []
    for rows in chunks:
        products = (rows, vocabulary, width), (rows, width, vocabulary), (vocabulary, width, rows)
        for sizes, form in ((products[at], FORMS[at]) for at in _PRODUCTS[type(node.op)]):
            dtype = DType.F32 if form[0] else node.inputs[1].dtype
            needs.append(product_scratch(*sizes, form, dtype, multiprocessors, bf16))
        for head in node.inputs[5:6] if teaching else ():
            sizes = rows, min(vocabulary, head.shape[0]), head.shape[1]
            needs.append(product_scratch(*sizes, FORMS[0], head.dtype, multiprocessors, bf16))
    models = 2 if teaching else 1
    return [(models * max(chunks), -(-vocabulary // 4) * 4), max(needs)]  # rows of whole quads


@implements(ops.OutputLoss, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackward, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackwardInput, _scratch, weight=(1, 5))
@implements(ops.OutputLossBackwardDeferred, _scratch, weight=1)
def _output_loss(node: Node[ops.OutputLoss], *arrays: CardArray, bf16: bool = False) -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, weight, targets, count, *rest, chunk, scratch = arrays[len(node.outputs) :]
    dtype, dlosses, launches = node.inputs[1].dtype, rest[-1] if gradients else losses, []
    softmaxes = gradients.pop() if isinstance(node.op, ops.OutputLossBackwardDeferred) else chunk[:0]
    for start in range(0, x.rows, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        logits = chunk[: x[rows].rows, : weight.rows]
        product = functools.partial(Product, live=count, skipped=start)
        by_row = losses[rows], top[rows], logits, targets[rows], dlosses[rows]
        common = *by_row, count, start, node.op.cap, bool(gradients)
        forward = [product(logits, x[rows], weight, dtype, transpose_b=True)]
        if teaching := node.op.teaching:
            states, head = rest[0][rows], rest[1][: weight.rows]
            theirs = chunk[chunk.rows // 2 :][: logits.rows, : head.rows]
            forward.append(product(theirs, states, head, node.inputs[5].dtype, transpose_b=True))
            constants = teaching.temperature, teaching.weight, teaching.cap
            loss = divergence.bind_rows(logits.rows, *common, theirs, *constants)
        else:
            loss = cross_entropy.bind_rows(logits.rows, *common, softmaxes[rows])
        launches += [*(bind_product(each, scratch, bf16) for each in forward), loss]
        backward = [product(dx[rows], logits, weight, dtype) for dx in gradients[:1]]
        for dweight in gradients[1:]:
            addend = dweight if node.accumulate or start > 0 else None
            backward.append(product(dweight, logits, x[rows], transpose_a=True, addend=addend))
        launches += [bind_product(each, scratch, bf16) for each in backward]
    return InTurn(launches)


@implements(ops.OutputLossBackwardBand, _scratch, weight=1)
def _band(node: Node[ops.OutputLossBackwardBand], *arrays: CardArray, bf16: bool = False) -> Launch:
    dband, x, band, targets, count, dlosses, softmaxes, chunk, scratch = arrays
    launches = []
    for start in range(0, x.rows, CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        logits = chunk[: x[rows].rows, : band.rows]
        product = functools.partial(Product, live=count, skipped=start)
        forward = product(logits, x[rows], band, node.inputs[1].dtype, transpose_b=True)
        backward = product(dband, logits, x[rows], transpose_a=True, addend=dband if start > 0 else None)
        by_row = logits, targets[rows], dlosses[rows], softmaxes[rows]
        launches += [
            bind_product(forward, scratch, bf16),
            band_gradient.bind_rows(logits.rows, *by_row, count, start, node.op.first, node.op.cap),
            bind_product(backward, scratch, bf16),
        ]
    return InTurn(launches)
