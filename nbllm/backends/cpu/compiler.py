"""The decorators that turn annotated Python into machine code."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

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


def has_cached_kernels() -> bool:
    return is_cached(_TARGET)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a small function to be compiled into its callers, for whatever types they pass."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **wrappers, **_OPTIONS)(function))


def _symbol(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}"


def _signature(function: Callable[..., Any]) -> Any:
    return numba_type(function.__annotations__["return"])(*signature_of(function))


def _function_type(context: Any, function: Callable[..., Any]) -> ir.FunctionType:
    signature = _signature(function)
    result, *parameters = map(context.get_value_type, (signature.return_type, *signature.args))
    return ir.FunctionType(result, parameters)


def declare(key: Callable[..., Any], signature: Any, call: Callable[..., ir.Value]) -> None:
    template = type(key.__name__, (ConcreteTemplate,), {"key": key, "cases": [signature]})
    infer_global(key, numba.types.Function(template))
    lower_builtin(key, *signature.args)(call)


def call_symbol(function: Callable[..., Any], context: Any, build: ir.IRBuilder, arguments: Any) -> ir.Value:
    kind = _function_type(context, function)
    return build.call(cgutils.get_or_insert_function(build.module, kind, _symbol(function)), arguments)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a single-threaded function that kernels call by its symbol.

    Numba would link a copy into each caller and optimize it again there, which doubles the compile time.
    """

    def call(context: Any, build: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        return call_symbol(function, context, build, arguments)

    declare(function, _signature(function), call)
    function.is_subroutine = True  # type: ignore[attr-defined]
    return function


def by_address(example: Callable[..., Any]) -> Callable[..., Any]:
    """Gives kernels `call(address, *arguments)`, for any subroutine that is annotated like `example`.

    So one kernel serves many subroutines, and a run compiles only those whose address it asks for.
    """

    def key() -> None:
        """Numba knows a function by its identity."""

    def call(context: Any, build: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        address, *rest = arguments
        return build.call(build.inttoptr(address, _function_type(context, example).as_pointer()), rest)

    signature = _signature(example)
    declare(key, signature.return_type(numba.types.int64, *signature.args), call)
    return key


def address_of(function: Callable[..., Any]) -> int:
    """Compiles the subroutine, or loads it from the cache."""
    return int(_load_subroutine(function).address)


def variant[Function: Callable[..., Any]](function: Function, name: str, **constants: Any) -> Function:
    """Makes a copy of a function as a subroutine, with other values for some of its module's globals.

    Numba cannot cache a closure over compiled functions. It caches a variant by name, so `name` must
    determine the constants.
    """
    copy = FunctionType(function.__code__, function.__globals__ | constants, f"{function.__name__}_{name}")
    copy.__qualname__ = copy.__name__
    copy.__annotations__ = function.__annotations__
    return cast(Function, subroutine(copy))


def _load_callees(function: Any) -> None:
    for callee in map(function.__globals__.get, function.__code__.co_names):
        if is_jitted(callee):
            _load_callees(callee.py_func)
        elif getattr(callee, "is_subroutine", False):
            _load_subroutine(callee)


@functools.cache
def _load_subroutine(function: Callable[..., Any]) -> Any:
    _load_callees(function)
    # Numba lets a view be returned only with reference counts.
    options = _OPTIONS | {"_nrt": function.__annotations__["return"] is In}
    compiled = compile_cached(
        lambda cache: numba.cfunc(_signature(function), cache=cache, **options)(function), _TARGET
    )
    binding.add_symbol(_symbol(function), compiled.address)
    return compiled  # which owns the code
