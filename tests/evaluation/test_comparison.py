import struct

import numpy as np
import pytest

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.logits import LogitsFile
from tests.models.running import Passes
from tests.models.zoo import random_gguf
from tests.support import HARBOUR, TINY, edited, logged, random_adapter


def score(model=TINY, text=HARBOUR, **settings):
    return nbllm.perplexity(model, text, nbllm.PerplexitySettings(**{"context": 64} | settings))


@pytest.fixture(scope="module")
def logits(tmp_path_factory):
    score(kl_divergence_base=(path := tmp_path_factory.mktemp("logits") / "base.kld"), chunks=5)
    return path


def test_a_model_does_not_differ_from_itself():
    (same,) = score(compare=TINY).comparisons
    assert (same.perplexity_ratio, same.interval, same.verdict) == (1, (1, 1), "unclear")
    assert (same.kl_divergence, same.kl_percentiles["100"], same.same_top_token) == (0, 0, 1)


def test_the_figures_are_those_of_whole_logits_in_float64(tmp_path):
    """The two differ in width and architecture, and the reference caps its logits."""
    models = [random_gguf(tmp_path / name, name, width) for name, width in (("gemma3", 64), ("gpt2", 32))]
    (actual,) = score(models[0], compare=models[1], context=300, stride=300, chunks=1).comparisons
    tokens = np.int32(nbllm.tokenize(models[0], HARBOUR).tokens[:301])
    p, q = (np.exp(Passes(read_gguf(each), [tokens]).logits.astype(np.float64)) for each in models)
    p, q = (each / each.sum(axis=1, keepdims=True) for each in (p, q))
    divergences = (p * np.log(p / q)).sum(axis=1)
    assert actual.kl_divergence == pytest.approx(divergences.mean(), rel=1e-5)
    assert actual.kl_percentiles["99"] == pytest.approx(np.percentile(divergences, 99), rel=1e-5)
    assert actual.same_top_token == (p.argmax(axis=1) == q.argmax(axis=1)).mean()
    assert actual.perplexity_ratio == pytest.approx(
        np.exp(np.log(p / q)[range(300), tokens[1:]].mean()), rel=1e-5
    )


def test_an_adapter_and_a_model_are_compared_in_one_job(tmp_path):
    adapter = random_adapter(tmp_path / "lora.gguf", TINY, ["blk.0.ffn_down.weight"], spread=0.2)
    nbllm.merge(TINY, adapter, tmp_path / "merged.gguf", nbllm.MergeSettings(type="f32"))
    result = score(compare=[adapter, tmp_path / "merged.gguf"], token_losses=tmp_path / "losses")
    adapted, merged = result.comparisons
    assert adapted.perplexity == pytest.approx(score(lora=adapter).perplexity, rel=1e-6)
    assert adapted.kl_divergence == pytest.approx(merged.kl_divergence, rel=1e-4)
    assert adapted.size_bytes == TINY.stat().st_size + adapter.stat().st_size
    assert adapted.interval[0] < adapted.perplexity_ratio < adapted.interval[1]
    changes = [each[0]["change"] for each in logged(tmp_path / "losses", "compared")]
    assert np.exp(np.mean(changes)) == pytest.approx(adapted.perplexity_ratio)


def test_vocabularies_must_match_in_size_and_spelling(tmp_path, small_model):
    with pytest.raises(nbllm.NbllmError, match=r"different vocabularies \(261 tokens against 1,024\)"):
        score(compare=small_model)
    tokens = read_gguf(TINY).get("tokenizer.ggml.tokens", list)
    other = edited(TINY, tmp_path / "m.gguf", {"tokenizer.ggml.tokens": [*tokens[:-1], "zzz"]})
    with pytest.raises(nbllm.NbllmError, match="token 1,023 is 'zzz'"):
        score(compare=other)


def test_a_logits_file_gives_the_direct_comparison_but_for_its_rounding(tmp_path, logits):
    nbllm.convert(TINY, other := tmp_path / "q4.gguf", nbllm.ConvertSettings(type="q4_0"))
    (direct,) = score(compare=other, chunks=5).comparisons
    stored = score(other, None, kl_divergence_base=logits, kl_divergence=True, context=None)
    assert stored.perplexity == direct.perplexity
    assert stored.kl_divergence == pytest.approx(direct.kl_divergence, rel=0.01)
    assert stored.against_base.same_top_token == direct.same_top_token


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: raw[:13], "ends inside its header"),
        (lambda raw: b"", "empty|ends inside its header"),
        (lambda raw: raw + b"\0", "damaged"),
        (lambda raw: TINY.read_bytes(), "not a logits file"),
        (lambda raw: raw[:12] + struct.pack("<i", 999) + raw[16:], "another vocabulary: 999 tokens"),
        (lambda raw: raw[:8] + struct.pack("<i", -4) + raw[12:], "claims 5 chunks of -4"),
        (lambda raw: raw[:24] + struct.pack("<i", 5000) + raw[28:], "not in the vocabulary"),
        (lambda raw: raw[:-4000] + bytes(4000), "do not sum to 1"),
    ],
)
def test_a_bad_logits_file_is_named_with_its_fault(tmp_path, logits, spoil, cause):
    (bad := tmp_path / "bad.kld").write_bytes(spoil(logits.read_bytes()))
    with pytest.raises(nbllm.NbllmError, match=rf"bad\.kld.*({cause})"):
        score(kl_divergence_base=bad, kl_divergence=True)


def test_a_record_beyond_4_gib_is_found(tmp_path):
    vocabulary, chunks, record = 150_000, 60, 8 + 2 * 150_000
    with (path := tmp_path / "sparse.kld").open("wb") as file:
        file.write(struct.pack("<8s3i", b"_logits_", 512, vocabulary, chunks))
        assert file.seek(20 + chunks * 512 * 4 + (chunks * 255 - 1) * record) > 2**32
        file.write(struct.pack("<2f", 0, -np.log(vocabulary)) + bytes(record - 8))
    assert LogitsFile(path, vocabulary).log_probabilities(chunks * 255 - 1) == pytest.approx(
        -np.log(vocabulary)
    )
    path.unlink()
