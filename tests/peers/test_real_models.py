"""SmolLM2 and GPT-2, against figures from transformers 5.27 in float32. Downloads 820 MB."""

import pytest

import nbllm
from tests.peers.tools import import_peer, llama_perplexity
from tests.support import GPT2, SMOLLM, logged, public_data


@pytest.mark.parametrize(
    ("model", "tokens", "expected"),
    [(SMOLLM, 301_948, (16.9315, 1.0832)), (GPT2, 283_286, (27.2000, 1.7705))],
)
def test_token_count_and_perplexity(model, tokens, expected):
    result = nbllm.perplexity(model, public_data("wiki.test.raw"), nbllm.PerplexitySettings(chunks=8))
    assert (result.tokens_in_text, result.tokens_scored) == (tokens, 2040)
    assert (result.perplexity, result.stderr) == pytest.approx(expected, abs=0.002)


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


def test_greedy_generation_equals_transformers_also_from_a_restored_cache(tmp_path):
    transformers, prompt = import_peer("transformers"), "The lighthouse keeper opened his log book and wrote:"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    given = transformers.AutoTokenizer.from_pretrained(SMOLLM)(prompt, return_tensors="pt")
    expected = theirs.generate(**given, max_new_tokens=64, do_sample=False)[
        0, given.input_ids.shape[1] :
    ].tolist()
    settings = nbllm.GenerateSettings(temperature=0, max_tokens=64, prompt_cache=tmp_path / "cache")
    fresh, restored = (nbllm.generate(SMOLLM, prompt, settings) for _ in range(2))
    assert (len(expected), restored.cached_tokens) == (64, restored.prompt_tokens - 1)
    assert fresh.tokens == restored.tokens == expected
