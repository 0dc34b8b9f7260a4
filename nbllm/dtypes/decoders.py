"""Decoders from stored bits to float32. They are plain Python that each back end compiles.

Every block type comes in runs of 16 values that share a scale and an offset. Its decoder takes a row's bytes,
the number of a run in that row and a lane of the run, and gives the code, scale and offset of
value = code · scale + offset. A card decodes one lane at a time. The CPU passes all 16 lanes as a vector and
replaces `lane_byte` and `with_lane_bit`, so a code may use only integer operators, and no branch.

Each decoder's docstring lists its block's fields, with their sizes in bytes. d and min are float16.
"""

from typing import Any, TypeAlias

import numpy as np
from gguf import GGMLQuantizationType as DType
from gguf.quants import IQ4_NL

RUN = 16
Row: TypeAlias = Any
Lanes: TypeAlias = Any
Decoded: TypeAlias = tuple[Lanes, np.float32, np.float32]

_NO_OFFSET = np.float32(0)


def decode_bf16(bits: np.uint16) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


def decode_f16(bits: np.uint16) -> np.float32:
    """Decodes a float16 with no branch once compiled, and without forming a slow subnormal float32."""
    magnitude = np.uint32(np.uint32(bits) & np.uint32(0x7FFF))
    rebias = np.uint32(224 << 23) if magnitude >= np.uint32(0x7C00) else np.uint32(112 << 23)
    normal = np.uint32((magnitude << np.uint32(13)) + rebias).view(np.float32)
    subnormal = np.float32(np.int32(magnitude)) * np.float32(2.0**-24)
    value = subnormal if magnitude < np.uint32(0x0400) else normal
    return -value if bits >= np.uint16(0x8000) else value


def _byte(row: Row, at: int) -> Any:
    return np.int64(row[at])


def lane_byte(row: Row, at: int, lane: Lanes) -> Lanes:
    return _byte(row, at + lane)


def with_lane_bit(nibble: Lanes, bits: int, lane: Lanes) -> Lanes:
    """Adds a fifth bit to the nibble, which is the lane's own bit of `bits`."""
    return (bits >> lane & 1) << 4 | nibble


def _word(row: Row, at: int) -> Any:
    return _byte(row, at) | _byte(row, at + 1) << 8


def _f16(row: Row, at: int) -> np.float32:
    return decode_f16(np.uint16(_word(row, at)))


def _signed(byte: Lanes) -> Lanes:
    return (byte ^ 128) - 128


def _nibble(row: Row, at: int, upper: int, lane: Lanes) -> Lanes:
    return lane_byte(row, at, lane) >> 4 * upper & 15


