"""Random models with the sizes of published ones: pytest -s tests/benchmarks/test_published_sizes.py

gpt-oss-20b needs 16 GiB of memory and 13 GiB of disk.
"""

import json
import time
from unittest import mock

import pytest

import nbllm
from nbllm.dtypes import DType
from nbllm.formats.stored_tensor import StoredTensor, piece_rows
from nbllm.models.hyperparameters import RMS_EPSILON
from tests.models import zoo
from tests.peers.tools import llama_perplexity, needs_llama_cpp
from tests.support import HARBOUR, LIGHTHOUSE, NBLLM, run


def heads(count, kv_heads, size):
    counts = {"attention.head_count": count, "attention.head_count_kv": kv_heads}
    return counts | {"attention.key_length": size, "attention.value_length": size, RMS_EPSILON: 1e-6}


QWEN3VL = {"rope.dimension_sections": [24, 20, 20, 0], "rope.freq_base": 5e6}
GPT_OSS = heads(64, 8, 64) | {"attention.sliding_window": 128, "expert_count": 32, "expert_used_count": 4}
GPT_OSS |= {"rope.freq_base": 1.5e5, "rope.scaling.factor": 32.0, "context_length": 131_072}
GPT_OSS |= {"rope.scaling.original_context_length": 4096}
#: The width, the vocabulary and the settings. The width is cut down where the heads do not fix it.
SIZES = {
    "qwen35moe": (
        512,
        248_320,
        heads(16, 2, 256)
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7}
        | {"ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 32, "ssm.inner_size": 4096}
        | {"expert_count": 256, "expert_used_count": 8},
    ),
    "qwen2vl": (
        1536,
        151_936,
        heads(12, 2, 128) | {"rope.dimension_sections": [16, 24, 24, 0], "rope.freq_base": 1e6},
    ),
    "qwen3vl": (512, 151_936, heads(16, 8, 128) | QWEN3VL),
    "qwen3vlmoe": (512, 151_936, heads(32, 4, 128) | QWEN3VL | {"expert_count": 128, "expert_used_count": 8}),
    "gpt-oss": (512, 201_088, GPT_OSS),
    "lfm2": (1024, 65_536, heads(16, [0, 8, 0], 64) | {"rope.freq_base": 1e6}),
    "gemma2": (
        512,
        256_000,
        heads(8, 4, 256)
        | {"attention.sliding_window": 128, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for path in tmp_path.glob("*.gguf"):
        path.unlink()


@needs_llama_cpp
@pytest.mark.parametrize("name", SIZES)
def test_published_heads_and_vocabulary_agree_with_llama_cpp(folder, name):
    width, vocabulary, settings = SIZES[name]
    model = zoo.random_gguf(folder / "model.gguf", name, width, vocabulary, **settings)
    ours = nbllm.perplexity(model, HARBOUR, nbllm.PerplexitySettings(context=256, chunks=1)).perplexity
    (theirs,), _ = llama_perplexity(model, HARBOUR, 256, "--chunks", 1, "-b", 256)
    print(f"\n{name}: {ours:,.2f} against {theirs:,.2f}, which differ by {abs(ours / theirs - 1):.1e}")
    assert ours == pytest.approx(theirs, rel=1e-3)


def in_published_type(name, shape):
    """The experts are MXFP4 and the other matrices Q8_0, as in llama.cpp's file. Their pieces repeat."""
    if len(shape) == 1 or name.endswith((".bias", "ffn_gate_inp.weight")):
        return StoredTensor.of(zoo.random_values(name, shape))
    dtype, longest = DType.MXFP4 if len(shape) == 3 else DType.Q8_0, len(next(piece_rows(shape)))

    def stream():
        piece = StoredTensor.of(zoo.random_values(name, (longest, shape[-1]))).as_type(dtype).load()
        return (piece[: len(rows)] for rows in piece_rows(shape))

    return StoredTensor.streamed(shape, dtype, stream)


def test_gpt_oss_20b_takes_a_lora_step_in_16_gib(folder):
    settings = GPT_OSS | {"block_count": 24, "expert_feed_forward_length": 2880}
    with mock.patch.object(zoo, "random_tensor", in_published_type):
        model = zoo.random_gguf(folder / "model.gguf", "gpt-oss", 2880, 201_088, **settings)
    flags = "-c 512 --steps 1 -val-split 0 --no-general-check --max-memory 16G -ngl 0 --json -o adapter.gguf"
    started = time.perf_counter()
    result = json.loads(run(*NBLLM, "finetune", "-m", model, "-f", LIGHTHOUSE, *flags.split(), cwd=folder))
    seconds, size = time.perf_counter() - started, model.stat().st_size
    print(f"\nA file of {size / 2**30:.1f} GiB, in {seconds:.0f} s: {result}")
    assert (result["status"], result["steps"]) == ("completed", 1)
    assert result["peak_memory_mib"] <= 16 * 1024
