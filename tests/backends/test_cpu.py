"""The CPU back end's own parts: its exponential and its cache."""

import os
import subprocess
import sys

import numba
import numpy as np

from nbllm.backends.cpu.gemm.micro_kernels import fastest_products, has_products
from nbllm.backends.cpu.simd.vector import exp, load, store
from nbllm.backends.cpu.target import WIDTH
from tests.support import run


def test_exp_is_accurate_and_never_subnormal():
    @numba.njit
    def apply(y, x):
        for j in range(0, x.shape[1], WIDTH):
            store(y, 0, j, exp(load(x, 0, j)))

    x = np.float32([[*np.linspace(-60, 80, 100_001), -61, -1e30, -np.inf, np.nan]])
    y = np.empty_like(x)
    apply(y, x)
    np.testing.assert_allclose(y[0, :-4], np.exp(x[0, :-4].astype(np.float64)), rtol=3e-7)
    np.testing.assert_array_equal(y[0, -4:], [0, 0, 0, np.nan])


ONE_KERNEL = """
import logging, numpy
from nbllm.backends.cpu.gemm.tile import zero
logging.basicConfig(level=logging.INFO)
ones = numpy.ones((3, 5), numpy.float32)
zero.bind(ones)()
assert not ones.any()
"""


def start(cache):
    environment = os.environ | {"NBLLM_CACHE_DIR": str(cache), "NUMBA_DEBUG_CACHE": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    # Numba prints the cache's path, which a pipe on Windows may have no letters for.
    return subprocess.Popen([sys.executable, "-X", "utf8", "-c", ONE_KERNEL], env=environment, **pipes)


def notices(process):
    text = process.communicate()[1]
    assert process.returncode == 0, text
    return text


def test_runs_started_together_compile_once_and_damage_is_repaired(tmp_path):
    together = [start(tmp_path), start(tmp_path)]
    logs, texts = zip(*(process.communicate() for process in together), strict=True)
    assert [process.returncode for process in together] == [0, 0], texts
    assert "Compiling" in "".join(texts)
    # They take turns kernel by kernel, so each may compile some.
    assert "".join(logs).count("data saved to") == len(list(tmp_path.rglob("*.nbc"))) > 0
    if os.name == "posix":
        assert (tmp_path / "kernels").stat().st_mode & 0o077 == 0
    (compiled,) = tmp_path.rglob("tile.zero*.nbc")
    compiled.write_bytes(compiled.read_bytes()[:100])
    assert "damaged" in notices(start(tmp_path))
    assert notices(start(tmp_path)) == ""


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "Set NBLLM_CACHE_DIR" in notices(start(tmp_path / "file"))


AUTO_PRODUCTS = """
from nbllm.backends.cpu.gemm import micro_kernels
micro_kernels.has_products = lambda products: True
print(micro_kernels.fastest_products(quantized=True))
"""


def test_auto_is_exact_in_tests_and_in_the_processes_that_they_start():
    assert fastest_products(quantized=True) == "f32"
    assert run(sys.executable, "-c", AUTO_PRODUCTS).strip() == "f32"


def test_a_test_can_ask_for_auto_as_users_have_it(rounding_by_default):
    assert (fastest_products(quantized=True) == "int8") == has_products("int8")
    assert run(sys.executable, "-c", AUTO_PRODUCTS).strip() == "int8"
