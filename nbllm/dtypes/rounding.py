"""Stochastic rounding, and the 8-bit moments that rest on it. Plain Python that each back end compiles.

The functions work on the bits of float32 numbers: one at a time on a card, and in vectors on the CPU.

An 8-bit moment is a float with three bits of mantissa, stored as its distance from the `floor` of its block.
The floor lies so that the block's largest value just fits, which gives a mean 16 octaves and a sign, and a
variance 32 octaves. All floors lie on one grid, so a value that does not change is never rounded again.
"""

from typing import Any

type Bits = Any

#: The values that share a floor.
MOMENT_BLOCK = 256
LARGEST_MEAN = 127
LARGEST_VARIANCE = 255
_DROPPED = 20


def larger(a: Bits, b: Bits) -> Bits:
    return a if a > b else b


def scramble(x: Bits) -> Bits:
    """A 32-bit hash, with multipliers from the Hash Prospector. A draw is the hash of a counter."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ x >> 15) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ x >> 15


def _add_to_magnitude(bits: Bits, noise: Bits) -> Bits:
    """Adds noise to a float's magnitude. A NaN must not carry into the sign, which would make it zero."""
    return bits + noise - larger((bits & 0x7FFFFFFF) - 0x7FC00000, 0)


def round_to_bf16(bits: Bits, noise: Bits) -> Bits:
    """Casts to bf16 with stochastic rounding.

    A value goes up with a probability equal to the fraction that is dropped, so that no step is lost on
    average.
    """
    return _add_to_magnitude(bits, noise & 0xFFFF) >> 16


def nearest_bf16(bits: Bits) -> Bits:
    """Casts to the nearest bf16. A tie goes to the even neighbour."""
    return round_to_bf16(bits, (bits >> 16 & 1) + 0x7FFF)


def round_moment(bits: Bits, noise: Bits) -> Bits:
    """Rounds a moment stochastically to three bits of mantissa.

    Rounding to nearest would freeze a variance, which moves by a thousandth in a step.
    """
    return _add_to_magnitude(bits, (noise & 0xFFFF) << _DROPPED - 16) >> _DROPPED << _DROPPED


def floor_below(peak: Bits, largest_code: int) -> Bits:
    return larger((peak >> _DROPPED) - largest_code, 0)


def encode_variance(bits: Bits, floor: Bits) -> Bits:
    """Encodes a variance as its distance from the floor.

    Anything smaller becomes the floor. That shortens a step, where zero could make it huge.
    """
    return larger(((bits & 0x7FFFFFFF) >> _DROPPED) - floor, 0)


def decode_variance(code: Bits, floor: Bits) -> Bits:
    return code + floor << _DROPPED


def encode_mean(bits: Bits, floor: Bits) -> Bits:
    return bits >> 24 & 128 | encode_variance(bits, floor)


def decode_mean(code: Bits, floor: Bits) -> Bits:
    """Decodes a mean's code, in which the floor stands for zero."""
    is_above_floor = (code & 127) + 127 >> 7
    return (code & 128) << 24 | decode_variance(code & 127, floor * is_above_floor)
