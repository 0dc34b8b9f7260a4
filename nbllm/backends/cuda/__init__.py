"""The CUDA back end. Its kernel files are named like the CPU's, and import without the CUDA packages."""

import importlib.util
import os

INSTALLED = importlib.util.find_spec("numba_cuda") is not None
SIMULATED = INSTALLED and os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")
