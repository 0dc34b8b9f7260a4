"""The decorators for CUDA kernels, and the way from a kernel to machine code for a card."""

import importlib.metadata
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast, get_args

from numba import types

from nbllm.backends.cuda import SIMULATED
from nbllm.backends.cuda.arguments import WRITTEN
from nbllm.backends.cuda.driver.card import HOPPER, OLDEST_CAPABILITY, CardError
from nbllm.backends.cuda.driver.commands import Call
from nbllm.backends.cuda.toolkit import COMPILED, compile_ptx, cuda
from nbllm.backends.kernel_cache import announce_compiling, cached_bytes
from nbllm.backends.registry import Registry
from nbllm.backends.signatures import signature_of

if TYPE_CHECKING or not COMPILED:
    from nbllm.backends.cuda import twins as hardware
else:
    from nbllm.backends.cuda import intrinsics as hardware

__all__ = [
    "KERNELS",
    "THREADS",
    "WAVES",
    "assemble",
    "cooperative",
    "device",
    "hardware",
    "implements",
    "kernel",
    "namespace",
]

KERNELS = Registry()
implements = KERNELS.implements

THREADS = 256
#: Enough blocks that a card has others to run while some wait for memory, in multiples of those resident.
WAVES = 4


def device[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a function that kernels call. The simulator runs it as plain Python, which is far faster."""
    return cast(Function, cuda.jit(device=True, forceinline=True)(function)) if COMPILED else function


def cooperative[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a device function that uses `cuda` outside its kernel's file.

    The simulator must be told of those.
    """
    return cast(Function, cuda.jit(device=True)(function)) if SIMULATED else device(function)


def namespace(**members: Any) -> Any:
    """Holds device functions and constants, so that a kernel can take them from its closure by name."""
    module = ModuleType("namespace")
    vars(module).update(members)
    return module


class kernel:
    """A function that runs on a grid of one-dimensional blocks. Its first argument says on which card."""

    by_name: "dict[str, kernel]" = {}  # noqa: RUF012

    def __init__(
        self,
        function: Callable[..., None],
        threads: int = THREADS,
        blocks: int = 4,
        variant: str = "",
        oldest: tuple[int, int] = OLDEST_CAPABILITY,
        shared: int = 0,
    ) -> None:
        """The compiler limits the registers so that `blocks` blocks fit on a multiprocessor."""
        self.function = function
        self.name = function.__name__ + variant
        self.threads = threads
        self.blocks = blocks
        self.oldest = oldest
        self.shared = shared
        self.signature = signature_of(function)
        hints = [each.annotation for each in inspect.signature(function).parameters.values()]
        self.writes = tuple(
            kind.mutable if isinstance(kind, types.Array) else WRITTEN in get_args(hint)
            for kind, hint in zip(self.signature, hints, strict=True)
        )
        self.by_name[self.name] = self

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == HOPPER if self.oldest == HOPPER else capability >= self.oldest

    def bind(self, grid: tuple[int, ...], *arguments: Any) -> Call:
        return Call(self, grid, arguments)

    def bind_rows(self, rows: int, *arguments: Any) -> Call:
        """Binds a kernel whose blocks stride over their work, with at most WAVES waves of blocks."""
        return self.bind((min(rows, WAVES * arguments[0].card.resident_blocks),), *arguments)

    def ptx(self) -> str:
        """Compiles the kernel to PTX, or loads that from the cache.

        PTX runs on any later card, so the compiler need not know the card. Only the assembler must.
        """

        def build() -> bytes:
            text = compile_ptx(self.function, self.signature, self.oldest, (self.threads, self.blocks))
            text = text.replace(".target sm_90", ".target sm_90a")  # which has wgmma
            # Numba's name for the entry differs from run to run.
            return text.replace(re.findall(r"\.entry\s+(\w+)", text)[0], self.name).encode()

        return cached_bytes(build, _cache_target(self.oldest), f"{self.name}.ptx").decode()

    def binary(self, capability: tuple[int, int]) -> bytes:
        def build() -> bytes:
            announce_compiling()
            try:
                return assemble(self.ptx(), capability)[0]
            except Exception as error:  # three libraries are at work, each with errors of its own
                cause = str(error).strip().partition("\n")[0]
                raise CardError(f"The CUDA packages could not compile {self.name} ({cause})") from error

        return cached_bytes(build, _cache_target(capability), f"{self.name}.cubin")


def _cache_target(capability: tuple[int, int]) -> str:
    return "cuda-{}-sm_{}{}".format(importlib.metadata.version("numba-cuda"), *capability)


def assemble(ptx: str, capability: tuple[int, int], *options: str) -> tuple[bytes, str]:
    """Assembles PTX, and returns machine code and the assembler's log.

    A driver older than the compiler would refuse the PTX itself.
    """
    from cuda.bindings import nvjitlink

    flags = ["-arch=sm_{}{}".format(*capability) + ("a" if ".target sm_90a" in ptx else ""), *options]
    source = ptx.encode()
    linker = nvjitlink.create(len(flags), flags)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        binary = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, binary)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
        return bytes(binary), log.decode()
    finally:
        nvjitlink.destroy(linker)
