"""What must hold on every system, and the rules of Windows and macOS imposed on Linux."""

import io
import os
import platform
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import nbllm
from tests.support import HARBOUR, TINY, logged, run

LOSSES = [5.095412, 4.411242, 4.375634, 3.995349]
ADAPTER_LOSSES = [5.099387, 4.381394, 4.441273, 4.004642]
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
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems need no imitation")


@pytest.mark.parametrize(("matmul", "tolerance"), [("f32", 1e-5), ("bf16", 2e-3), ("int8", 1e-2)])
def test_every_system_has_the_losses_of_x86_linux(tmp_path, matmul, tolerance):
    """Those were taken with float32 products. A processor that lacks the other products uses these too."""
    model, log, method = TINY, tmp_path / "log", {"learning_rate": 5e-4}
    if matmul == "int8":
        model, method = tmp_path / "q8_0.gguf", {"learning_rate": 5e-3}
        nbllm.convert(TINY, model, nbllm.ConvertSettings(type="q8_0"))
    settings = nbllm.FinetuneSettings(context=64, steps=4, val_split=0, matmul=matmul, log=log, **method)
    nbllm.finetune(model, HARBOUR, tmp_path / "out.gguf", settings)
    assert logged(log, "loss") == pytest.approx(ADAPTER_LOSSES if matmul == "int8" else LOSSES, rel=tolerance)


@on_linux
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


@on_linux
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
    settings = nbllm.FinetuneSettings(
        context=32, learning_rate=1e-5, keep_best=True, eval_every=1, resume=True, out_type="f16"
    )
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
