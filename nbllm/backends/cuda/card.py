"""What the back end needs of a card, be it real, simulated or only planned for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.runtime.backend import Launch

OLDEST_CAPABILITY = (7, 5)
#: The first compute capability whose tensor cores take bf16.
TENSOR_CORES = (8, 0)


class CardError(NbllmError):
    """A card's failure. Its `cause` leaves out the way out, for callers that take that way themselves."""

    def __init__(self, cause: str, way_out: str = "-ngl 0 runs on the CPU") -> None:
        super().__init__(f"{cause}. {way_out}.")
        self.cause = cause


class Kernel(Protocol):
    """What a card needs of a kernel. The simulator runs its function, and a real card its binary."""

    function: Callable[..., None]
    name: str
    threads: int
    signature: tuple[Any, ...]

    def binary(self, capability: tuple[int, int]) -> bytes: ...


class Command:
    #: Ranges of addresses. One that is both read and written need only be among the latter.
    reads: list[range]
    writes: list[range]

    def __call__(self) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Card:
    """By itself, a card to plan for. Subclasses can also run."""

    name: str
    model: str
    free_memory: int
    capability: tuple[int, int] = TENSOR_CORES
    multiprocessors: int = 1
    #: The blocks that run at once.
    resident_blocks: int = 1
    #: Changes with the card and its driver.
    identity: str = ""

    @property
    def usable_memory(self) -> int:
        """The driver needs some for kernel code and page tables."""
        return self.free_memory - min(self.free_memory // 20, 512 * 2**20)

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= TENSOR_CORES

    def allocate(self, size: int) -> tuple[int, object]:
        """The address of `size` zero bytes, and an object whose end frees them."""
        raise NotImplementedError

    def allocate_page_locked(self, size: int) -> Array:
        raise NotImplementedError

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy between any two addresses, on the host or on a card."""
        raise NotImplementedError

    def bind(self, function: Kernel, grid: tuple[int, ...], arguments: Sequence[Any]) -> Launch:
        raise NotImplementedError

    def capture(self, commands: Sequence[Command]) -> Sequence[Launch]:
        """The same work in as few launches as the card allows."""
        return commands

    def run(self, launches: Sequence[Launch]) -> None:
        """Queues them all, and then waits once."""
        raise NotImplementedError
