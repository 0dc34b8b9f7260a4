"""The real model, against figures from transformers 5.27 in float32. Downloads 270 MB."""

import pytest

import nbllm
from tests.peers.tools import llama_perplexity
from tests.support import SMOLLM, logged, public_data


def test_token_count_and_perplexity():
    result = nbllm.perplexity(SMOLLM, public_data("wiki.test.raw"), nbllm.PerplexitySettings(chunks=8))
    assert (result.tokens_in_text, result.tokens_scored) == (301_948, 2040)
    assert (result.perplexity, result.stderr) == pytest.approx((16.9315, 1.0832), abs=0.002)


def test_ten_steps_and_the_file_they_give(tmp_path):
    text, tuned = public_data("wiki.test.raw"), tmp_path / "tuned.gguf"
    settings = nbllm.FinetuneSettings(
        learning_rate=1e-4, context=128, shuffle=False, val_split=0, steps=10, log=tmp_path / "log"
    )
    nbllm.finetune(SMOLLM, text, tuned, settings)
    expected = [3.0933, 3.5975, 3.2768, 2.6667, 2.9064, 2.6994, 3.2681, 3.4726, 2.4940, 2.9496]
    assert logged(tmp_path / "log", "loss") == pytest.approx(expected, abs=0.002)

    ours = nbllm.perplexity(tuned, text, nbllm.PerplexitySettings(chunks=4))
    assert ours.running_perplexity == pytest.approx(
        llama_perplexity(tuned, text, 512, "--chunks", 4)[0], rel=1e-3
    )
    tuned.unlink()
