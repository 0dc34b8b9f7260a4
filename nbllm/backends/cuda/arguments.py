"""The types of arguments for kernels that work out their own addresses."""

import struct
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types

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

Matrix = Annotated[View, VIEW]
OutMatrix = Annotated[View, VIEW, WRITTEN]
Int32 = Annotated[int, types.int32]


def float_bits(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])
