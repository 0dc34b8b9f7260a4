"""The rules of Windows and macOS, imposed on this machine. That is no run on either of them."""

import io
import os
import platform
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import nbllm
from tests.support import HARBOUR, TINY, run

WITHOUT_LINUX = """
import mmap, os, pathlib, sys
import numba, psutil
del os.sched_getaffinity, mmap.MADV_DONTNEED
read_text = pathlib.Path.read_text
hidden = lambda path: path / "none" if str(path).startswith(("/proc", "/sys")) else path
pathlib.Path.read_text = lambda path, *rest, **options: read_text(hidden(path), *rest, **options)
from nbllm_cli.main import main
main()
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems need no imitation")


def test_a_run_needs_nothing_that_only_linux_has(tmp_path):
    """Nor OpenMP, nor UTF-8 as the locale's encoding."""
    environment = {
        "NUMBA_THREADING_LAYER": "workqueue",
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONUTF8": "0",
    }
    flags = (
        "-m",
        TINY,
        "-f",
        HARBOUR,
        "-c",
        32,
        "--steps",
        2,
        "--log",
        "log",
        "--modelfile",
        "Modelfile",
        "--json",
    )
    command = (
        sys.executable,
        "-X",
        "warn_default_encoding",
        "-W",
        "error::EncodingWarning:nbllm",
        "-c",
        WITHOUT_LINUX,
    )
    assert '"completed"' in run(*command, "finetune", *flags, cwd=tmp_path, env=os.environ | environment)


def test_no_file_is_replaced_or_deleted_while_it_is_open_or_mapped(
    tmp_path, small_model, short_text, monkeypatch
):
    process, checked = psutil.Process(), []

    def guarded(operation):
        def call(*paths, **options):
            held = {each.path for each in (*process.open_files(), *process.memory_maps())}
            held = {path for path in held if not path.endswith(".lock")}  # which Windows leaves to filelock
            assert held.isdisjoint(str(Path(path).resolve()) for path in paths), paths
            checked.extend(Path(path).name for path in paths)
            return operation(*paths, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    monkeypatch.chdir(tmp_path)
    settings = nbllm.FinetuneSettings(context=32, keep_best=True, eval_every=1, resume=True, out_type="f16")
    for steps, every in (2, 1), (4, 1), (5, None):
        nbllm.finetune(
            small_model, short_text, "out.gguf", replace(settings, steps=steps, checkpoint_every=every)
        )
    for prompt in ("A gale", "A gale blew", "No wind"):
        nbllm.generate(
            "out.gguf", io.StringIO(prompt), nbllm.GenerateSettings(max_tokens=2, prompt_cache="cache")
        )
    assert {"latest.checkpoint", "best-2.checkpoint", "out.gguf", "cache"} <= set(checked)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked to")
def test_freed_memory_goes_back_to_the_system():
    code = """
from nbllm import host
blocks = [b"x" * 50_000 + bytes([at % 256]) for at in range(2000)]
del blocks[:-1]  # the last one pins the top of the heap
before = host.resident_memory()
host.release_freed_memory()
print(before - host.resident_memory())
"""
    assert int(run(sys.executable, "-c", code)) > 80e6
