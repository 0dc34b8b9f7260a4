"""Compiles the card's kernels and makes the benchmark's models, on all cores. .ci/gpu runs this first."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbllm.backends.cuda.backend  # noqa: F401  (defines the kernels)
from nbllm import host
from nbllm.backends.cuda.compiler import kernel
from nbllm.backends.cuda.discovery import find_cards
from tests.benchmarks.models import model_in
from tests.benchmarks.test_gpu import CASES


def compile_kernel(name, capability):
    kernel.by_name[name].binary(capability)


if __name__ == "__main__":
    folder, capability = Path(os.environ["NBLLM_BENCHMARK_MODELS"]), find_cards()[0].capability
    names = [name for name, each in kernel.by_name.items() if each.runs_on(capability)]
    with ProcessPoolExecutor(host.default_threads(), multiprocessing.get_context("spawn")) as pool:
        tasks = [pool.submit(model_in, folder, name) for name in dict(CASES)]
        tasks += [pool.submit(compile_kernel, name, capability) for name in names]
        for task in tasks:
            task.result()
    print(f"{len(names)} kernels are compiled.")
