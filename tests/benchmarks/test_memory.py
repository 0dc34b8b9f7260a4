"""Peak memory of whole commands, and what the lean methods cost: pytest -s tests/benchmarks/test_memory.py

The 9b cases need 22 GiB of memory and 35 GiB of disk; `-k 'not 9b'` leaves them out.
"""

import json
import shutil
import sys

import pytest

import nbllm
from tests.peers.tools import import_peer
from tests.support import NBLLM, ROOT, SMOLLM, TINY, public_data, run

GIB = 1024


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_bytes(public_data("shakespeare.txt").read_bytes()[:100_000])
    yield tmp_path
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


def command(folder, *words):
    return json.loads(run(*NBLLM, *" ".join(map(str, words)).split(), "--json", cwd=folder))


def peak(folder, flags, steps):
    """In MiB, with the kernels compiled beforehand."""
    line = f"finetune -f text.txt -ngl 0 -val-split 0 -o out.gguf {flags}"
    command(folder, line, "-m", TINY, "--steps 1")
    result = command(folder, line, "-m model.gguf --steps", steps)
    planned, actual = result["planned_memory_mib"], result["peak_memory_mib"]
    print(f"\n{flags}: planned {planned:,.0f} MiB, peak {actual:,.0f} MiB")
    assert planned == pytest.approx(actual, rel=0.1)
    return actual


@pytest.mark.parametrize(
    ("file_type", "flags", "job", "context", "most"),
    [
        ("f32", "", "finetune", 512, 0.8),
        ("f32", "--recompute", "finetune", 2048, 0.4),
        ("q4_k_m", "--lora-rank 16 --recompute", "lora", 512, 0.3),
    ],
)
def test_smollm_beside_pytorch(folder, file_type, flags, job, context, most):
    import_peer("peft")
    nbllm.convert(SMOLLM, folder / "model.gguf", nbllm.ConvertSettings(type=file_type))
    ours = peak(folder, f"-c {context} {flags}", steps=3)
    peer = run(sys.executable, "-m", "tests.benchmarks.pytorch_job", job, SMOLLM, "cpu", context, 3, cwd=ROOT)
    theirs = json.loads(peer)["peak_memory_mib"]
    print(f"PyTorch: {theirs:,.0f} MiB, ratio {ours / theirs:.2f}")
    assert ours <= most * theirs


@pytest.mark.parametrize(
    ("preset", "file_type", "flags", "most"),
    [
        ("1b", "bf16", "-c 512 --dtype bf16 -opt adamw8bit --recompute", 6.5 * GIB),
        ("9b", "q4_0", "-c 128 --lora-rank 16 --recompute", 7 * GIB),
        ("9b", "bf16", "-c 128 --dtype bf16 -opt sgd", 22 * GIB),
    ],
)
def test_a_large_model(folder, preset, file_type, flags, most):
    if shutil.disk_usage(folder).free < 35 * 2**30:
        pytest.skip("needs 35 GiB of disk")
    command(folder, f"init --preset {preset} --type {file_type} -o model.gguf")
    assert peak(folder, flags, steps=1) <= most
    if (preset, file_type) == ("9b", "bf16"):
        flags = "--dtype bf16 -opt adamw8bit --dry-run --assume-gpu 48G -ngl all"
        plan = command(folder, "finetune -m model.gguf -f text.txt", flags)
        print(f"{flags}: {sum(plan['buffers']['CUDA0'].values()) / 2**30:.1f} GiB on the card")
        assert plan["fits"]


def test_bf16_with_8_bit_moments_keeps_the_gain(folder):
    text = public_data("shakespeare.txt")
    line, gains = f"finetune -m {SMOLLM} -f {text} -ngl 0 --steps 100 -o out.gguf", []
    for flags in ("", "--dtype bf16 -opt adamw8bit"):
        result = command(folder, line, flags)
        before, after = result["val_loss_before"], result["val_loss_after"]
        print(f"\n{flags}: held-out loss {before:.4f} -> {after:.4f}")
        gains.append(before - after)
    print(f"Kept {gains[1] / gains[0]:.1%} of the gain")
    assert gains[1] >= 0.95 * gains[0] > 0
