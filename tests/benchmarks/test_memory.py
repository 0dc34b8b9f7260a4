"""Peak memory of whole commands, and what the lean methods cost: pytest -s tests/benchmarks/test_memory.py

The 9b cases need 22 GiB of memory and 35 GiB of disk; `-k 'not 9b'` leaves them out.
"""

import json
import shutil
import sys
from dataclasses import replace
from functools import partial

import pytest

import nbllm
from nbllm.dtypes import DType
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.stored_tensor import StoredTensor
from tests.benchmarks.test_answers import banking
from tests.peers.tools import import_peer
from tests.quantizing.test_codebooks import blocks_of_like_size
from tests.support import GPT2, NBLLM, ROOT, SMOLLM, json_lines, public_data, run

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
    command(folder, "init --preset tiny --layers 1 --vocab-size 20000 -o small.gguf")  # tall enough for bands
    command(folder, line, "-m small.gguf --steps 1")
    result = command(folder, line, "-m model.gguf --steps", steps)
    planned, actual = result["planned_memory_mib"], result["peak_memory_mib"]
    print(f"\n{flags}: planned {planned:,.0f} MiB, peak {actual:,.0f} MiB")
    assert planned == pytest.approx(actual, rel=0.05)
    return actual


@pytest.mark.parametrize(
    ("file_type", "flags", "job", "context", "most"),
    [
        ("f32", "", "finetune", 512, 0.8),
        ("f32", "--recompute", "finetune", 2048, 0.4),
        ("f32", "--dtype bf16 -opt adafactor --recompute", "finetune", 512, 0.3),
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
        ("9b", "bf16", "-c 512 --dtype bf16 -opt adafactor --recompute", 22 * GIB),
    ],
)
def test_a_large_model(folder, preset, file_type, flags, most):
    if shutil.disk_usage(folder).free < 35 * 2**30:
        pytest.skip("needs 35 GiB of disk")
    command(folder, f"init --preset {preset} --type {file_type} -o model.gguf")
    assert peak(folder, flags, steps=2) <= most
    if (preset, file_type) == ("9b", "bf16"):
        flags = "--dtype bf16 -opt adamw8bit --dry-run --assume-gpu 48G -ngl all"
        plan = command(folder, "finetune -m model.gguf -f text.txt", flags)
        print(f"{flags}: {sum(plan['buffers']['CUDA0'].values()) / 2**30:.1f} GiB on the card")
        assert plan["fits"]


def test_lora_on_iq2_beside_q4_k(folder):
    nbllm.init(path := folder / "q4.gguf", nbllm.InitSettings(preset="1b", type="q4_k_m"))
    model = read_gguf(path)
    tensors = {
        name: StoredTensor(x.shape, DType.IQ2_XS, partial(blocks_of_like_size, x.shape, DType.IQ2_XS))
        for name, x in model.tensors.items()
        if name.startswith("blk") and len(x.shape) == 2
    }
    write_gguf(replace(model, tensors=model.tensors | tensors), folder / "iq2.gguf")
    beyond = []
    for name in ("iq2.gguf", "q4.gguf"):
        flags = "-f text.txt -ngl 0 -val-split 0 -c 128 --steps 2 -o out.gguf"
        result = command(folder, "finetune -m", name, flags)
        beyond.append(result["peak_memory_mib"] - (folder / name).stat().st_size / 2**20)
        print(f"\n{name}: {beyond[-1]:,.0f} MiB beyond the file, {result['seconds_by_phase']}")
    assert beyond[0] <= 1.1 * beyond[1]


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


@pytest.mark.parametrize(
    ("model", "data"),
    [(SMOLLM, "text"), (f"{SMOLLM}-Instruct", "banking77"), (GPT2, "text")],
    ids=["smollm-text", "smollm-banking77", "gpt2-text"],
)
def test_adafactor_keeps_the_gain(folder, model, data):
    """Each optimizer has its default rate."""
    plays = public_data("shakespeare.txt").read_text()
    (folder / "train.txt").write_text(plays[:1_000_000])
    (folder / "test.txt").write_text(plays[1_000_000:1_020_000])
    json_lines(folder / "train.jsonl", banking("train", 20))
    json_lines(folder / "test.jsonl", banking("test", 2))
    ending, gains = "txt" if data == "text" else "jsonl", []
    line = f"finetune -m {model} -f train.{ending} --val-file test.{ending} -ngl 0 -c 512 --steps 100"
    for flags in ("", "--dtype bf16 -opt adafactor --recompute"):
        result = command(folder, line, flags, "--eval-every 0 --no-general-check -o out.gguf")
        before, after = result["val_loss_before"], result["val_loss_after"]
        print(f"\n{flags}: held-out loss {before:.4f} -> {after:.4f}, {result['tokens_per_s']:.0f} tokens/s")
        gains.append(before - after)
    print(f"Kept {gains[1] / gains[0]:.1%} of the gain")
    assert gains[1] >= 0.9 * gains[0] > 0


@pytest.mark.parametrize(
    ("preset", "pytorch", "embedding"), [("135m", 1.5, 49_152 * 576), ("1b", 10.3, 128_256 * 2048)]
)
def test_plans_for_a_card(folder, preset, pytorch, embedding):
    """PyTorch's peaks are in GiB, with everything in bf16, on an H200."""
    command(folder, f"init --preset {preset} --type bf16 -o model.gguf")
    line = "finetune -m model.gguf -f text.txt -c 512 --dtype bf16 --dry-run --assume-gpu 80G -ngl all"
    plans = {}
    for flags in ("--matmul f32", "", "-opt adamw8bit", "-opt adafactor", "-opt adafactor --recompute"):
        plans[flags] = plan = command(folder, line, flags)["buffers"]["CUDA0"]
        sizes = sum(plan.values()) / 2**30, plan["activations"] / 2**20
        print("\n{} {}: {:.2f} GiB, with {:.0f} MiB of activations".format(preset, flags, *sizes), end="")
    assert sum(plans["-opt adafactor"].values()) < pytorch * 2**30
    # A plan counts the embedding's float32 gradient among its activations.
    narrow, exact = (plans[flags]["activations"] - 4 * embedding for flags in ("", "--matmul f32"))
    print(f"\nWithout the embedding's gradient, bf16's activations are {narrow / exact:.2f} of float32's.")
    assert narrow <= 0.6 * exact
