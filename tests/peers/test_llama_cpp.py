import numpy as np
import pytest

import nbllm
from tests.peers.tools import llama_perplexity, llama_tokenize
from tests.support import HARBOUR, LIGHTHOUSE, TINY, edited, public_data

FRAGMENTS = [
    *"the Keeper's WE'LL it'd 7 42 1234567 3.14 ½ ３４ naïve Привет 中文 かな 한국어 مرحبا 🦙 👩‍🚀".split(),  # noqa: SIM905
    *["é", "...", "?!", "(", "`", "$+", "_", "<s>", "</s>", "<|endoftext|>", "▁", "<0x41>", "\x01"],
    *[" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u2003"],
]


@pytest.mark.parametrize("out_type", ["f32", "f16", "bf16"])
def test_llama_cpp_scores_a_tuned_file_alike(tmp_path, out_type):
    tuned = tmp_path / "tuned.gguf"
    nbllm.finetune(
        TINY, LIGHTHOUSE, tuned, nbllm.FinetuneSettings(context=128, learning_rate=3e-4, out_type=out_type)
    )
    ours = nbllm.perplexity(tuned, HARBOUR, nbllm.PerplexitySettings(context=128))
    assert ours.perplexity == pytest.approx(llama_perplexity(tuned, HARBOUR, 128)[0][-1], rel=1e-3)


def test_llama_cpp_runs_a_new_model(small_model):
    ours = nbllm.perplexity(small_model, HARBOUR, nbllm.PerplexitySettings(context=64))
    assert ours.running_perplexity == pytest.approx(llama_perplexity(small_model, HARBOUR, 64)[0], rel=1e-4)


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize(
    ("vocabulary", "pre_tokenizer"),
    [
        ("llama-spm", "default"),
        ("mpt", "mpt"),
        *(("falcon", name) for name in ("falcon", "default")),
        *(("gpt-2", name) for name in ("gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2")),
    ],
)
def test_tokens_of_odd_text(tmp_path, vocabulary, pre_tokenizer, parse_special):
    source, text = public_data(f"vocab/ggml-vocab-{vocabulary}.gguf"), tmp_path / "text.txt"
    model = edited(source, tmp_path / "vocabulary.gguf", {"tokenizer.ggml.pre": pre_tokenizer})
    text.write_bytes(("".join(np.random.default_rng(0).choice(FRAGMENTS, 4000)) + ".").encode())
    ours = nbllm.tokenize(model, text, nbllm.TextSettings(verbatim=True, parse_special=parse_special))
    assert ours.tokens == llama_tokenize(model, text, *["--no-parse-special"] * (not parse_special))
