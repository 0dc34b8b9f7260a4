"""Packs B into panels ahead of a product, in scratch space or to keep.

A product on few rows spends much of its time in decoding and packing. So frozen weights are kept as they
are packed, in memory that a job has to spare. The result is the same.
"""

import math
from typing import NamedTuple

import numpy as np

from nbllm.backends.cpu.compiler import address_of
from nbllm.backends.cpu.gemm.micro_kernels import MicroKernel
from nbllm.backends.cpu.gemm.packing import PANEL, PIECE, pack_panel, staging_for_b
from nbllm.backends.cpu.stages import kernel
from nbllm.backends.signatures import Bytes, OutInts, Scratch
from nbllm.dtypes import Array, DType, Shape
from nbllm.runtime.backend import CPU, Launch

_NOT_KEPT = np.zeros(0, np.int32)


class Stored(NamedTuple):
    """B (depth, columns) as it lies in memory. If it is `transposed`, the rows of `bytes` are its columns."""

    bytes: Array
    dtype: DType
    transposed: bool
    depth: int
    columns: int


@kernel
def pack_panels(
    tasks: range,
    worker: int,
    panels: Scratch,
    b: Bytes,
    dtype: int,
    transposed: bool,
    start: int,
    stop: int,
    b_columns: int,
    pack_b: int,
    piece_words: int,
    staging: Scratch,
    is_packed: OutInts,
) -> None:
    """Packs B[start:stop]. A task is a piece of a panel. Unless `is_packed` is empty, each is done once."""
    pieces = (stop - start + PIECE - 1) // PIECE
    for task in tasks:
        if len(is_packed) and is_packed[task]:
            continue
        panel, piece = divmod(task, pieces)
        p = start + piece * PIECE
        j = panel * panels.shape[2]
        width = min(panels.shape[2], b_columns - j)
        target = panels[panel, piece * piece_words :]
        end = min(p + PIECE, stop)
        pack_panel(pack_b, piece_words, target, staging[worker], b, dtype, p, end, j, width, transposed)
        if len(is_packed):
            is_packed[task] = 1


def panels_shape(depth: int, columns: int, micro: MicroKernel, width: int = PANEL) -> Shape:
    """A panel's words are rounded up to whole transposes."""
    return -(-columns // width), -(-micro.words(depth) // 8) * 8, width


def _tasks(panels: Array, block: range) -> int:
    return len(panels) * math.ceil(len(block) / PIECE)


def bind_packing_of_b(
    panels: Array, b: Stored, block: range, micro: MicroKernel, staging: Array, is_packed: Array = _NOT_KEPT
) -> Launch:
    source = b.bytes, int(b.dtype), b.transposed, block.start, block.stop, b.columns
    packer = address_of(micro.pack_b), micro.words(PIECE), staging_for_b(staging, b.transposed)
    return pack_panels.bind(panels, *source, *packer, is_packed, tasks=_tasks(panels, block))


def packed_bytes(shape: Shape, micro: MicroKernel) -> int:
    """`shape` is B's."""
    depth, columns = shape
    return sum(4 * math.prod(panels_shape(len(x), columns, micro)) for x in micro.depth_blocks(depth))


class KeptBlock(NamedTuple):
    """The panels of one block of a weight's depth. The first product that runs fills them."""

    panels: Array
    is_packed: Array


class KeptWeights:
    """The weights that are asked for first get the room. Several programs of one model may share it."""

    def __init__(self, room: int) -> None:
        #: The bytes that no weight has yet.
        self.room = room
        self._space: Array | None = None
        self._weights: dict[tuple[object, ...], dict[range, KeptBlock]] = {}

    def packed(self, b: Stored, micro: MicroKernel) -> dict[range, KeptBlock] | None:
        key = b.bytes.ctypes.data, *b[1:], micro.products
        if key not in self._weights and packed_bytes((b.depth, b.columns), micro) <= self.room:
            self._weights[key] = {x: self._new_block(x, b, micro) for x in micro.depth_blocks(b.depth)}
        return self._weights.get(key)

    def _new_block(self, block: range, b: Stored, micro: MicroKernel) -> KeptBlock:
        if self._space is None:  # small arrays would get no huge pages, which slows a product by a third
            self._space = CPU.allocate(self.room)
        shape = panels_shape(len(block), b.columns, micro)
        panels = self._space[-self.room :][: 4 * math.prod(shape)].view(np.float32).reshape(shape)
        self.room -= panels.nbytes
        return KeptBlock(panels, np.zeros(_tasks(panels, block), np.int32))

    def release(self) -> None:
        """Keeps no more. The memory is freed with the last launch that uses it."""
        self.room = 0
        self._space = None
        self._weights.clear()
