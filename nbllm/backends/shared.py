"""Lets each back end compile the plain Python in `nbllm.dtypes` in its own way."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


def compiled_copy(module: ModuleType, decorate: Callable[[Any], Any], **replacements: Any) -> Any:
    """Copies a module with its functions decorated. The copies call each other, or the replacements."""
    copy = ModuleType(module.__name__)
    namespace = vars(copy)
    for name, value in vars(module).items():
        is_function = isinstance(value, FunctionType)
        namespace[name] = decorate(FunctionType(value.__code__, namespace)) if is_function else value
    namespace.update(replacements)
    return copy
