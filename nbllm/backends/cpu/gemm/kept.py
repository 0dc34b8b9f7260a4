"""Keeps quantized weights as the GEMM has packed them, in memory that a job has to spare.

A product on few rows otherwise spends much of its time in decoding and packing. The result is the same.
"""

import math

import numpy as np
from numba import prange

from nbllm.backends.cpu.compiler import address_of, kernel
from nbllm.backends.cpu.gemm.micro_kernels import MicroKernel
from nbllm.backends.cpu.gemm.packing import PANEL, pack_panel
from nbllm.backends.cpu.gemm.tile import BLOCK_DEPTH, copy_block
from nbllm.backends.cpu.partition import block_size, share
from nbllm.backends.signatures import Bytes, Scratch
from nbllm.dtypes import Array, DType, Shape
from nbllm.runtime.backend import CPU, Launch


@kernel
def pack_weight(
    panels: Scratch,
    b: Bytes,
    dtype: int,
    k: int,
    n: int,
    transposed: bool,
    pack_b: int,
    depth_unit: int,
    unit_words: int,
    packed: Scratch,
    staging: Scratch,
) -> None:
    """Packs every panel of B (k, n), in the blocks of depth that `matmul` takes."""
    depth = block_size(k, depth_unit, BLOCK_DEPTH)
    words = depth // depth_unit * unit_words
    for worker in prange(len(packed)):
        first, stop = share(len(panels), 1, np.int64(worker), len(packed))
        for panel in range(first, stop):
            j = panel * PANEL
            width = min(PANEL, n - j)
            for p in range(0, k, depth):
                own = packed[worker]
                pack_panel(pack_b, own, staging[worker], b, dtype, p, min(depth, k - p), j, width, transposed)
                target = panels[panel, p // depth * words :][:words]
                copy_block(target, own[: len(target)])


def _panels_shape(shape: Shape, micro: MicroKernel) -> Shape:
    depth, columns = shape
    return -(-columns // PANEL), micro.words(depth), PANEL


def packed_bytes(shape: Shape, micro: MicroKernel) -> int:
    """`shape` is B's."""
    return 4 * math.prod(_panels_shape(shape, micro))


class PackedWeight:
    def __init__(
        self, space: Array, b: Array, dtype: DType, shape: Shape, transposed: bool, micro: MicroKernel
    ) -> None:
        self.panels = space.view(np.float32).reshape(_panels_shape(shape, micro))
        packing = address_of(micro.pack_b), micro.depth_unit, micro.words(micro.depth_unit)
        self._arguments = self.panels, b.view(np.uint8), int(dtype), *shape, transposed, *packing
        self._is_filled = False

    def filled_before(self, launch: Launch, packed: Array, staging: Array) -> Launch:
        """The first product that runs packs the weight, with the GEMM's scratch."""
        fill = pack_weight.bind(*self._arguments, packed, staging)

        def run() -> None:
            if not self._is_filled:
                fill()
                self._is_filled = True
            launch()

        return run


class KeptWeights:
    """The weights that are asked for first get the room. Several programs of one model may share it."""

    def __init__(self, room: int) -> None:
        #: The bytes that no weight has yet.
        self.room = room
        self._space: Array | None = None
        self._weights: dict[tuple[object, ...], PackedWeight] = {}

    def packed(
        self, b: Array, dtype: DType, shape: Shape, transposed: bool, micro: MicroKernel
    ) -> PackedWeight | None:
        key = b.ctypes.data, dtype, shape, transposed
        size = packed_bytes(shape, micro)
        if key not in self._weights and size <= self.room:
            if self._space is None:  # small arrays would get no huge pages, which slows a product by a third
                self._space = CPU.allocate(self.room)
            own = self._space[-self.room :][:size]
            self._weights[key] = PackedWeight(own, b, dtype, shape, transposed, micro)
            self.room -= size
        return self._weights.get(key)

    def release(self) -> None:
        """Keeps no more. The memory is freed with the last launch that uses it."""
        self.room = 0
        self._space = None
        self._weights.clear()
