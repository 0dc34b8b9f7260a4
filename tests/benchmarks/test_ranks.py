"""Two ranks of one thread beside one rank of one thread, on SmolLM2."""

import statistics

import pytest

import nbllm
from tests.benchmarks.turns import alternate, ratios, spread
from tests.cluster.launching import finish, nbllm_on, needs_mpi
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
    gain = spread(ratios(speeds["two"], speeds["one"]), 2)
    print(
        f"\n{method}: one rank {spread(speeds['one'], 0)}, two {spread(speeds['two'], 0)} tokens/s; {gain}×"
    )
    assert len(speeds["two"]) == ROUNDS
