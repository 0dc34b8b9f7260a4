"""The arguments of kernels that work out their own addresses, and how any argument reaches a card."""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numba import types

from nbllm.backends.cuda.driver.memory import CardArray

# NumPy's integer types as kernels use them, to say how many bits a number has. To mypy it stays an int.
#
# Numba's integer arithmetic has 64 bits, even on two int32, so a loop's counters are cast back.

int32: Any = np.int32
int64: Any = np.int64
uint32: Any = np.uint32
uint64: Any = np.uint64


class View(NamedTuple):
    """A matrix of any type, as a kernel gets it. A vector is one row. One that is left out has no rows."""

    address: int
    #: The bytes from one row to the next.
    pitch: int
    rows: int
    columns: int
    dtype: int


VIEW = types.NamedTuple([types.int64, *[types.int32] * 4], View)
WRITTEN = "written"

Matrix: TypeAlias = Annotated[View, VIEW]
OutMatrix: TypeAlias = Annotated[View, VIEW, WRITTEN]
Int32: TypeAlias = Annotated[int, types.int32]


def view_of(array: CardArray | None) -> View:
    if array is None:
        return View(0, 0, 0, 0, 0)
    return View(array.address, array.stride, array.rows, array.columns, int(array.dtype))


def float_bits(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def pack_arguments(signature: Sequence[Any], arguments: Sequence[Any]) -> tuple[int, object]:
    """The address of pointers to a kernel's parameters, in the order of Numba's ABI, and their owner."""
    words: list[int] = []
    for kind, value in zip(signature, arguments, strict=True):
        if kind == VIEW:
            words += view_of(value)
        elif isinstance(value, CardArray):
            if (kind.ndim, kind.dtype.name) != (len(value.shape), value.element.name):
                raise TypeError(f"{value.element} {value.shape} was given for {kind}")
            owners = [0, 0]  # meminfo and parent, which mean nothing on a card
            size = math.prod(value.shape)
            words += [*owners, size, value.element.itemsize, value.address, *value.shape, *value.strides]
        else:
            words.append(float_bits(value) if kind.name == "float32" else int(value))
    packed = np.array(words, np.int64)  # each in the low bytes of a word
    pointers = packed.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
    return pointers.ctypes.data, (packed, pointers)
