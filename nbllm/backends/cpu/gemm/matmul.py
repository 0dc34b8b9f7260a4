"""One GEMM for Y = X·Wᵀ, dX = dY·W and dW = dYᵀ·X, on every weight type and with every micro-kernel.

B is packed in panels of columns, and a panel stays in the L2 cache while the rows of A pass by it. Each sum
is made in one order, whichever worker makes it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbllm.backends.cpu.compiler import address_of, subroutine
from nbllm.backends.cpu.gemm.micro_kernels import (
    FLOAT32,
    MicroKernel,
    call_multiply,
)
from nbllm.backends.cpu.gemm.packing import (
    PACKED_WORDS,
    PANEL,
    PIECE,
    as_packed,
    bind_packing_of_a,
    pack_panel,
    staging_for_b,
)
from nbllm.backends.cpu.gemm.panels import KeptWeights, Stored, bind_packing_of_b, panels_shape
from nbllm.backends.cpu.gemm.thin import THIN
from nbllm.backends.cpu.gemm.tile import LINE, TILE_ROWS
from nbllm.backends.cpu.gemm.tile import multiply as multiply_floats
from nbllm.backends.cpu.partition import block_size, reshaped
from nbllm.backends.cpu.stages import in_turn, kernel
from nbllm.backends.signatures import Bytes, In, Out, Scratch
from nbllm.dtypes import Array, DType, Shape
from nbllm.runtime.backend import Launch

BLOCK_ROWS = 172 * TILE_ROWS  # rows of A that share one packing of B
#: With more panels than this for each worker, a task is a whole panel, which it packs for itself.
#: Otherwise they are all packed first, and a task is some rows of one.
PANELS_PER_WORKER = 8
#: The thin kernel needs the most staging space, for its decoded rows and its sums.
STAGING_ROWS = THIN + 14
#: The rows in a task, which every tile's rows divide, and the most that are multiplied at a time.
TASK_ROWS = 12
STRIP_ROWS = 4 * TASK_ROWS
#: Other ops divide their work by rows. So do large products, which leaves more of it in each core's cache.
BAND_ROWS = 22 * TASK_ROWS
#: The columns of B where the depth is thin. Writing C is then most of the work, and goes best in long rows.
SHALLOW_PANEL = 512


class Branch(NamedTuple):
    """A thin product that adds to a wide one. Its factor lies as B does, and `panels` is room to pack it."""

    thin: Array
    factor: Array
    dtype: DType
    panels: Array


#: The thin matrix and the panels of a product that has no branch.
_NO_BRANCH = np.zeros((0, 0), np.float32), np.zeros((0, 0, 0), np.float32)


@subroutine
def multiply_by_strips(
    multiply: int,
    c: Out,
    a: In,
    panel: In,
    addend: In,
    add: bool,
    thin: In,
    factor: In,
    spare: Out,
    ahead: In,
) -> None:
    """c = a · panel + thin · factor, plus addend if `add`. `thin` may be empty.

    The first strip also fetches `ahead` from memory.
    """
    for i in range(0, len(c), STRIP_ROWS):
        rows = slice(i, i + STRIP_ROWS)
        target = c[rows]
        earlier = addend[rows]
        if len(thin):
            branch = spare[: len(target), : target.shape[1]]
            multiply_floats(branch, thin[rows], factor, earlier, add)
            earlier = branch
        call_multiply(
            multiply, target, a[rows], panel, earlier, add or len(thin) > 0, ahead[:0] if i else ahead
        )


@kernel
def multiply_panels(
    tasks: range,
    worker: int,
    c: Out,
    addend: In,
    add: bool,
    a: In,
    multiply: int,
    thin: In,
    factors: Scratch,
    spares: Scratch,
    panels: Scratch,
    strips: int,
    are_far: bool,
) -> None:
    """c = a · panels + thin · factors, plus addend if `add`. `multiply` is a micro-kernel's address.

    The tasks go through a band of `strips` for each panel in turn, and then through the next band. Panels
    that `are_far` lie in main memory, so each is fetched during the product with the one before.
    """
    for run in range(tasks.start // strips, (tasks.stop + strips - 1) // strips):
        band, at = divmod(run, len(panels))
        first = band * strips + max(0, tasks.start - run * strips)
        stop = band * strips + min(strips, tasks.stop - run * strips)
        rows = slice(first * TASK_ROWS, stop * TASK_ROWS)
        own = slice(at * panels.shape[2], (at + 1) * panels.shape[2])
        ahead = panels[at + 1] if are_far and first == band * strips and at + 1 < len(panels) else a[:0]
        target = c[rows, own]
        sums = addend[rows, own]
        multiply_by_strips(
            multiply, target, a[rows], panels[at], sums, add, thin[rows], factors[at], spares[worker], ahead
        )


@kernel
def pack_and_multiply(
    tasks: range,
    worker: int,
    c: Out,
    addend: In,
    add: bool,
    a: In,
    multiply: int,
    thin: In,
    factors: Scratch,
    spares: Scratch,
    b: Bytes,
    dtype: int,
    transposed: bool,
    start: int,
    pack_b: int,
    piece_words: int,
    panels: Scratch,
    staging: Scratch,
) -> None:
    """Does as `multiply_panels` does, with B from the depth `start` on."""
    panel = panels[worker]
    stop = start + a.shape[1]
    for at in tasks:
        j = at * PANEL
        target = c[:, j : j + PANEL]
        width = target.shape[1]
        pack_panel(pack_b, piece_words, panel, staging[worker], b, dtype, start, stop, j, width, transposed)
        multiply_by_strips(
            multiply, target, a, panel, addend[:, j:], add, thin, factors[at], spares[worker], a[:0]
        )


def matmul_scratch(_: object, workers: int) -> list[Shape]:
    """The shapes of packed A, of the panels of B, and of the staging space."""
    return [
        (BLOCK_ROWS, PACKED_WORDS),
        (workers, PANELS_PER_WORKER * PACKED_WORDS, PANEL),
        (workers, STAGING_ROWS, PACKED_WORDS),
    ]


def _bind_block(
    sums: tuple[Array, Array, bool],
    a: Array,
    branch: tuple[Array, Array],
    b: Stored,
    block: range,
    micro: MicroKernel,
    scratch: Sequence[Array],
    kept: KeptWeights | None,
) -> list[Launch]:
    """Binds the product over one block of the depth. `sums` is c, the addend and whether to add it."""
    _, space, staging = scratch
    product = *sums, a, address_of(micro.multiply), *branch, reshaped(staging, STRIP_ROWS, PANEL)
    is_shallow = micro is FLOAT32 and b.dtype is DType.F32 and b.depth <= THIN and not len(branch[0])
    count, words, width = panels_shape(len(block), b.columns, micro, SHALLOW_PANEL if is_shallow else PANEL)
    pitch = width + LINE if is_shallow else width
    if blocks := kept and kept.packed(b, micro):
        panels, is_packed = blocks[block]
        packing = bind_packing_of_b(panels, b, block, micro, staging, is_packed)
    elif count * words * pitch <= space.size:
        panels = reshaped(space[None], count * words, pitch).reshape(count, words, pitch)[:, :, :width]
        packing = bind_packing_of_b(panels, b, block, micro, staging)
    else:
        source = b.bytes, int(b.dtype), b.transposed, block.start
        packer = address_of(micro.pack_b), micro.words(PIECE), space, staging_for_b(staging, b.transposed)
        return [pack_and_multiply.bind(*product, *source, *packer, tasks=math.ceil(b.columns / PANEL))]
    bands = math.ceil(len(a) / BAND_ROWS)
    strips = math.ceil(len(a) / (bands * TASK_ROWS))
    return [
        packing,
        multiply_panels.bind(*product, panels, strips, bool(blocks), tasks=bands * count * strips),
    ]


def bind_gemm(
    c: Array,
    a: Array,
    b: Array,
    scratch: Sequence[Array],
    dtype: DType,
    transpose_b: bool,
    addend: Array | None,
    micro: MicroKernel,
    kept: KeptWeights | None = None,
    branch: Branch | None = None,
) -> Launch:
    """c (m, n) = a (m, k) · B (k, n), plus any addend and branch. `a` may be a transpose."""
    packed_a, _, staging = scratch
    stored = Stored(b.view(np.uint8), dtype, transpose_b, a.shape[1], c.shape[1])
    launches = []
    if branch:
        rank = branch.thin.shape[1]
        factor = Stored(branch.factor.view(np.uint8), branch.dtype, transpose_b, rank, c.shape[1])
        launches.append(bind_packing_of_b(branch.panels, factor, range(rank), FLOAT32, staging))
    # Rows that are a multiple of 2 KiB apart compete for the same cache sets.
    competes = a.strides[0] % 2048 == 0 and c.shape[1] > 8 * PANEL
    packs_a = micro is not FLOAT32 or a.strides[1] != 4 or competes
    height = block_size(len(a), TASK_ROWS, BLOCK_ROWS)
    # The blocks go round the space, so that the next product of the same A may find them all there.
    places = itertools.cycle(range(0, BLOCK_ROWS - height + 1, height))
    for rows in (slice(top, top + height) for top in range(0, len(a), height)):
        for block in micro.depth_blocks(stored.depth):
            given = a[rows, block.start : block.stop]
            if packs_a:
                packed = packed_a[next(places) :][:height]
                launches.append(bind_packing_of_a(packed, given, micro.pack_a, staging))
                given = as_packed(packed, given.shape)
            is_first = block.start == 0
            earlier = addend if is_first and addend is not None else c
            sums = c[rows], earlier[rows], earlier is addend or not is_first
            beside = (branch.thin[rows], branch.panels) if branch and is_first else _NO_BRANCH
            launches += _bind_block(sums, given, beside, stored, block, micro, scratch, kept)
    return in_turn(launches)
