"""The protocols of a back end and of its memory, and the buffer types in ordinary host memory."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from nbllm import host
from nbllm.dtypes import Array, view_as
from nbllm.graph.graph import Node
from nbllm.graph.tensor import Tensor
from nbllm.runtime.precision import Precision

#: An array in some buffer. It can be sliced like NumPy's; only its buffer type and back end know more.
type DeviceArray = Any
#: A kernel with all its arguments bound.
type Launch = Callable[[], None]

#: On the host, every tensor starts on a cache line, which is also enough for any vector load.
ALIGNMENT = 64
#: Loading a weight is mostly page faults, which a few threads take side by side.
COPIERS = min(4, host.default_threads())
#: A smaller array is copied by one thread.
LARGE_BYTES = 2**20


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class BufferType(Protocol):
    """A kind of memory."""

    name: str
    alignment: int

    def allocate(self, size: int) -> DeviceArray:
        """Allocates an aligned arena of `size` zero bytes."""

    def view(self, arena: DeviceArray, offset: int, tensor: Tensor) -> DeviceArray: ...

    def write(self, target: DeviceArray, values: Array) -> None: ...

    def read(self, source: DeviceArray) -> Array:
        """Returns the values on the host. They may be the buffer's own memory, valid until the next run."""


class Backend(Protocol):
    """A device and its kernels."""

    name: str
    #: Where its activations and scratch space go.
    buffer_type: BufferType
    precision: Precision
    #: The device overlaps nodes that share no memory, so memory rests for this many nodes between uses.
    overlap: int

    def reaches(self, buffer_type: BufferType) -> bool: ...

    def refusal(self, node: Node) -> str | None:
        """Says why this back end cannot run the node, or returns None if it can."""

    def bf16_positions(self, node: Node) -> Collection[int] | None:
        """The positions of the node's tensors that its kernels take in bf16, or None if it is not fused."""

    def scratch(self, node: Node) -> Sequence[Tensor]:
        """Working space that the node's kernels need only while they run."""

    def bind(self, node: Node, arrays: Sequence[DeviceArray]) -> Launch:
        """Binds the node's kernels to its arrays: outputs, then inputs, then scratch."""

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        """Prepares the launches as a whole, to be run many times."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Runs one split, and returns when its results are in memory."""


@dataclass(frozen=True)
class InTurn:
    launches: Sequence[Launch]

    def __call__(self) -> None:
        for launch in self.launches:
            launch()


class HostBuffer:
    alignment = ALIGNMENT

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def allocate(self, size: int) -> Array:
        # One large array, for which NumPy asks the system for huge pages.
        raw = np.zeros(size + ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % ALIGNMENT :][:size]

    def view(self, arena: Array, offset: int, tensor: Tensor) -> Array:
        return view_as(arena[offset : offset + tensor.nbytes], tensor.shape, tensor.dtype)

    def write(self, target: Array, values: Array) -> None:
        if target.nbytes < LARGE_BYTES or target.shape != values.shape:
            np.copyto(target, values)
            return
        with ThreadPoolExecutor(COPIERS) as pool:
            list(pool.map(np.copyto, np.array_split(target, COPIERS), np.array_split(values, COPIERS)))

    def read(self, source: Array) -> Array:
        return source


CPU = HostBuffer("CPU")
#: Weights used where they lie, in the model's memory-mapped file. It has no arena and is read-only.
CPU_MAPPED = HostBuffer("CPU_Mapped")