def _q4_0(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, nibbles 16. The lower nibbles are the first run."""
    at = (run >> 1) * 18
    return _nibble(row, at + 2, run & 1, lane) - 8, _f16(row, at), _NO_OFFSET


def _q4_1(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, min 2, nibbles 16."""
    at = (run >> 1) * 20
    return _nibble(row, at + 4, run & 1, lane), _f16(row, at), _f16(row, at + 2)


def _five_bits(row: Row, at: int, half: int, lane: Lanes) -> Lanes:
    return with_lane_bit(_nibble(row, at + 4, half, lane), _word(row, at + 2 * half), lane)


def _q5_0(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, fifth bits 4, nibbles 16."""
    at = (run >> 1) * 22
    return _five_bits(row, at + 2, run & 1, lane) - 16, _f16(row, at), _NO_OFFSET


def _q5_1(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, min 2, fifth bits 4, nibbles 16."""
    at = (run >> 1) * 24
    return _five_bits(row, at + 4, run & 1, lane), _f16(row, at), _f16(row, at + 2)


def _q8_0(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, codes 32."""
    at = (run >> 1) * 34
    return _signed(lane_byte(row, at + 2 + (run & 1) * RUN, lane)), _f16(row, at), _NO_OFFSET


#: Twice the magnitude of each of the eight 4-bit floats, a nibble each.
_FP4_MAGNITUDES = 0xC8643210


def _mxfp4(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: exponent 1, nibbles 16.

    A nibble is a sign and a magnitude, and the scale is 2^(exponent − 128).
    """
    at = (run >> 1) * 17
    nibble = _nibble(row, at + 1, run & 1, lane)
    exponent = _byte(row, at)
    code = (_FP4_MAGNITUDES >> 4 * (nibble & 7) & 15) * (1 - (nibble >> 2 & 2))
    bits = exponent - 1 << 23 if exponent >= 2 else 1 << 21 + exponent
    return code, np.uint32(bits).view(np.float32), _NO_OFFSET


# The blocks below have 16 runs, and `part` is a run's number within its block.


def _one_bit(row: Row, at: int, part: int, lane: Lanes) -> Lanes:
    return lane_byte(row, at + (part & 1) * RUN, lane) >> (part >> 1) & 1


def _two_bits(row: Row, at: int, part: int, lane: Lanes) -> Lanes:
    return lane_byte(row, at + (part >> 3) * 32 + (part & 1) * RUN, lane) >> (part & 6) & 3


def _four_bits(row: Row, at: int, part: int, lane: Lanes) -> Lanes:
    return _nibble(row, at + (part >> 2) * 32 + (part & 1) * RUN, part >> 1 & 1, lane)


def _q2_k(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: 4-bit scales and mins 16, codes 64, d 2, min 2."""
    at = (run >> 4) * 84
    part = run & 15
    both = _byte(row, at + part)
    scale = _f16(row, at + 80) * np.float32(both & 15)
    offset = -_f16(row, at + 82) * np.float32(both >> 4)
    return _two_bits(row, at + 16, part, lane), scale, offset


def _q3_k(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: third bits 32, two low bits 64, the scales' low nibbles 8, their high bits 4, d 2."""
    at = (run >> 4) * 110
    part = run & 15
    low = _byte(row, at + 96 + (part & 7)) >> 4 * (part >> 3) & 15
    high = _byte(row, at + 104 + (part & 3)) >> 2 * (part >> 2) & 3
    code = _one_bit(row, at, part, lane) << 2 | _two_bits(row, at + 32, part, lane)
    return code - 4, _f16(row, at + 108) * np.float32((high << 4 | low) - 32), _NO_OFFSET


def _with_scale_and_min(code: Lanes, row: Row, at: int, pair: int) -> Decoded:
    """Header layout: d 2, min 2, scales 4, mins 4, nibbles 4.

    Every pair of runs has a 6-bit scale and a 6-bit min. The last four pairs have their low bits in the
    nibbles, and their high bits on top of the first four's.
    """
    scale = _byte(row, at + 4 + (pair & 3))
    least = _byte(row, at + 8 + (pair & 3))
    if pair >= 4:
        nibbles = _byte(row, at + 8 + pair)
        scale = scale >> 6 << 4 | nibbles & 15
        least = least >> 6 << 4 | nibbles >> 4
    return code, _f16(row, at) * np.float32(scale & 63), -_f16(row, at + 2) * np.float32(least & 63)


def _q4_k(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: scales and mins 16, nibbles 128."""
    at = (run >> 4) * 144
    part = run & 15
    return _with_scale_and_min(_four_bits(row, at + 16, part, lane), row, at, part >> 1)


def _q5_k(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: scales and mins 16, fifth bits 32, nibbles 128."""
    at = (run >> 4) * 176
    part = run & 15
    code = _one_bit(row, at + 16, part, lane) << 4 | _four_bits(row, at + 48, part, lane)
    return _with_scale_and_min(code, row, at, part >> 1)


def _q6_k(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: nibbles 128, two high bits 64, scales 16, d 2."""
    at = (run >> 4) * 210
    part = run & 15
    low = _nibble(row, at + (part >> 3) * 64 + (part & 3) * RUN, part >> 2 & 1, lane)
    scale = _f16(row, at + 208) * np.float32(_signed(_byte(row, at + 192 + part)))
    return (_two_bits(row, at + 128, part, lane) << 4 | low) - 32, scale, _NO_OFFSET


# Each of these words holds two bits of all 16 levels, so that a look-up is four shifts and no load.
_LEVELS_0, _LEVELS_2, _LEVELS_4, _LEVELS_6 = (
    sum((level + 128 >> low & 3) << 2 * index for index, level in enumerate(IQ4_NL.kvalues))
    for low in (0, 2, 4, 6)
)


def _level(index: Lanes) -> Lanes:
    at = index << 1
    low = (_LEVELS_2 >> at & 3) << 2 | _LEVELS_0 >> at & 3
    return ((_LEVELS_6 >> at & 3) << 6 | (_LEVELS_4 >> at & 3) << 4 | low) - 128


def _iq4_nl(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, nibbles 16, which choose among unevenly spaced levels."""
    at = (run >> 1) * 18
    return _level(_nibble(row, at + 2, run & 1, lane)), _f16(row, at), _NO_OFFSET


def _iq4_xs(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, the scales' two high bits 2, their low nibbles 4, nibbles 128.

    A scale serves a pair of runs.
    """
    at = (run >> 4) * 136
    pair = run >> 1 & 7
    low = _byte(row, at + 4 + (pair >> 1)) >> 4 * (pair & 1) & 15
    high = _word(row, at + 2) >> 2 * pair & 3
    code = _level(_nibble(row, at + 8 + pair * RUN, run & 1, lane))
    return code, _f16(row, at) * np.float32((high << 4 | low) - 32), _NO_OFFSET


BLOCK_TYPES = tuple(
    DType[name]
    for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL MXFP4 IQ4_XS".split()  # noqa: SIM905
)
_Q4_0, _Q4_1, _Q5_0, _Q5_1, _Q8_0, _Q2_K, _Q3_K, _Q4_K, _Q5_K, _Q6_K, _IQ4_NL, _MXFP4, _ = map(
    int, BLOCK_TYPES
)


def decode_run(dtype: int, row: Row, run: int, lane: Lanes) -> Decoded:
    if dtype == _Q4_0:
        return _q4_0(row, run, lane)
    if dtype == _Q4_1:
        return _q4_1(row, run, lane)
    if dtype == _Q5_0:
        return _q5_0(row, run, lane)
    if dtype == _Q5_1:
        return _q5_1(row, run, lane)
    if dtype == _Q8_0:
        return _q8_0(row, run, lane)
    if dtype == _Q2_K:
        return _q2_k(row, run, lane)
    if dtype == _Q3_K:
        return _q3_k(row, run, lane)
    if dtype == _Q4_K:
        return _q4_k(row, run, lane)
    if dtype == _Q5_K:
        return _q5_k(row, run, lane)
    if dtype == _Q6_K:
        return _q6_k(row, run, lane)
    if dtype == _IQ4_NL:
        return _iq4_nl(row, run, lane)
    if dtype == _MXFP4:
        return _mxfp4(row, run, lane)
    return _iq4_xs(row, run, lane)
