import io
import math

import numpy as np
import pytest

import nbllm
from nbllm.evaluation.scores import Score
from nbllm.formats.stored_tensor import StoredTensor
from tests.support import HARBOUR, TINY, edited


def score(model=TINY, text=HARBOUR, **settings):
    return nbllm.perplexity(model, text, nbllm.PerplexitySettings(**{"context": 64} | settings))


def test_a_model_that_knows_nothing_scores_its_vocabulary_size(tmp_path, small_model):
    blank = edited(
        small_model, tmp_path / "m.gguf", tensors={"output.weight": StoredTensor.of(np.zeros((261, 24)))}
    )
    assert score(blank).perplexity == pytest.approx(261, rel=1e-6)


@pytest.mark.parametrize(
    "settings", [{"micro_batch_size": 1}, {"micro_batch_size": 0}, {"threads": 5}], ids=str
)
def test_batching_and_threads_do_not_change_any_chunk(settings):
    assert score(**settings).running_perplexity == pytest.approx(score().running_perplexity, rel=1e-5)


def test_weights_score_the_same_stored_in_16_bits_and_widened(tmp_path):
    nbllm.convert(TINY, tmp_path / "f32.gguf")
    assert score(tmp_path / "f32.gguf").perplexity == score().perplexity


def test_chunks_keeps_the_first_ones():
    first = score(chunks=3)
    assert first.tokens_scored == 3 * 31
    assert first.perplexity == pytest.approx(score(chunks=-1).running_perplexity[2], rel=1e-6)


def test_the_default_context_stays_within_the_models(tmp_path, small_model):
    short = edited(small_model, tmp_path / "model.gguf", {"llama.context_length": 100})
    assert [score(short, context=context).context for context in (None, 0, 200)] == [100, 100, 200]


def test_a_short_text_is_told_what_it_has_and_needs(small_model):
    with pytest.raises(nbllm.NbllmError, match=r"has 127 tokens.*needs at least 128.*-c 63"):
        score(small_model, io.StringIO("x" * 127))


def test_the_standard_error_is_numpys():
    losses = np.random.default_rng(0).exponential(size=100)
    total = Score.of(losses[:30], losses[:30] < 1) + Score.of(losses[30:], losses[30:] < 1)
    assert total.stderr == pytest.approx(losses.std(ddof=1) / math.sqrt(100))
    assert total.accuracy == (losses < 1).mean()
