"""The output projection and the loss, over one chunk of rows at a time.

Every chunk is launched. The kernels read the count of scored rows on the card and skip the rest.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from nbllm.backends.cuda.compiler import implements
from nbllm.backends.cuda.driver.memory import CardArray
from nbllm.backends.cuda.driver.workspace import Workspace, takes_workspace, with_padding
from nbllm.backends.cuda.gemm.choice import multiply
from nbllm.backends.cuda.gemm.decoding import as_bf16
from nbllm.backends.cuda.gemm.product import Product
from nbllm.backends.cuda.ops.loss_kernels import DIVERGENCE, FOR_FLOAT16, FOR_FLOAT32, band_gradient
from nbllm.dtypes import DType
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

#: Enough rows to repay reading the whole output matrix. A larger batch has room for more.
CHUNK_ROWS = 512
MOST_CHUNK_ROWS = 2048


def _chunks(x: CardArray, dtype: DType) -> Iterator[slice]:
    """The logits are of that type."""
    size = max(CHUNK_ROWS, min(MOST_CHUNK_ROWS, x.rows // 1024 * 256)) if dtype is DType.F16 else CHUNK_ROWS
    return (slice(start, min(start + size, x.rows)) for start in range(0, x.rows, size))


def _for_all_chunks(work: Workspace, head: CardArray) -> CardArray:
    return as_bf16(work, head) if work.products == "bf16" else head


def _logits(
    work: Workspace, x: CardArray, head: CardArray, dtype: DType, count: CardArray, rows: slice
) -> CardArray:
    logits = work.take(x[rows].rows, head.rows, dtype)
    # The tensor cores write whole chunks, and need no rows of the head for the padding.
    written = with_padding(logits) if work.products == "bf16" and x.dtype is DType.BF16 else logits
    multiply(work, Product(written, x[rows], head, transpose_b=True, live=count, skipped=rows.start))
    return logits


def _states(node: Node) -> list[int]:
    """The positions of x and of any dx."""
    return [len(node.outputs), *([2] if len(node.outputs) > 2 else [])]


def _logits_type(node: Node[ops.OutputLoss], x: CardArray, vocabulary: int) -> DType:
    """Scores, a teacher's divergence and a gradient that comes in bands have float32 logits."""
    only_trains = len(node.outputs) > 2 and not node.op.teaching
    is_banded = isinstance(node.op, ops.OutputLossBackwardDeferred)
    caps_padding = node.op.cap and vocabulary % 8  # which would give it a probability
    return (
        DType.F16 if only_trains and x.dtype is DType.BF16 and not (is_banded or caps_padding) else DType.F32
    )


@implements(ops.OutputLoss, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackward, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackwardInput, takes_workspace, weight=(1, 5), narrow=_states)
@implements(ops.OutputLossBackwardDeferred, takes_workspace, weight=1, narrow=_states)
def _output_loss(node: Node[ops.OutputLoss], *arrays: CardArray, work: Workspace) -> Launch:
    losses, top, *gradients = arrays[: len(node.outputs)]
    x, head, targets, count, *rest = arrays[len(node.outputs) :]
    op = node.op
    dlosses = rest[-1] if gradients else losses
    softmaxes = gradients.pop() if isinstance(op, ops.OutputLossBackwardDeferred) else losses.as_matrix()[:0]
    dtype = _logits_type(node, x, head.rows)
    head = _for_all_chunks(work, head)
    teachers_head = _for_all_chunks(work, rest[1][: head.rows]) if op.teaching else head
    for rows in _chunks(x, dtype):
        with work.briefly():
            logits = _logits(work, x, head, dtype, count, rows)
            dlogits = replace(logits, dtype=DType.BF16) if dtype is DType.F16 else logits
            results = losses[rows], top[rows], logits
            scoring = targets[rows], dlosses[rows], count, rows.start, op.cap
            if op.teaching:
                theirs = _logits(work, rest[0], teachers_head, DType.F32, count, rows)
                teaching = op.teaching.temperature, op.teaching.weight, op.teaching.cap
                work.add(
                    DIVERGENCE.bind_rows(logits.rows, *results, *scoring, bool(gradients), theirs, *teaching)
                )
            else:
                function = FOR_FLOAT16[bool(op.cap)] if dtype is DType.F16 else FOR_FLOAT32
                written = dlogits if gradients else None
                work.add(function.bind_rows(logits.rows, *results, written, *scoring, softmaxes[rows]))
            product = functools.partial(Product, live=count, skipped=rows.start)
            for dx in gradients[:1]:
                multiply(work, product(dx[rows], dlogits, head))
            for dhead in gradients[1:]:
                addend = dhead if node.accumulate or rows.start else None
                multiply(work, product(dhead, dlogits, x[rows], transpose_a=True, addend=addend))
    return work.launches


@implements(ops.OutputLossBackwardBand, takes_workspace, weight=1, narrow=lambda _: [1])
def _band(node: Node[ops.OutputLossBackwardBand], *arrays: CardArray, work: Workspace) -> Launch:
    dband, x, band, targets, count, dlosses, softmaxes = arrays
    band = _for_all_chunks(work, band)
    for rows in _chunks(x, DType.F32):
        with work.briefly():
            logits = _logits(work, x, band, DType.F32, count, rows)
            by_row = logits, targets[rows], dlosses[rows], softmaxes[rows]
            work.add(
                band_gradient.bind_rows(logits.rows, *by_row, count, rows.start, node.op.first, node.op.cap)
            )
            addend = dband if rows.start else None
            multiply(
                work, Product(dband, logits, x[rows], True, addend=addend, live=count, skipped=rows.start)
            )
    return work.launches
