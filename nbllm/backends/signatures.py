"""The types of kernel arguments. A kernel's annotations are its Numba signature, so it compiles once."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import types
from numpy.typing import NDArray

# Matrices may be slices of wider ones. Inputs are typed read-only, as memory-mapped weights are.
In = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "A", readonly=True)]
Out = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "A")]
Bytes = Annotated[NDArray[np.uint8], types.Array(types.uint8, 2, "A", readonly=True)]
OutBytes = Annotated[NDArray[np.uint8], types.Array(types.uint8, 2, "A")]
Halves = Annotated[NDArray[np.uint16], types.Array(types.uint16, 2, "A", readonly=True)]
OutHalves = Annotated[NDArray[np.uint16], types.Array(types.uint16, 2, "A")]
Ints = Annotated[NDArray[np.int32], types.Array(types.int32, 1, "C", readonly=True)]
OutInts = Annotated[NDArray[np.int32], types.Array(types.int32, 1, "C")]
Floats = Annotated[NDArray[np.float32], types.Array(types.float32, 1, "C", readonly=True)]
OutFloats = Annotated[NDArray[np.float32], types.Array(types.float32, 1, "C")]
Table = Annotated[NDArray[np.int64], types.Array(types.int64, 2, "C", readonly=True)]
#: Working matrices, indexed [worker, row, column].
Scratch = Annotated[NDArray[np.float32], types.Array(types.float32, 3, "A")]

_SCALARS = {
    int: types.int64,
    float: types.float32,
    bool: types.boolean,
    range: types.range_state64_type,
    None: types.void,
}


def numba_type(hint: Any) -> Any:
    return _SCALARS.get(hint) or typing.get_args(hint)[1]


def signature_of(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(numba_type(each.annotation) for each in inspect.signature(function).parameters.values())
