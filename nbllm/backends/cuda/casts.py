"""NumPy's integer types as kernels use them, to say how many bits a number has. To mypy it stays an int.

Numba's integer arithmetic has 64 bits, even on two int32, so a loop's counters are cast back.
"""

from typing import Any

import numpy as np

int32: Any = np.int32
int64: Any = np.int64
uint32: Any = np.uint32
uint64: Any = np.uint64
