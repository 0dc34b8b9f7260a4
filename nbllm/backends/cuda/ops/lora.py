"""A LoRA adapter's factors on tensor cores: packing them, and their gradients in two launches.

Packed, A and B are alike. Each has a row for every 16 of the rank, which holds those 16 for each column of
the factor's wide matrix, X or dY. A `job` is 16 of the rank of one factor's gradient:

    project      P = the other factor's wide matrix · the other factor
    gradients    the factor's gradient = scale × its own wide matrixᵀ · P

Operands go from global memory straight to mma. A sum does not depend on the order of its terms, so a lane
loads neighbouring values, and calls them whatever depths mma expects of it. Below, g is lane / 4 and t is
lane % 4. There are no atomics, so the gradients repeat.
"""

from typing import Any

import numpy as np
from numpy import float32

from nbllm.backends.cuda import ptx
from nbllm.backends.cuda.access import narrow, row_address
from nbllm.backends.cuda.arguments import Matrix, OutMatrix, float_bits, int32, int64
from nbllm.backends.cuda.compiler import THREADS, device, implements, kernel
from nbllm.backends.cuda.driver.card import TENSOR_CORES, WARP
from nbllm.backends.cuda.driver.memory import CardArray, CardBuffer, Workspace, takes_workspace
from nbllm.backends.cuda.gemm.decoding import as_bf16
from nbllm.backends.cuda.gemm.sums import clear, get4, set4
from nbllm.backends.cuda.reductions import ZERO
from nbllm.backends.cuda.toolkit import cuda
from nbllm.backends.cuda.weights import read_float
from nbllm.backends.registry import every_tensor
from nbllm.backends.signatures import Table
from nbllm.dtypes import DType
from nbllm.graph import fused
from nbllm.graph.fused import PACKED_RANK
from nbllm.graph.graph import Node
from nbllm.runtime.backend import Launch

#: A job's row of the table begins with a factor, or its gradient, seen as (columns, at most 16 of the rank).
FACTOR, DTYPE, COLUMNS, RANK, COLUMN_STEP, RANK_STEP, SCALE = range(7)
#: Then comes a row of a packed factor: the same one's for `pack`, and the other's for `project`.
PACKED = 7
#: Then come the tokens, and the address and the pitch of each wide matrix, and the other's columns.
TOKENS, OWN, OWN_PITCH, OTHER, OTHER_PITCH, OTHER_COLUMNS = range(8, 14)
#: The tokens that a block of `project` takes, and that a warp of `gradients` takes at a time.
RUN = 32
PROJECT_WARPS = 16
GRADIENT_WARPS = 2
_PROJECT_PARTS = RUN // 8, 4, WARP * PROJECT_WARPS
_GRADIENT_PARTS = 8, 4, WARP * GRADIENT_WARPS


def pack_factors(jobs: Table) -> None:
    """Packs the factors on a grid of (columns, jobs).

    A thread packs eight of a column's values, with zeros past the edges.
    """
    job = jobs[cuda.blockIdx.y]
    piece = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    column = piece >> 1
    if column < job[COLUMNS] + fused.PACKED_COLUMNS - 1 & -fused.PACKED_COLUMNS:
        values = cuda.local.array(8, float32)
        for i in range(8):
            rank = 8 * (piece & 1) + i
            values[i] = ZERO
            if column < job[COLUMNS] and rank < job[RANK]:
                at = column * job[COLUMN_STEP] + rank * job[RANK_STEP]
                values[i] = read_float(job[FACTOR], job[DTYPE], at) * ptx.as_float(job[SCALE])
        ptx.store_words(job[PACKED] + 16 * piece, narrow(values))


