"""Runs bound kernels on Numba's thread pool."""

import threading
from collections.abc import Iterable, Sequence

import numba

from nbllm import cluster
from nbllm.backends.cpu.compiler import KERNELS
from nbllm.backends.cpu.gemm.kept import KeptWeights, packed_bytes
from nbllm.backends.cpu.gemm.matmul import takes_int8
from nbllm.backends.cpu.gemm.micro_kernels import micro_kernel_for
from nbllm.backends.cpu.ops import (  # noqa: F401  (importing a kernel file registers its ops)
    activation,
    adafactor,
    attention,
    cached_attention,
    experts,
    linear,
    loss,
    norm,
    optimizer,
    recurrent,
    rope,
    rows,
    scan,
)
from nbllm.backends.cpu.target import INSTRUCTION_SET
from nbllm.dtypes import Shape
from nbllm.graph import ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.backend import CPU, BufferType, DeviceArray, HostBuffer, Launch
from nbllm.runtime.precision import EXACT, Precision

# Numba's fallback thread pool aborts the process when two Python threads use it at once.
_POOL = threading.RLock()


def _directions(node: Node) -> list[bool]:
    """Says of each of the node's products with its weight whether it is the forward one."""
    if len(node.inputs) < 2 or node.inputs[1].role is not Role.WEIGHT:  # a copy's memory is used again
        return []
    match node.op:
        case ops.Linear() | ops.OutputLoss():
            return [True]
        case ops.LinearBackwardInput():
            return [False]
        case ops.OutputLossBackwardInput():
            return [True, False]
    return []


class CpuBackend:
    name = "CPU"
    buffer_type: BufferType = CPU
    overlap = 0

    def __init__(self, threads: int = 0, precision: Precision = EXACT) -> None:
        self.precision = precision
        #: Work is divided among this many workers, and results depend on nothing else about the machine's
        #: threads. Workers beyond the pool's size take turns.
        self.workers = threads if threads > 0 else cluster.current().default_threads
        self._threads = min(self.workers, numba.config.NUMBA_NUM_THREADS)
        self.kept: KeptWeights | None = None

    def __str__(self) -> str:
        threads = "1 thread" if self._threads == 1 else f"{self._threads} threads"
        products_used = "" if self.precision == EXACT else f", {self.precision}"
        return f"CPU ({threads}, {INSTRUCTION_SET}{products_used})"

    def reaches(self, buffer_type: BufferType) -> bool:
        return isinstance(buffer_type, HostBuffer)

    def refusal(self, node: Node) -> str | None:
        return None if isinstance(node.op, ops.OnHost) else KERNELS.refusal(node)

    def bf16_positions(self, node: Node) -> None:
        return None

    def scratch(self, node: Node) -> Sequence[Tensor]:
        return [] if isinstance(node.op, ops.OnHost) else KERNELS.scratch(node, self.workers)

    def keep_packed_weights(self, nodes: Iterable[Node], room: int) -> int:
        """Lets these nodes keep their weights packed, in up to `room` bytes. Gives the bytes used."""
        shapes = dict[tuple[Tensor, bool], Shape]()
        for node in nodes:
            for is_forward in _directions(node):
                x, weight = node.inputs[:2]
                if takes_int8(x.shape[0], weight.shape, weight.dtype, self.precision.products_of(node)):
                    shapes[weight, is_forward] = weight.shape[::-1] if is_forward else weight.shape
        micro = micro_kernel_for("int8")
        sizes = [packed_bytes(shape, micro) for shape in shapes.values()]
        # A program that shares them may pack the head in other pieces.
        size = min(room, sum(sizes) + max(sizes, default=0))
        self.kept = KeptWeights(size)
        return size

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        if isinstance(node.op, ops.OnHost):
            return node.op.bind(*arrays)
        kept = self.kept if _directions(node) else None
        return KERNELS.bind(node, arrays, products=self.precision.products_of(node), kept=kept)

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        return launches

    def run(self, launches: Sequence[Launch]) -> None:
        with _POOL:
            previous = numba.get_num_threads()
            numba.set_num_threads(self._threads)
            try:
                for launch in launches:
                    launch()
            finally:
                numba.set_num_threads(previous)
