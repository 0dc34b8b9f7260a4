"""Decoders from stored bits to float32. They are plain Python that each back end compiles.

Every block type comes in runs of 16 values that share a scale and an offset. Its decoder takes a row's bytes,
the number of a run in that row and a lane of the run, and gives the code, scale and offset of
value = code · scale + offset. A card decodes one lane at a time. The CPU passes all 16 lanes as a vector and
replaces `lane_byte` and `with_lane_bit`, so a code may use only integer operators, and no branch.

Each decoder's docstring lists its block's fields, with their sizes in bytes. d and min are float16.
"""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as DType
from gguf.quants import IQ4_NL

from nbllm.dtypes.codebooks import ENTRIES, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS

RUN = 16
type Row = Any
type Lanes = Any
type Decoded = tuple[Lanes, np.float32, np.float32]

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


# The blocks below have 16 runs too. Their values come from `codebooks`, eight or four to an index.


def entry_at(index: int) -> Any:
    return np.int64(ENTRIES[index])


def _negated_by(bits: int, magnitude: Lanes, lane: Lanes) -> Lanes:
    return magnitude * (1 - 2 * (bits >> lane & 1))


def _eight_signs(seven: int) -> int:
    """Adds the sign that is not stored. It makes the count of negative values even."""
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


def _odd_multiple(unit: np.float32, count: int) -> np.float32:
    return unit * np.float32(2 * count + 1)


def _iq1_run(first: int, second: int, lowered: int, scale: np.float32, lane: Lanes) -> Decoded:
    """Gives −1, 0 or 1, raised by an eighth, or lowered by it if the lane's bit of `lowered` is set."""
    choice = (entry_at(IQ1 + first) | entry_at(IQ1 + second) << 16) >> 2 * lane & 3
    return 8 * choice - 7 - 2 * (lowered >> lane & 1), scale * np.float32(1 / 8), _NO_OFFSET


