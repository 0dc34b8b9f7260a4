"""Writes Q4_K, Q5_K and Q6_K, which the gguf package only reads. `dtypes.decoders` describes their blocks."""

import functools
from collections.abc import Callable

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.scale_search import search_scales
from nbllm.dtypes import Array, DType


def _ratio(a: Array, b: Array) -> Array:
    quotient: Array = a / np.where(b == 0, np.float32(np.inf), b)
    return quotient


def _extreme(values: Array) -> Array:
    """Along the first axis, the value that is furthest from zero."""
    low, high = values.min(axis=0), values.max(axis=0)
    extreme: Array = np.where(-low > high, low, high)
    return extreme


def _searched(scales: Array, offsets: Array, groups: Array, importance: Array, *codes: int) -> Array:
    fit = np.stack([scales, offsets])
    CpuBackend().run([search_scales.bind(fit, groups, importance, *codes)])
    return fit


def _in_units(values: Array, unit: Array, lowest: int, highest: int) -> tuple[Array, Array, Array]:
    """Each block's float16 unit as bytes, its values as whole units, and what those decode to, in one row."""
    unit = unit.astype(np.float16)[:, None]
    counts = np.rint(_ratio(values, unit)).clip(lowest, highest)
    return unit.view(np.uint8), counts.astype(np.int8).view(np.uint8), (counts * unit).ravel()


def _packed(codes: Array, bits: int, distance: int) -> Array:
    """Each byte takes the low `bits` of codes that lie `distance` apart, the first in its lowest bits."""
    fields = (codes & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, distance)
    shifted = (fields[:, :, at] << at * bits for at in range(8 // bits))
    packed: Array = functools.reduce(np.bitwise_or, shifted)
    return packed.reshape(len(codes), -1)


def _with_minimums(values: Array, bits: int) -> Array:
    groups, highest = np.ascontiguousarray(values.reshape(-1, 32).T), 2**bits - 1
    low = np.minimum(groups.min(axis=0), 0)
    importance = np.abs(groups) + np.sqrt(np.square(groups).mean(axis=0))  # large weights matter more
    scales, offsets = _searched((groups.max(axis=0) - low) / highest, low, groups, importance, 0, highest)
    scales, minimums = scales.reshape(-1, 8), -offsets.reshape(-1, 8)
    unit, scale_bits, scales = _in_units(scales, scales.max(axis=1) / 63, 0, 63)
    minimum_unit, minimum_bits, minimums = _in_units(minimums, minimums.max(axis=1) / 63, 0, 63)
    positions = _ratio(values.reshape(-1, 32) + minimums[:, None], scales[:, None])
    codes = np.rint(positions).clip(0, highest).astype(np.uint8).reshape(-1, 256)
    six_bit_fields = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scale_bits, minimum_bits)]
    six_bit_fields.append(scale_bits[:, 4:] & 15 | minimum_bits[:, 4:] << 4)
    fifth_bits = [_packed(codes >> 4, 1, 32)] if bits == 5 else []
    return np.hstack([unit, minimum_unit, *six_bit_fields, *fifth_bits, _packed(codes, 4, 32)])


def _q6_k(values: Array) -> Array:
    groups = np.ascontiguousarray(values.reshape(-1, 16).T)
    first = _extreme(groups) / -32  # the negative side has one more level, so the extreme goes there
    scales = _searched(first, np.zeros_like(first), groups, np.square(groups), -32, 31)[0].reshape(-1, 16)
    unit, scale_bits, scales = _in_units(scales, _extreme(scales.T) / -128, -128, 127)
    positions = _ratio(values.reshape(-1, 16), scales[:, None])
    codes = (np.rint(positions).clip(-32, 31) + 32).astype(np.uint8).reshape(-1, 256)
    return np.hstack([_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), scale_bits, unit])


#: From float32 values to one row of bytes for each block.
ENCODERS: dict[DType, Callable[[Array], Array]] = {
    DType.Q4_K: functools.partial(_with_minimums, bits=4),
    DType.Q5_K: functools.partial(_with_minimums, bits=5),
    DType.Q6_K: _q6_k,
}
