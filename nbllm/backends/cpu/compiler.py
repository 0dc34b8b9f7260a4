"""The three decorators that turn annotated Python into machine code."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.registry import CPUDispatcher

from nbllm.backends.cpu.target import INSTRUCTION_SET
from nbllm.backends.kernel_cache import compile_cached, is_cached
from nbllm.backends.registry import Registry
from nbllm.backends.signatures import In, signature_of

KERNELS = Registry()
implements = KERNELS.implements

_TARGET = f"cpu-{INSTRUCTION_SET}"
_HELPER_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # nothing here allocates, so slices need no reference counts
}

Function = TypeVar("Function", bound=Callable[..., Any])


def has_cached_kernels() -> bool:
    return is_cached(_TARGET)


def inline(function: Function) -> Function:
    """A small function that is compiled into its callers, for whatever types they pass."""
    return cast(Function, numba.njit(forceinline=True, **_HELPER_OPTIONS)(function))


class _Subroutine(CPUDispatcher):
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        if not self.overloads:
            self.compile(signature_of(self.py_func))
            self.disable_compile()
        return super().get_call_template(arguments, keywords)


def subroutine(function: Function) -> Function:
    """A single-threaded function that kernels call, compiled with the first of them."""
    returns_view = function.__annotations__["return"] is In  # which Numba allows only with reference counts
    options = {**_HELPER_OPTIONS, "nopython": True, "_nrt": returns_view}
    return cast(Function, _Subroutine(function, targetoptions=options))


class kernel:
    """A function that Python calls, whose `prange` loops run on all threads."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._dispatcher: Any = None

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """Compiles the kernel, or loads it from the cache, and fixes its arguments."""
        if self._dispatcher is None:
            self._dispatcher = compile_cached(self._compile, _TARGET)
        return functools.partial(self._dispatcher, *arguments)

    def _compile(self, cache: bool) -> Any:
        # Only explicit loops are threaded: Numba's other rewrites would just lengthen the compile.
        rewrites = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
        options = {"error_model": "numpy", "no_cfunc_wrapper": True, "nogil": True, "cache": cache}
        parallel = dict.fromkeys(rewrites, False)
        return numba.njit([signature_of(self.function)], parallel=parallel, **options)(self.function)
