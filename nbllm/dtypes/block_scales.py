"""The only numbers in a quantized block that are continuous: its float16 scale, and any float16 offset."""

from typing import NamedTuple

import gguf
import numpy as np

from nbllm.dtypes import Array, DType, Shape


class ScaleFields(NamedTuple):
    block_values: int
    block_bytes: int
    #: The scale's place in the block. The offset, or the unit of a K-quant's offsets, follows it.
    first_byte: int
    per_block: int

    def shape_for(self, weight: Shape) -> Shape:
        return weight[0], weight[1] // self.block_values * self.per_block

    def rescaled(self, rows: Array, factors: Array) -> Array:
        """A copy of the stored rows, with the bytes that the op Rescale gives."""
        blocks = np.array(rows).reshape(-1, self.block_bytes)
        scales = blocks[:, self.first_byte : self.first_byte + 2 * self.per_block].view(np.float16)
        scales[:] = scales.astype(np.float32) * factors.reshape(scales.shape)
        return blocks.reshape(rows.shape)


_PLACES = {
    DType.Q4_0: (0, 1),
    DType.Q4_1: (0, 2),
    DType.Q5_0: (0, 1),
    DType.Q5_1: (0, 2),
    DType.Q8_0: (0, 1),
    DType.IQ4_NL: (0, 1),
    DType.IQ4_XS: (0, 1),
    DType.Q2_K: (80, 2),
    DType.Q3_K: (108, 1),
    DType.Q4_K: (0, 2),
    DType.Q5_K: (0, 2),
    DType.Q6_K: (208, 1),
}
SCALE_FIELDS = {dtype: ScaleFields(*gguf.GGML_QUANT_SIZES[dtype], *place) for dtype, place in _PLACES.items()}
