"""The one place that imports `numba.cuda`."""

import importlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

from nbllm.backends.cuda import INSTALLED, SIMULATED

COMPILED = INSTALLED and not SIMULATED

#: None without the cuda extra. Kernels can then be planned for, though not run.
cuda: Any = importlib.import_module("numba.cuda") if INSTALLED else None
#: The alignment that vector loads need of a shared array. The simulator takes none.
QUAD_ALIGNED = 16 if COMPILED else None
intrinsic: Any = importlib.import_module("numba.cuda.extending").intrinsic if COMPILED else None
simulator: Any = importlib.import_module("numba.cuda.simulator.kernel") if SIMULATED else None


def compile_ptx(function: Any, signature: Any, capability: tuple[int, int], bounds: tuple[int, int]) -> str:
    # Numba asks the current card for its capability whenever it meets a device function. Answering for it
    # lets kernels compile where there is no card, and keeps Numba from opening one where there are several.
    card = SimpleNamespace(compute_capability=capability)
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=card):
        text: str = cuda.compile_ptx(function, signature, cc=capability, launch_bounds=bounds)[0]
    return text
