"""Lets each back end compile the plain Python in `nbllm.dtypes` in its own way."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def compiled_copy(module: ModuleType, decorate: Callable[[Any], Any], **replacements: Any) -> Any:
    """A copy of the module whose functions are decorated, and call each other's copies or replacements."""
    copy = ModuleType(module.__name__)
    namespace = vars(copy)
    for name, value in vars(module).items():
        is_function = isinstance(value, FunctionType)
        namespace[name] = decorate(FunctionType(value.__code__, namespace)) if is_function else value
    namespace.update(replacements)
    return copy
