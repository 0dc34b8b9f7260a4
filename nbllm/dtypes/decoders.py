"""Scalar decoders from stored bits to float32. They are plain Python that each back end compiles."""

import numpy as np


def decode_bf16(bits: np.uint16) -> np.float32:
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


def decode_f16(bits: np.uint16) -> np.float32:
    """Free of branches once compiled, and never forms a subnormal float32, which would be slow."""
    magnitude = np.uint32(np.uint32(bits) & np.uint32(0x7FFF))
    rebias = np.uint32(224 << 23) if magnitude >= np.uint32(0x7C00) else np.uint32(112 << 23)
    normal = np.uint32((magnitude << np.uint32(13)) + rebias).view(np.float32)
    subnormal = np.float32(np.int32(magnitude)) * np.float32(2.0**-24)
    value = subnormal if magnitude < np.uint32(0x0400) else normal
    return -value if bits >= np.uint16(0x8000) else value
