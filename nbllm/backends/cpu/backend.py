"""Binds the CPU's kernels, and runs them on a team of threads."""

from collections.abc import Collection, Iterable, Sequence

import numba

from nbllm import cluster
from nbllm.backends.cpu.compiler import KERNELS
from nbllm.backends.cpu.gemm.choice import rounding_kernel
from nbllm.backends.cpu.gemm.panels import KeptWeights, packed_bytes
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
from nbllm.backends.cpu.stages import sealed
from nbllm.backends.cpu.target import INSTRUCTION_SET
from nbllm.backends.cpu.team import team_of
from nbllm.graph import branches, ops
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.backend import CPU, BufferType, DeviceArray, HostBuffer, Launch
from nbllm.runtime.precision import EXACT, Precision


def _directions(node: Node) -> list[bool]:
    """Says of each of the node's products with its weight whether it is the forward one."""
    match node.op:
        case ops.Linear() | branches.LinearWithBranch() | ops.OutputLoss():
            return [True]
        case ops.LinearBackwardInput() | branches.LinearBackwardInputWithBranch():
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
        #: Work is divided for this many workers, and results depend on nothing else about the machine's
        #: threads. But there are no more threads than the process has cores, or than Numba may use.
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
        if isinstance(node.op, ops.OnHost):
            return []
        return KERNELS.scratch(node, self.workers, products=self.precision.products_of(node))

    def keep_packed_weights(self, nodes: Iterable[Node], mapped: Collection[Tensor], room: int) -> int:
        """Lets the nodes keep their `mapped` weights packed, in up to `room` bytes. Gives the bytes used."""
        by_weight = dict[tuple[Tensor, bool], int]()
        for node in nodes:
            for is_forward in _directions(node):
                x, weight = node.inputs[:2]
                micro = rounding_kernel(
                    x.shape[0], weight.shape, weight.dtype, self.precision.products_of(node)
                )
                if micro and weight.root in mapped:
                    shape = weight.shape[::-1] if is_forward else weight.shape
                    by_weight[weight, is_forward] = packed_bytes(shape, micro)
        sizes = by_weight.values()
        # A program that shares them may pack the head in other pieces.
        size = min(room, sum(sizes) + max(sizes, default=0))
        self.kept = KeptWeights(size)
        return size

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        if isinstance(node.op, ops.OnHost):
            return node.op.bind(*arrays)
        # Only the weights of a mapped file are read-only, and only they can neither change nor move.
        is_frozen = _directions(node) and not arrays[len(node.outputs) + 1].flags.writeable
        kept = self.kept if is_frozen else None
        return KERNELS.bind(node, arrays, products=self.precision.products_of(node), kept=kept)

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        return [sealed(launches)]

    def run(self, launches: Sequence[Launch]) -> None:
        team_of(self._threads).run(launches)
