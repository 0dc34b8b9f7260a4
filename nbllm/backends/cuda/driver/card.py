"""The interface of a card, be it real, simulated or only planned for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Protocol

import numpy as np

from nbllm.dtypes import Array, Shape
from nbllm.errors import NbllmError
from nbllm.runtime.backend import InTurn, Launch

OLDEST_CAPABILITY = (7, 5)
#: The first compute capability whose tensor cores take bf16.
TENSOR_CORES = (8, 0)
#: The only compute capability that has wgmma.
HOPPER = (9, 0)
#: The threads of a warp.
WARP = 32
#: The size of the copy engine's description of a matrix.
TENSOR_MAP_BYTES = 128


class CardError(NbllmError):
    """A card's failure. Its `cause` leaves out the suggestion, for callers that follow it themselves."""

    def __init__(self, cause: str, suggestion: str = "-ngl 0 runs on the CPU") -> None:
        super().__init__(f"{cause}. {suggestion}.")
        self.cause = cause


class Kernel(Protocol):
    """A kernel as a card sees it. The simulator runs its function, and a real card its binary."""

    function: Callable[..., None]
    name: str
    threads: int
    #: The bytes of dynamic shared memory.
    shared: int
    signature: tuple[Any, ...]
    #: For each argument, whether the kernel may write to it.
    writes: tuple[bool, ...]

    def binary(self, capability: tuple[int, int]) -> bytes: ...


class Command:
    #: Ranges of addresses. One that is both read and written need only be among the latter.
    reads: list[range]
    writes: list[range]

    def __call__(self) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Card:
    """A card that can be planned for. Subclasses can also run kernels."""

    name: str
    model: str
    free_memory: int
    capability: tuple[int, int] = TENSOR_CORES
    multiprocessors: int = 1
    #: The blocks that run at once.
    resident_blocks: int = 1
    #: Changes with the card and its driver.
    identity: str = ""
    #: Cleared if the wgmma kernels fail their check.
    allows_wgmma: bool = True

    @property
    def usable_memory(self) -> int:
        """The free memory, less what the driver needs for kernel code and page tables."""
        return self.free_memory - min(self.free_memory // 20, 512 * 2**20)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= TENSOR_CORES

    @property
    def uses_wgmma(self) -> bool:
        return self.capability == HOPPER and self.allows_wgmma

    def allocate(self, size: int) -> tuple[int, object]:
        """Allocates `size` zero bytes, and returns their address and an object whose end frees them."""
        raise NotImplementedError

    def allocate_page_locked(self, size: int) -> Array:
        raise NotImplementedError

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy between any two addresses, on the host or on a card."""
        raise NotImplementedError

    def tensor_map(self, address: int, shape: Shape, stride: int, size: int, box_rows: int) -> Array:
        """Describes a matrix to Hopper's copy engine, which moves it in swizzled boxes, 128 bytes wide.

        The matrix's elements have `size` bytes.
        """
        raise NotImplementedError

    def bind(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> Launch:
        raise NotImplementedError

    def capture(self, commands: Sequence[Command]) -> Sequence[Launch]:
        """Combines the commands into as few launches as the card allows."""
        return commands

    def run(self, launches: Sequence[Launch]) -> None:
        """Queues all the launches, and then waits once."""
        raise NotImplementedError


class SketchCard(Card):
    """A card to which kernels are bound only to learn what they need.

    Nothing is compiled, allocated or run.
    """

    @classmethod
    def like(cls, card: Card) -> "SketchCard":
        return cls(**{field.name: getattr(card, field.name) for field in fields(Card)})

    def allocate(self, size: int) -> tuple[int, object]:
        return 0, None

    def tensor_map(self, address: int, shape: Shape, stride: int, size: int, box_rows: int) -> Array:
        return np.zeros(TENSOR_MAP_BYTES, np.uint8)

    def bind(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> Launch:
        return InTurn([])

    def run(self, launches: Sequence[Launch]) -> None:
        pass
