"""What rounded products cost in training and in scores: pytest -s tests/benchmarks/test_precision.py"""

import pytest

from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from tests.benchmarks.models import command
from tests.support import public_data

BANKING = "--field prompt=text --field completion=category -val-split 0.02"
JOBS = {
    "every weight on a text": ("f32", "shakespeare.txt", "-val-split 0.01"),
    "LoRA on Banking77": ("instruct-q4", "banking77/train.csv", BANKING),
    "every weight on Banking77": ("instruct-f32", "banking77/train.csv", BANKING),
}


@pytest.mark.parametrize("job", JOBS)
def test_auto_keeps_the_gain(benchmark, folder, job):
    model, data, flags = JOBS[job]

    def fall(matmul):
        line = f"-f {public_data(data)} {flags} -c 512 --steps 100 --matmul {matmul} -o tuned-{matmul}.gguf"
        result = command(folder, "finetune", model, line)
        print(
            f"\n{job}, {result['matmul']}: {result['val_loss_before']:.4f} to {result['val_loss_after']:.4f}"
        )
        return result["val_loss_before"] - result["val_loss_after"]

    if fastest_products(quantized=model.endswith("q4")) == "f32":
        pytest.skip("auto is f32 for this job on this processor")
    kept = benchmark.pedantic(lambda: fall("auto") / fall("f32"), rounds=1)
    print(f"auto keeps {kept:.1%}")
    assert kept >= 0.97


@pytest.mark.parametrize(
    ("model", "chunks"),
    [
        ("f32", 32),
        ("q8", 32),
        ("q4", 32),
        ("smol-360M-q4_k_m", 16),
        ("granite-experts-q4", 12),
        ("smol-1.7B-q4_k_m", 10),
    ],
)
def test_rounding_moves_a_perplexity_by_far_less_than_its_error(folder, model, chunks):
    line = f"-f {public_data('wiki.test.raw')} -c 512 --chunks {chunks} --matmul"
    exact = command(folder, "perplexity", model, f"{line} f32")
    for matmul in ("bf16", "int8"):
        moved = command(folder, "perplexity", model, f"{line} {matmul}")["perplexity"] - exact["perplexity"]
        print(f"\n{model}, {matmul}: {exact['perplexity']:.3f}, {moved / exact['perplexity']:+.2%}", end="")
        assert abs(moved) < exact["stderr"] / 4
