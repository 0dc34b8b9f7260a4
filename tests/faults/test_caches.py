"""The cache of compiled kernels is checked and pruned."""

import os
import subprocess
import sys

import pytest

from nbllm.backends.kernel_cache import OTHER_VERSION_SECONDS, prune, sources_digest

KERNEL = """
from nbllm.backends.kernel_cache import compile_cached
import numba
def double(x):
    return 2 * x
print(compile_cached(lambda cache: numba.{}("int64(int64)", cache=cache)(double), "test")(21))
"""


@pytest.mark.parametrize("compiler", ["njit", "cfunc"])
def test_a_kernel_with_overwritten_bytes_is_compiled_again_and_then_trusted(tmp_path, compiler):
    def run():
        environment = os.environ | {"NBLLM_CACHE_DIR": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, tmp_path / "kernel.py"],
            capture_output=True,
            text=True,
            env=environment,
            check=True,
        )
        assert done.stdout == "42\n"
        return done.stderr

    (tmp_path / "kernel.py").write_text(KERNEL.format(compiler))
    assert run() == run() == ""
    (compiled,) = tmp_path.glob("kernels/*/*/*.nbc")
    stored = compiled.read_bytes()
    code = stored.index(b"\x7fELF" if sys.platform == "linux" else b"double") + 64
    compiled.write_bytes(stored[:code] + b"\xff" * 1000 + stored[code + 1000 :])
    assert "is damaged" in run()
    written = compiled.stat().st_mtime_ns
    assert run() == ""
    assert compiled.stat().st_mtime_ns == written


def test_only_the_other_version_that_was_used_last_and_lately_stays(tmp_path):
    def add(version, age):
        (tmp_path / f"cpu-{version}").mkdir()
        (tmp_path / f"cuda-sm90-{version}-norm.ptx.lock").touch()
        if age:
            (stamp := tmp_path / f"used-{version}").touch()
            os.utime(stamp, (0, stamp.stat().st_mtime - age))

    def versions():
        return {x for x in ages for path in tmp_path.iterdir() if x in path.name}

    ages = {sources_digest(): 999, "a" * 16: 100, "b" * 16: 200, "c" * 16: None}
    for version, age in ages.items():
        add(version, age)
    (tmp_path / "notes.txt").touch()
    prune(tmp_path)
    assert versions() == {sources_digest(), "a" * 16}
    stamp = tmp_path / f"used-{'a' * 16}"
    os.utime(stamp, (0, stamp.stat().st_mtime - OTHER_VERSION_SECONDS))
    prune(tmp_path)
    assert versions() == {sources_digest()}
    assert (tmp_path / "notes.txt").exists()
