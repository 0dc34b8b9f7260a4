"""The three decorators that turn annotated Python into machine code."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import is_jitted, lower_builtin

from nbllm.backends.cpu.target import INSTRUCTION_SET
from nbllm.backends.kernel_cache import compile_cached, is_cached
from nbllm.backends.registry import Registry
from nbllm.backends.signatures import In, numba_type, signature_of

KERNELS = Registry()
implements = KERNELS.implements

_TARGET = f"cpu-{INSTRUCTION_SET}"
# Nothing here allocates, so slices need no reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

Function = TypeVar("Function", bound=Callable[..., Any])


def has_cached_kernels() -> bool:
    return is_cached(_TARGET)


def inline(function: Function) -> Function:
    """A small function that is compiled into its callers, for whatever types they pass."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **wrappers, **_OPTIONS)(function))


def _symbol(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}"


def _signature(function: Callable[..., Any]) -> Any:
    return numba_type(function.__annotations__["return"])(*signature_of(function))


def subroutine(function: Function) -> Function:
    """A single-threaded function that kernels call by its symbol.

    Numba would link a copy into each caller and optimize it again there, which doubles the compile time.
    """

    def call(context: Any, build: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        result, *parameters = map(context.get_value_type, (signature.return_type, *signature.args))
        kind = ir.FunctionType(result, parameters)
        return build.call(cgutils.get_or_insert_function(build.module, kind, _symbol(function)), arguments)

    template = type(
        function.__name__, (ConcreteTemplate,), {"key": function, "cases": [_signature(function)]}
    )
    infer_global(function, numba.types.Function(template))
    lower_builtin(function, *signature_of(function))(call)
    function.is_subroutine = True  # type: ignore[attr-defined]
    return function


def _load_callees(function: Any) -> None:
    for callee in map(function.__globals__.get, function.__code__.co_names):
        if is_jitted(callee):
            _load_callees(callee.py_func)
        elif getattr(callee, "is_subroutine", False):
            _load_subroutine(callee)


@functools.cache
def _load_subroutine(function: Callable[..., Any]) -> object:
    _load_callees(function)
    # Numba lets a view be returned only with reference counts.
    options = _OPTIONS | {"_nrt": function.__annotations__["return"] is In}
    compiled = compile_cached(
        lambda cache: numba.cfunc(_signature(function), cache=cache, **options)(function), _TARGET
    )
    binding.add_symbol(_symbol(function), compiled.address)
    return compiled  # which owns the code


class kernel:
    """A function that Python calls, whose `prange` loops run on all threads."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._dispatcher: Any = None

    def bind(self, *arguments: Any) -> Callable[[], None]:
        """Compiles the kernel, or loads it from the cache, and fixes its arguments."""
        if self._dispatcher is None:
            _load_callees(self.function)
            self._dispatcher = compile_cached(self._compile, _TARGET)
        return functools.partial(self._dispatcher, *arguments)

    def _compile(self, cache: bool) -> Any:
        # Only explicit loops are threaded: Numba's other rewrites would just lengthen the compile.
        rewrites = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")
        options = {"error_model": "numpy", "no_cfunc_wrapper": True, "nogil": True, "cache": cache}
        parallel = dict.fromkeys(rewrites, False)
        return numba.njit([signature_of(self.function)], parallel=parallel, **options)(self.function)
