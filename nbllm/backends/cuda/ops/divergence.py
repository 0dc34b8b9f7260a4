"""The loss of a student against a teacher, and its gradient in place of the student's logits."""

import math
from typing import Any

from numpy import float32

from nbllm.backends.cuda.compiler import THREADS, device, kernel
from nbllm.backends.cuda.ops.activation import soft_cap
from nbllm.backends.cuda.reductions import INFINITY, ONE, WARPS, ZERO, block_max, block_sum
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.signatures import Floats, Ints, Out, OutFloats, OutInts


@device
def _peak(logits: Out, t: int, thread: int, slots: OutFloats) -> tuple[Any, Any]:
    """The largest logit of a row, and the first place that has it."""
    own_peak = -INFINITY
    place = logits.shape[1]
    for j in range(thread, logits.shape[1], THREADS):
        if logits[t, j] > own_peak:
            own_peak = logits[t, j]
            place = j
    peak = block_max(own_peak, slots)
    return peak, -block_max(-float32(place if own_peak == peak else logits.shape[1]), slots)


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
    """As `cross_entropy`, for the loss of `ops.Teaching`. The teacher's logits may have fewer columns."""
    slots = cuda.shared.array(WARPS, float32)
    thread = cuda.threadIdx.x
    vocabulary = logits.shape[1]
    sharpness = ONE / temperature
    for t in range(cuda.blockIdx.x, len(logits), cuda.gridDim.x):
        if skipped + t >= count[0]:
            losses[t] = ZERO
            top[t] = 0
            for j in range(thread, vocabulary if backward else 0, THREADS):
                logits[t, j] = ZERO
            continue
        target_logit = soft_cap(logits[t, targets[t]], cap)
        peak, first_peak = _peak(logits, t, thread, slots)
        peak = soft_cap(peak, cap)
        teacher_peak = soft_cap(_peak(teacher, t, thread, slots)[0], teacher_cap)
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
        total = block_sum(total, slots)
        soft_total = block_sum(soft_total, slots)
        teacher_total = block_sum(teacher_total, slots)
        difference = block_sum(difference, slots)
        if thread == 0:
            kl = difference / teacher_total + math.log(soft_total / teacher_total)
            losses[t] = weight * kl + (ONE - weight) * (math.log(total) + (peak - target_logit))
            top[t] = first_peak
        if backward:
            soft = dlosses[t] * weight * sharpness
            hard = dlosses[t] * (ONE - weight)
            target = targets[t]
            bend = ONE / (cap * cap) if cap > ZERO else ZERO
            for j in range(thread, vocabulary, THREADS):
                logit = soft_cap(logits[t, j], cap)
                wanted = teacher[t, j] / teacher_total if j < teacher.shape[1] else ZERO
                gradient = soft * (math.exp((logit - peak) * sharpness) / soft_total - wanted)
                gradient += hard * (math.exp(logit - peak) / total - (ONE if j == target else ZERO))
                logits[t, j] = gradient * (ONE - logit * bend * logit)


DIVERGENCE = kernel(divergence, blocks=3)
