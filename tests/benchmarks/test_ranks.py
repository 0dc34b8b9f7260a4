"""Two ranks of one thread beside one rank of one thread, on SmolLM2, and the cost of their exchange."""

import statistics
import time

import numpy as np
import pytest

import nbllm
from nbllm import cluster
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.graph.graph import Graph
from nbllm.graph.tensor import Role, Tensor
from nbllm.runtime.planner import plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import Placement, schedule
from nbllm.training.distributed import Exchange
from tests.benchmarks.turns import alternate, speedup, spread
from tests.cluster.launching import finish, nbllm_on, needs_mpi, on_ranks
from tests.support import SMOLLM, logged, public_data

STEPS, ROUNDS = 4, 4


@needs_mpi
@pytest.mark.parametrize("method", ["--lora-rank 16", "--full"])
def test_two_ranks_beside_one(benchmark, tmp_path, method):
    nbllm.convert(SMOLLM, model := tmp_path / "model.gguf", nbllm.ConvertSettings(type="f32"))
    line = f"finetune -m {model} -f {public_data('shakespeare.txt')} {method} -t 1 -dev none --steps {STEPS}"
    line += f" -val-split 0 --log {tmp_path / 'log'} -o {tmp_path / 'out.gguf'}"

    def speed(ranks):
        code, _, err = finish(nbllm_on(*[line] * ranks))
        assert code == 0, err
        return 512 * ranks / statistics.median(logged(tmp_path / "log", "seconds")[1:])

    speeds = alternate(benchmark, {"one": lambda: speed(1), "two": lambda: speed(2)}, ROUNDS)
    gain = speedup(speeds["two"], speeds["one"])
    print(
        f"\n{method}: one rank {spread(speeds['one'], 0)}, two {spread(speeds['two'], 0)} tokens/s; {gain}×"
    )
    assert len(speeds["two"]) == ROUNDS


def exchange_seconds(sizes):
    """To sum so many gradients and share so many weights, with nothing to compute meanwhile."""
    medians = []
    with cluster.joined() as ranks:
        for size in sizes:
            exchange, tensors = Exchange(ranks), [Tensor("weight", (size,), role=Role.STATE)]
            graphs = {"exchange": Graph([exchange.summing(tensors)[0], exchange.sharing(tensors)])}
            program, times = Program(plan_memory(schedule(graphs, Placement([CpuBackend(1)])))), []
            for _ in range(4):
                ranks.gather(None)
                start = time.perf_counter()
                program.run("exchange")
                times.append(time.perf_counter() - start)
            medians.append(statistics.median(times[1:]))
    return medians


@needs_mpi
def test_the_exchange_of_two_ranks(benchmark):
    sizes = [2**10, 2**18, 2**20, 2**22, 2**24]
    seconds = benchmark.pedantic(on_ranks, (2, exchange_seconds, sizes), rounds=1)[0]
    slope, fixed = np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds))
    print(f"\n{fixed * 1e3:.2f} ms and {slope * 1e9:.2f} ns a parameter, fitted to", np.round(seconds, 5))
    assert slope > 0