def _iq1_s(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, the indices' low bytes 32, words 16.

    A word serves a pair of runs. It has three high bits for each index, a 3-bit scale and the lowering bit.
    """
    at = (run >> 4) * 50
    part = run & 15
    low = _word(row, at + 2 + 2 * part)
    word = _word(row, at + 34 + (part & 14))
    high = word >> 6 * (part & 1)
    scale = _odd_multiple(_f16(row, at), word >> 12 & 7)
    first = (high & 7) << 8 | low & 255
    return _iq1_run(first, (high & 56) << 5 | low >> 8, (word >> 15) * 0xFFFF, scale, lane)


def _iq1_m(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: the indices' low bytes 32, nibbles 16, words 8.

    A nibble has an index's three high bits and its lowering bit. A word has four 3-bit scales and a
    quarter of d.
    """
    at = (run >> 4) * 56
    part = run & 15
    low = _word(row, at + 2 * part)
    high = _byte(row, at + 32 + part)
    d = _word(row, at + 48) >> 12 | _word(row, at + 50) >> 12 << 4
    d |= _word(row, at + 52) >> 12 << 8 | _word(row, at + 54) >> 12 << 12
    count = _word(row, at + 48 + 2 * (part >> 2)) >> 3 * (part & 3) & 7
    scale = _odd_multiple(decode_f16(np.uint16(d)), count)
    lowered = (high >> 3 & 1) * 0xFF | (high >> 7) * 0xFF00
    return _iq1_run((high & 7) << 8 | low & 255, (high & 112) << 4 | low >> 8, lowered, scale, lane)


#: The three magnitudes of IQ2, a byte each.
_IQ2_MAGNITUDES = 0x2B1908


def _iq2_run(first: int, second: int, signs: int, scale: np.float32, lane: Lanes) -> Decoded:
    choice = (entry_at(first) | entry_at(second) << 16) >> 2 * lane & 3
    code = _negated_by(signs, _IQ2_MAGNITUDES >> 8 * choice & 255, lane)
    return code, scale * np.float32(1 / 8), _NO_OFFSET


def _signs_and_scale(row: Row, at: int, block: int, half: int) -> tuple[int, np.float32]:
    """Reads the four bytes that serve a pair of runs in the XXS types: 4 × 7 signs and a 4-bit scale."""
    bits = _word(row, at) | _word(row, at + 2) << 16
    own = bits >> 14 * half
    signs = _eight_signs(own & 127) | _eight_signs(own >> 7 & 127) << 8
    return signs, _odd_multiple(_f16(row, block), bits >> 28)


def _iq2_xxs(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, and for each pair of runs, indices 4 and their signs and scale 4."""
    at = (run >> 4) * 66
    pair = at + 2 + 4 * (run & 14)
    indices = _word(row, pair + 2 * (run & 1))
    signs, scale = _signs_and_scale(row, pair + 4, at, run & 1)
    return _iq2_run(IQ2_XXS + (indices & 255), IQ2_XXS + (indices >> 8), signs, scale, lane)


def _nibble_at(row: Row, at: int, number: int) -> Any:
    return _byte(row, at + (number >> 1)) >> 4 * (number & 1) & 15


def _iq2_xs(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, words 64, 4-bit scales 8. A word has a 9-bit index and seven signs."""
    at = (run >> 4) * 74
    part = run & 15
    first = _word(row, at + 2 + 4 * part)
    second = _word(row, at + 4 + 4 * part)
    signs = _eight_signs(first >> 9) | _eight_signs(second >> 9) << 8
    scale = _odd_multiple(_f16(row, at), _nibble_at(row, at + 66, part))
    return _iq2_run(IQ2_XS + (first & 511), IQ2_XS + (second & 511), signs, scale, lane)


def _iq2_s(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, the indices' low bytes 32, signs 32, their two high bits 8, 4-bit scales 8."""
    at = (run >> 4) * 82
    part = run & 15
    low = _word(row, at + 2 + 2 * part)
    high = _nibble_at(row, at + 66, part)
    scale = _odd_multiple(_f16(row, at), _nibble_at(row, at + 74, part))
    first = IQ2_S + ((high & 3) << 8 | low & 255)
    second = IQ2_S + (high >> 2 << 8 | low >> 8)
    return _iq2_run(first, second, _word(row, at + 34 + 2 * part), scale, lane)


def _iq3_choice(row: Row, at: int, book: int, ninth_bits: int, lane: Lanes) -> Lanes:
    """Gives each lane's three bits, from the four indices at `at`."""
    low = 0
    high = 0
    for i in range(4):
        entry = entry_at(book + ((ninth_bits >> i & 1) << 8 | _byte(row, at + i)))
        low |= (entry & 255) << 8 * i
        high |= entry >> 8 << 4 * i
    return (high >> lane & 1) << 2 | low >> 2 * lane & 3


def _iq3_xxs(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, indices 64, signs and scales 32. The magnitudes are 4, 12 … 52 and 62."""
    at = (run >> 4) * 98
    part = run & 15
    choice = _iq3_choice(row, at + 2 + 4 * part, IQ3_XXS, 0, lane)
    signs, scale = _signs_and_scale(row, at + 66 + 2 * (part & 14), at, part & 1)
    magnitude = 8 * choice + 4 + 2 * (choice + 1 >> 3)
    return _negated_by(signs, magnitude, lane), scale * np.float32(1 / 4), _NO_OFFSET


def _iq3_s(row: Row, run: int, lane: Lanes) -> Decoded:
    """Block layout: d 2, the indices' low bytes 64, their ninth bits 8, signs 32, 4-bit scales 4."""
    at = (run >> 4) * 110
    part = run & 15
    choice = _iq3_choice(row, at + 2 + 4 * part, IQ3_S, _nibble_at(row, at + 66, part), lane)
    code = _negated_by(_word(row, at + 74 + 2 * part), 2 * choice + 1, lane)
    return code, _odd_multiple(_f16(row, at), _nibble_at(row, at + 106, part >> 1)), _NO_OFFSET


def _types(names: str) -> tuple[DType, ...]:
    return tuple(DType[name] for name in names.split())


_LEVEL_TYPES = _types("Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL MXFP4 IQ4_XS")
CODEBOOK_TYPES = _types("IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S")
BLOCK_TYPES = _LEVEL_TYPES + CODEBOOK_TYPES
_Q4_0, _Q4_1, _Q5_0, _Q5_1, _Q8_0, _Q2_K, _Q3_K, _Q4_K, _Q5_K, _Q6_K, _IQ4_NL, _MXFP4, _ = map(
    int, _LEVEL_TYPES
)
_IQ1_S, _IQ1_M, _IQ2_XXS, _IQ2_XS, _IQ2_S, _IQ3_XXS, _ = map(int, CODEBOOK_TYPES)
_CODEBOOK_BITS = sum(1 << dtype for dtype in CODEBOOK_TYPES)


def decode_levels(dtype: int, row: Row, run: int, lane: Lanes) -> Decoded:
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


def decode_entries(dtype: int, row: Row, run: int, lane: Lanes) -> Decoded:
    if dtype == _IQ1_S:
        return _iq1_s(row, run, lane)
    if dtype == _IQ1_M:
        return _iq1_m(row, run, lane)
    if dtype == _IQ2_XXS:
        return _iq2_xxs(row, run, lane)
    if dtype == _IQ2_XS:
        return _iq2_xs(row, run, lane)
    if dtype == _IQ2_S:
        return _iq2_s(row, run, lane)
    if dtype == _IQ3_XXS:
        return _iq3_xxs(row, run, lane)
    return _iq3_s(row, run, lane)


def decode_run(dtype: int, row: Row, run: int, lane: Lanes) -> Decoded:
    if _CODEBOOK_BITS >> dtype & 1:
        return decode_entries(dtype, row, run, lane)
    return decode_levels(dtype, row, run, lane)
