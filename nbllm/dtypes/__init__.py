"""Element types, named and numbered as in GGUF, and how their values lie in a NumPy array."""

import functools
import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from nbllm.dtypes import decoders

DType = gguf.GGMLQuantizationType
Array = NDArray[Any]
Shape = tuple[int, ...]

FLOAT_TYPES = DType.F32, DType.F16, DType.BF16
BLOCK_TYPES = decoders.BLOCK_TYPES
#: The block types IQ1 to IQ3, in which an index stands for several values.
CODEBOOK_TYPES = decoders.CODEBOOK_TYPES
#: The types that kernels read as weights, and those that they can also update.
DECODED_TYPES = FLOAT_TYPES + BLOCK_TYPES
TRAINED_TYPES = DType.F32, DType.BF16

# Numba has no 16-bit floats, so those are held as their bits. Block types are held as bytes.
_ELEMENTS: dict[DType, type] = {
    DType.F32: np.float32,
    DType.F16: np.uint16,
    DType.BF16: np.uint16,
    DType.I32: np.int32,
}


def dtype_named(name: str) -> DType:
    return DType.__members__[name.upper()]


def element_of(dtype: DType) -> np.dtype[Any]:
    return np.dtype(_ELEMENTS.get(dtype, np.uint8))


def byte_size(shape: Shape, dtype: DType) -> int:
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[dtype]
    return math.prod(shape) // block_elements * block_bytes


def view_as(raw: Array, shape: Shape, dtype: DType) -> Array:
    """Views a tensor's bytes as an array with the tensor's rows."""
    return raw.view(element_of(dtype)).reshape(*shape[:-1], -1)


def to_float32(stored: Array, dtype: DType) -> Array:
    return gguf.dequantize(stored.view(np.uint8), dtype)


@functools.cache
def is_readable(dtype: DType) -> bool:
    try:
        to_float32(np.zeros(gguf.GGML_QUANT_SIZES[dtype][1], np.uint8), dtype)
    except NotImplementedError:
        return False
    return True


def from_float32(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):  # an overflow shows as infinity in the result
        return gguf.quantize(values, dtype).view(element_of(dtype))
