"""Runs a command on a machine that seems to have two CUDA cards: python -m tests.emulator COMMAND…

The simulator runs the kernels' Python and bypasses the driver. This runs what a card would get: the compiled
PTX, translated to C, behind a stand-in for the driver's library. It needs Linux and a C compiler.
The cards have compute capability 8.0, or with EMULATED_HOPPER=1, 9.0.
"""

import gc
import hashlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import nbllm.backends.cuda.backend  # noqa: F401  (defines the kernels)
from nbllm.backends.cuda.compiler import kernel
from tests.emulator.translate import translate

HERE = Path(__file__).parent
COMPILED = HERE.parent.parent / ".emulator_cache"
COMPILE_C = f"cc -O1 -march=native -ffp-contract=off -frounding-math -shared -fPIC -I{HERE}".split()


def build_kernel(name, folder):
    source = translate(kernel.by_name[name].ptx())
    digest = hashlib.sha256((source + (HERE / "emulator.h").read_text()).encode()).hexdigest()
    library = COMPILED / f"{digest}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*COMPILE_C, "-x", "c", "-", "-o", draft, "-lm"], input=source, text=True, check=True)
        draft.replace(library)
    (folder / f"{name}.so").symlink_to(library)


def build(folder):
    COMPILED.mkdir(exist_ok=True)
    library = ["-o", folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    subprocess.run([*COMPILE_C, "-O3", HERE / "driver.c", *library], check=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(build_kernel, kernel.by_name, repeat(folder)))


if __name__ == "__main__":
    gc.set_threshold(20_000)  # compiling makes many objects and little garbage
    with tempfile.TemporaryDirectory() as built:
        build(Path(built))
        environment = os.environ | {
            "LD_LIBRARY_PATH": built,
            "EMULATED_KERNELS": built,
            "NBLLM_TEST_NEEDS_GPU": "1",
        }
        sys.exit(subprocess.call(sys.argv[1:], env=environment))
