import pytest

import nbllm
from tests.peers.tools import llama_perplexity, needs_llama_cpp
from tests.support import HARBOUR, LIGHTHOUSE, TINY

pytestmark = needs_llama_cpp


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
