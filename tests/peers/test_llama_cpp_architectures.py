"""The optional parts that transformers lacks, and the tools that cut and quantize a file."""

import pytest

import nbllm
from nbllm.formats.file_types import as_file_type
from nbllm.formats.gguf_reader import read_gguf
from tests.models.zoo import ZOO, random_gguf
from tests.peers.tools import llama_agrees, llama_perplexity, llama_program, needs_llama_cpp
from tests.support import HARBOUR, LIGHTHOUSE, TINY, run, stored_bytes

pytestmark = needs_llama_cpp

# Build 9222 aborts on an MPT that normalizes its queries.
STILL_RUN = [name for name in ZOO if name not in ("persimmon", "mpt-norms")]


@pytest.mark.parametrize("name", STILL_RUN)
def test_a_model_its_tuned_file_and_its_adapter_score_alike(tmp_path, name, record_property):
    record_property("worst", llama_agrees(random_gguf(tmp_path / "base.gguf", name), 64))


def test_longropes_factors_change_where_llama_cpps_do(tmp_path):
    model = random_gguf(tmp_path / "base.gguf", "phi3")
    for context in (256, 257):
        ours = nbllm.perplexity(model, LIGHTHOUSE, nbllm.PerplexitySettings(context=context, chunks=2))
        theirs, _ = llama_perplexity(model, LIGHTHOUSE, context, "--chunks", 2)
        assert ours.running_perplexity == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "llama-experts",
        "qwen3moe",
        "gemma3",
        "phi3",
        "gpt2",
        "falcon",
        "qwen35",
        "gemma4",
        "qwen35moe",
        "gpt-oss",
        "lfm2",
    ],
)
def test_tensors_get_the_types_of_llama_quantize(tmp_path, name):
    layers = {"falcon": 17, "qwen35": 9, "gemma4": 10}.get(name, 5)
    sizes = {"block_count": layers, "feed_forward_length": 256}
    sizes |= {"attention.sliding_window_pattern": [True, False] * 5} if name == "gemma4" else {}
    sizes |= {"attention.head_count_kv": [0, 2, 0, 2, 2]} if name == "lfm2" else {}
    base = random_gguf(tmp_path / "base.gguf", name, 256, **sizes)
    for file_type in ("q4_k_m", "q5_k_m", "q4_0"):
        run(llama_program("llama-quantize"), base, tmp_path / "theirs.gguf", file_type)
        ours, theirs = as_file_type(read_gguf(base), file_type), read_gguf(tmp_path / "theirs.gguf")
        assert {x: each.dtype for x, each in ours.tensors.items()} == {
            x: each.dtype for x, each in theirs.tensors.items()
        }


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_a_split_file_is_the_whole(tmp_path, flags):
    run(llama_program("llama-gguf-split"), "--split-max-tensors", 15, *flags, TINY, tmp_path / "tiny")
    first = min(tmp_path.glob("tiny-*.gguf"))
    assert len(read_gguf(first).paths) >= 3
    assert stored_bytes(first) == stored_bytes(TINY)
    tuned = nbllm.finetune(first, HARBOUR, tmp_path / "tuned.gguf", nbllm.FinetuneSettings(steps=1)).output
    ours = nbllm.perplexity(tuned, HARBOUR, nbllm.PerplexitySettings(context=128))
    assert ours.running_perplexity == pytest.approx(llama_perplexity(tuned, HARBOUR, 128)[0], rel=1e-4)
