import io
import json
import math

import numpy as np
import pytest

import nbllm
from nbllm.formats.stored_tensor import StoredTensor
from nbllm.inference.scoring import Score
from tests.support import HARBOUR, LIGHTHOUSE, NBLLM, SMALL, TINY, edited, logged, run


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


def test_a_short_text_has_every_token_scored_and_a_notice(small_model, caplog):
    caplog.set_level("INFO")
    short, long = (score(small_model, io.StringIO("x" * size)) for size in (127, 128))
    assert (short.tokens_scored, short.comparable_with_llama_cpp) == (126, False)
    assert (long.tokens_scored, long.comparable_with_llama_cpp) == (62, True)
    assert caplog.text.count("not comparable with llama.cpp's") == 1


def test_the_standard_error_is_numpys():
    losses = np.random.default_rng(0).exponential(size=100)
    total = Score.of(losses[:30], losses[:30] < 1) + Score.of(losses[30:], losses[30:] < 1)
    assert total.stderr == pytest.approx(losses.std(ddof=1) / math.sqrt(100))
    assert total.accuracy == (losses < 1).mean()


@pytest.mark.parametrize("stride", [1, 7, 16])
def test_a_stride_scores_every_token_once(tmp_path, small_model, stride):
    text = io.StringIO("The tide was out, and the sands were bare for a mile.")
    result = score(small_model, text, context=16, stride=stride, token_losses=tmp_path / "losses")
    assert logged(tmp_path / "losses", "position") == list(range(1, 53))
    assert "".join(logged(tmp_path / "losses", "text")) == text.getvalue()[1:]
    losses = logged(tmp_path / "losses", "loss")
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)))
    assert result.bits_per_byte == pytest.approx(np.mean(losses) / math.log(2))
    assert result.accuracy == pytest.approx(np.mean(logged(tmp_path / "losses", "top")))


def test_bits_are_counted_by_the_bytes_that_the_scored_tokens_spell():
    result = score(text=io.StringIO("a café by the sea, 海"), stride=64)
    bits = math.log2(result.perplexity) * result.tokens_scored
    assert result.bits_per_byte == pytest.approx(bits / len(" café by the sea, 海".encode()))


@pytest.mark.parametrize("stride", [0, 32])
def test_several_files_score_as_they_do_alone_and_add_up_by_tokens(stride):
    together = score(text=[HARBOUR, LIGHTHOUSE], stride=stride)
    alone = [score(text=each, stride=stride) for each in (HARBOUR, LIGHTHOUSE)]
    assert [x.file for x in together.files] == [str(HARBOUR), str(LIGHTHOUSE)]
    assert [x.perplexity for x in together.files] == pytest.approx([x.perplexity for x in alone], rel=1e-5)
    mean = np.average(np.log([x.perplexity for x in alone]), weights=[x.tokens_scored for x in alone])
    assert together.perplexity == pytest.approx(np.exp(mean), rel=1e-5)


def test_memory_hardly_grows_with_the_context_at_a_large_vocabulary(tmp_path, record_property):
    model = tmp_path / "model.gguf"
    nbllm.init(model, nbllm.InitSettings(**SMALL | {"vocabulary": 150_000}, context=4096))
    line = [*NBLLM, "perplexity", "-m", model, "-f", LIGHTHOUSE, "-ngl", 0, "--chunks", 1, "--json", "-c"]
    score(model, chunks=1)  # compiles
    small, large = (json.loads(run(*line, context))["peak_memory_mib"] for context in (512, 4096))
    record_property("growth_mib", large - small)
    assert (large - small) * 2**20 < 300e6