@device
def _transposed(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Builds mma's A operand, from words for four depths, each with the values of rows g and g + 8."""
    return (
        ptx.permute(a, b, 0x5410),
        ptx.permute(a, b, 0x7632),
        ptx.permute(c, d, 0x5410),
        ptx.permute(c, d, 0x7632),
    )


@device
def _share_sums(parts: Any, sums: Any) -> None:
    for i in range(len(sums)):
        for e in range(4):
            parts[i, e, cuda.threadIdx.x] = sums[i, e]
    cuda.syncthreads()


@device
def _over_warps(parts: Any, i: int, e: int) -> Any:
    total = ZERO
    for warp in range(parts.shape[2] // WARP):
        total += parts[i, e, WARP * warp + (cuda.threadIdx.x & 31)]
    return total


def lora_project(projections: OutMatrix, jobs: Table) -> None:
    """Computes each job's P, into `projections` (jobs × 16, tokens).

    The grid is (jobs, runs of tokens), and warps share the columns.
    """
    thread = int64(cuda.threadIdx.x) & (WARP * PROJECT_WARPS - 1)
    warp = thread >> 5
    g = thread >> 2 & 7
    t = thread & 3
    job = jobs[cuda.blockIdx.x]
    top = RUN * cuda.blockIdx.y
    tokens = job[TOKENS]
    columns = int32(job[OTHER_COLUMNS])
    packed = job[PACKED] + 4 * g
    rows = cuda.local.array(4, int64)
    for band in range(4):
        rows[band] = job[OTHER] + min(top + 8 * band + g, tokens - 1) * job[OTHER_PITCH]
    loaded = cuda.local.array((8, 4), int32)
    factor = cuda.local.array((4, 4), int32)
    sums = cuda.local.array((4, 4), float32)
    clear(sums)
    last_chunk = int32(columns - 1 & -8)  # a column past it meets a zero of the factor
    left = int32(64 * warp)
    while left < columns:
        column = int32(left + 8 * t)
        for i in range(8):
            set4(loaded, i, ptx.read_words(rows[i >> 1] + 2 * min(int32(column + 32 * (i & 1)), last_chunk)))
        for i in range(16):  # ranks 2g and 2g + 1
            factor[i >> 2, i & 3] = ptx.read_word(packed + 32 * (column + 32 * (i >> 3) + (i & 7)))
        for step in range(4):
            of_factor = _transposed(factor[step, 0], factor[step, 1], factor[step, 2], factor[step, 3])
            for band in range(4):
                i = 2 * band + (step >> 1)
                j = 2 * (step & 1)
                set4(sums, band, ptx.mma(of_factor, (loaded[i, j], loaded[i, j + 1]), get4(sums, band)))
        left = int32(left + 64 * PROJECT_WARPS)
    parts = cuda.shared.array(_PROJECT_PARTS, float32)
    _share_sums(parts, sums)
    if warp < 8:
        band = warp >> 1
        half = warp & 1
        token = top + 8 * band + 2 * t
        first = _over_warps(parts, band, 2 * half) if token < tokens else ZERO
        second = _over_warps(parts, band, 2 * half + 1) if token + 1 < tokens else ZERO
        start = row_address(projections, PACKED_RANK * cuda.blockIdx.x + 2 * g + half)
        ptx.store_word(start + 2 * token, ptx.pack_bf16(first, second))


@device
def _store_gradient(job: Any, column: int, rank: int, total: Any, accumulate: bool) -> None:
    if column < job[COLUMNS] and rank < job[RANK]:
        place = job[FACTOR] + 4 * (column * job[COLUMN_STEP] + rank * job[RANK_STEP])
        earlier = ptx.as_float(ptx.load_word(place)) if accumulate else ZERO
        ptx.store_float(place, earlier + total * ptx.as_float(job[SCALE]))


@device
def _add_run(sums: Any, loaded: Any, projected: int, pitch: int) -> None:
    other = cuda.local.array((2, 4), int32)
    for half in range(2):
        set4(other, half, ptx.read_words(projected + 8 * half * pitch))
    for i in range(0, 8, 4):
        for j in range(4):  # columns 8g + 2j and the next
            left = _transposed(loaded[i, j], loaded[i + 1, j], loaded[i + 2, j], loaded[i + 3, j])
            for half in range(2):
                right = other[half, i >> 1], other[half, (i >> 1) + 1]
                set4(sums, 2 * j + half, ptx.mma(left, right, get4(sums, 2 * j + half)))


def lora_gradients(projections: Matrix, jobs: Table, accumulate: bool) -> None:
    """Computes each job's gradient from its P.

    The grid is (runs of 64 columns, jobs), and warps share the tokens.
    """
    thread = int64(cuda.threadIdx.x) & (WARP * GRADIENT_WARPS - 1)
    warp = thread >> 5
    g = thread >> 2 & 7
    t = thread & 3
    job = jobs[cuda.blockIdx.y]
    if 64 * cuda.blockIdx.x >= job[COLUMNS]:
        return
    column = 64 * cuda.blockIdx.x + 8 * g
    matrix = job[OWN] + 2 * min(column, job[COLUMNS] - 1 & -8)
    pitch = job[OWN_PITCH]
    tokens = job[TOKENS]
    projected = row_address(projections, PACKED_RANK * cuda.blockIdx.y + g)
    loaded = cuda.local.array((8, 4), int32)
    sums = cuda.local.array((8, 4), float32)
    clear(sums)
    token = RUN * warp + 8 * t
    while token < tokens & -RUN:
        for i in range(8):
            set4(loaded, i, ptx.read_words(matrix + (token + i) * pitch))
        _add_run(sums, loaded, projected + 2 * token, projections.pitch)
        token += RUN * GRADIENT_WARPS
    if token & -RUN < tokens:  # a token past the last meets a zero of the projection
        for i in range(8):
            set4(loaded, i, ptx.read_words(matrix + min(token + i, tokens - 1) * pitch))
        _add_run(sums, loaded, projected + 2 * token, projections.pitch)
    parts = cuda.shared.array(_GRADIENT_PARTS, float32)
    _share_sums(parts, sums)
    for turn in range(warp, 32, GRADIENT_WARPS):
        i = turn >> 2
        e = turn & 3
        rank = 8 * (i & 1) + 2 * t + (e & 1)
        _store_gradient(job, column + (i & 6) + (e >> 1), rank, _over_warps(parts, i, e), accumulate)


PACK = kernel(pack_factors, oldest=TENSOR_CORES)
PROJECT = kernel(lora_project, WARP * PROJECT_WARPS, 1, oldest=TENSOR_CORES)
GRADIENTS = kernel(lora_gradients, WARP * GRADIENT_WARPS, 16 // GRADIENT_WARPS, oldest=TENSOR_CORES)


def _jobs(kind: fused.Factor, factor: CardArray, packed: CardArray) -> list[list[int]]:
    """Lists the first columns of the table's row for each of a factor's jobs."""
    size = factor.element.itemsize
    rank, columns = factor.shape if kind.is_a else factor.shape[::-1]
    row_step = factor.stride // size
    column_step = 1 if kind.is_a else row_step
    rank_step = row_step if kind.is_a else 1
    return [
        [
            factor.address + first * rank_step * size,
            int(factor.dtype),
            columns,
            rank - first,
            column_step,
            rank_step,
            float_bits(kind.scale),
            packed.address + row * packed.stride,
        ]
        for row, first in enumerate(range(0, rank, PACKED_RANK))
    ]


@implements(fused.PackFactors, narrow=every_tensor)
def _pack(node: Node[fused.PackFactors], *arrays: CardArray) -> Launch:
    packed = arrays[: len(node.outputs)]
    factors = arrays[len(node.outputs) :]
    rows = [row for each in zip(node.op.factors, factors, packed, strict=True) for row in _jobs(*each)]
    blocks = -(-max(each.columns for each in packed) // (8 * THREADS))
    table = CardBuffer(arrays[0].card).holding(np.array(rows, np.int64))
    return PACK.bind((blocks, len(rows)), table).touching(factors, packed)


def _inputs(node: Node) -> range:
    return range(len(node.outputs), len(node.tensors))


@implements(fused.FactorsBackward, takes_workspace, narrow=_inputs)
@implements(fused.AddFactorsBackward, takes_workspace, narrow=_inputs)
def _factors_backward(node: Node[fused.FactorsBackward], *arrays: CardArray, work: Workspace) -> Launch:
    gradients = arrays[: len(node.outputs)]
    inputs = arrays[len(node.outputs) :]
    distinct = {(each.address, each.shape): each for each in inputs}
    in_bf16 = {key: as_bf16(work, each) for key, each in distinct.items()}
    rows = []
    for at, (kind, gradient) in enumerate(zip(node.op.factors, gradients, strict=True)):
        own, other, packed = (in_bf16[each.address, each.shape] for each in inputs[3 * at : 3 * at + 3])
        wide = [own.rows, own.address, own.stride, other.address, other.stride, other.columns]
        rows += [row + wide for row in _jobs(kind, gradient, packed)]
    jobs = np.array(rows, np.int64)
    runs = -(-int(jobs[:, TOKENS].max()) // RUN)
    projections = work.take(len(jobs) * PACKED_RANK, runs * RUN, DType.BF16)
    table = CardBuffer(work.card).holding(jobs)
    grid = -(-int(jobs[:, COLUMNS].max()) // 64), len(jobs)
    return work.add(
        PROJECT.bind((len(jobs), runs), projections, table).touching(in_bf16.values(), []),
        GRADIENTS.bind(grid, projections, table, node.op.in_place).touching(in_bf16.values(), gradients),
    )
