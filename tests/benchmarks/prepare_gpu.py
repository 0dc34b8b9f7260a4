"""Compiles the card's `kernels`, or makes the benchmarks' `models`, on all cores. .ci/gpu runs both."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path

import nbllm.backends.cuda.backend  # noqa: F401  (defines the kernels)
from nbllm import host
from nbllm.backends.cuda.compiler import kernel
from nbllm.backends.cuda.driver.discovery import find_cards
from tests.benchmarks.models import model_in
from tests.benchmarks.test_gpu import CASES


def compile_kernel(name, capability):
    kernel.by_name[name].binary(capability)


def compile_kernels(pool):
    capability = find_cards()[0].capability
    names = [name for name, each in kernel.by_name.items() if each.runs_on(capability)]
    list(pool.map(compile_kernel, names, repeat(capability)))
    print(f"{len(names)} kernels are compiled.")


def make_models(pool):
    paths = list(pool.map(model_in, repeat(Path(os.environ["NBLLM_BENCHMARK_MODELS"])), dict(CASES)))
    print(f"{len(paths)} models are made.")


if __name__ == "__main__":
    with ProcessPoolExecutor(host.default_threads(), multiprocessing.get_context("spawn")) as pool:
        {"kernels": compile_kernels, "models": make_models}[sys.argv[1]](pool)
