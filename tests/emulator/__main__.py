"""Runs a command on a machine that seems to have two CUDA cards: python -m tests.emulator COMMAND…

The simulator runs the kernels' Python and bypasses the driver. This runs what a card would get: the compiled
PTX, translated to C, behind a stand-in for the driver's library. It needs Linux and a C compiler.
"""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbllm.backends.cuda.backend  # noqa: F401  (defines the kernels)
from nbllm.backends.cuda.compiler import kernel
from tests.emulator.translate import translate

HERE = Path(__file__).parent


def build(folder):
    compile_c = [
        "cc",
        "-O1",
        "-march=native",
        "-ffp-contract=off",
        "-frounding-math",
        "-shared",
        "-fPIC",
        f"-I{HERE}",
    ]
    library = ["-o", folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"]
    compilers = [subprocess.Popen([*compile_c, HERE / "driver.c", *library])]
    for name, each in kernel.by_name.items():
        (folder / f"{name}.c").write_text(translate(each.ptx((8, 0))))
        compilers.append(
            subprocess.Popen([*compile_c, folder / f"{name}.c", "-o", folder / f"{name}.so", "-lm"])
        )
    if any([compiler.wait() for compiler in compilers]):  # noqa: C419
        sys.exit("The emulator did not compile.")


gc.set_threshold(20_000)  # compiling makes many objects and little garbage
with tempfile.TemporaryDirectory() as built:
    build(Path(built))
    environment = os.environ | {
        "LD_LIBRARY_PATH": built,
        "EMULATED_KERNELS": built,
        "NBLLM_TEST_NEEDS_GPU": "1",
    }
    sys.exit(subprocess.call(sys.argv[1:], env=environment))
