"""The codebooks of IQ1 to IQ3, taken from the gguf package and joined into one table of 16-bit entries.

An entry says which of a type's few magnitudes each of its values has. In IQ1 and IQ2 it has eight values of
two bits. In IQ3 it has four of three bits: first their low two bits, and then their third bits.
"""

import itertools
from typing import Any

import numpy as np
from gguf import quants


def _entries(book: Any) -> Any:
    book.init_grid()
    choices = np.searchsorted(book.grid_map, book.grid.reshape(book.grid_shape))
    places = np.arange(choices.shape[1])
    return np.sum((choices & 3) << 2 * places | choices >> 2 << 8 + places, axis=1)


_BOOKS = [
    _entries(book)
    for book in (quants.IQ1_S, quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S)
]
ENTRIES = np.concatenate(_BOOKS).astype(np.uint16)
#: Where each codebook begins. The two IQ1 types share one.
IQ1, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S = itertools.accumulate(map(len, _BOOKS[:-1]), initial=0)
