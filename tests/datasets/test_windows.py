"""Cutting, packing, holding out and caching."""

import io
import logging
import random
from datetime import date
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbllm
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.pack.corpus import SEQUENCE, load_corpus
from nbllm.datasets.pack.tokens import HeldTokens
from nbllm.datasets.pack.windows import Windows
from nbllm.datasets.read.sources import opened
from nbllm.formats.gguf_reader import read_gguf
from nbllm.training.data import Corpora, TrainingData
from nbllm.training.resolving import USUAL_LENGTH
from nbllm.training.run import Choices, Conventions, Run
from tests.support import HARBOUR, LIGHTHOUSE, TINY, changes, chat, json_lines, relative_error

WORDS = LIGHTHOUSE.read_text().split()


def counting(lengths):
    """A corpus whose tokens are their own positions."""
    starts = np.cumsum([0, *lengths])
    rows = [
        (start, length, length - 1, at, at)
        for at, (start, length) in enumerate(zip(starts, lengths, strict=False))
    ]
    return SimpleNamespace(
        sequences=np.array(rows, SEQUENCE), read=lambda start, count: np.arange(count) + start
    )


def short_chats(count):
    choose = random.Random(0)
    return [
        {"messages": chat(*(" ".join(choose.choices(WORDS, k=choose.randint(2, 9))) for _ in range(turns)))}
        for turns in choose.choices([2, 4], k=count)
    ]


def arranged(corpora, context, **settings):
    run = Run(nbllm.FinetuneSettings(**settings), Conventions(date.today()), Choices("f32", USUAL_LENGTH))
    return TrainingData(Corpora(*corpora), None, context, run)


def corpus_of(model, source, on_reading=None, **settings):
    settings = nbllm.TextSettings(**settings)
    with opened(source, settings) as files:
        return load_corpus(files, SampleReader(read_gguf(model), settings, 512, date.today()), on_reading)


@given(st.lists(st.integers(2, 60), min_size=1), st.integers(1, 12), st.none() | st.integers(0, 9))
def test_every_token_but_each_first_is_a_target_once(lengths, context, seed):
    corpus = counting(lengths)
    windows = Windows.packed(corpus, corpus.sequences, None, context, context, seed)
    targets = [token for each in windows.segments(range(len(windows))) for token in each.tokens[1:]]
    assert sorted(targets) == sorted(set(range(sum(lengths))) - set(corpus.sequences["start"]))
    assert windows.longest <= context
    assert windows.targets.tolist() == [
        sum(x.scored.sum() for x in windows.segments([at])) for at in range(len(windows))
    ]


def test_overlapping_windows_stop_when_one_reaches_the_end_and_begin_with_bos():
    corpus = counting([10])
    segments = Windows.packed(corpus, corpus.sequences, 99, 4, 2).segments(range(4))
    assert [tuple(each.tokens[[0, 1, -1]]) for each in segments] == [
        (99, 1, 4),
        (99, 3, 6),
        (99, 5, 8),
        (99, 7, 9),
    ]


def test_perplexity_scores_255_tokens_of_each_whole_chunk_of_512():
    windows = Windows.chunks(HeldTokens(np.arange(1500)), None, 512)
    assert (
        [each.scored.sum() for each in windows.segments(range(2))] == windows.targets.tolist() == [255, 255]
    )


@pytest.mark.parametrize("shuffle", [True, False])
def test_short_chats_fill_their_windows(tmp_path, chat_model, shuffle):
    corpus = corpus_of(chat_model, json_lines(tmp_path / "data.jsonl", short_chats(400)))
    data = arranged([corpus], 512, shuffle=shuffle)
    assert data.training.lengths.mean() >= 0.95 * 512


def test_a_samples_loss_is_the_same_alone_and_packed(tmp_path):
    def summed(records):
        settings = nbllm.PerplexitySettings(chat_template="chatml")
        result = nbllm.perplexity(TINY, json_lines(tmp_path / "data.jsonl", records), settings)
        assert len(result.running_perplexity) == 1
        return np.array([np.log(result.perplexity), 1]) * result.tokens_scored

    first, second = short_chats(2)
    assert summed([first, second]) - summed([first]) == pytest.approx(summed([second]), rel=1e-6)
    shown = nbllm.tokenize(TINY, tmp_path / "data.jsonl", nbllm.TextSettings(chat_template="chatml"))
    assert summed([second])[1] == sum(sum(sample.trained) for sample in shown.samples)


def test_a_short_and_a_long_sample_give_the_same_update_packed_and_accumulated(tmp_path, small_model):
    data = json_lines(tmp_path / "data.jsonl", [{"text": HARBOUR.read_text()[:size]} for size in (10, 100)])
    common = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1, "val_split": 0}
    packed, accumulated = (
        changes(
            nbllm.finetune(
                small_model, data, tmp_path / "out.gguf", nbllm.FinetuneSettings(**common, **each)
            ),
            small_model,
        )
        for each in ({"context": 110}, {"context": 100, "batch_size": 200, "micro_batch_size": 100})
    )
    assert max(relative_error(packed[name], accumulated[name]) for name in packed) < 1e-4


@pytest.mark.parametrize(("size", "context"), [(100, 512), (900, 900), (3000, 2048)])
def test_the_default_window_holds_the_longest_sample(tmp_path, chat_model, size, context):
    assert (
        nbllm.perplexity(chat_model, json_lines(tmp_path / "a.jsonl", [{"text": "x" * size}])).context
        == context
    )


def test_samples_are_held_out_whole_and_by_the_seed(tmp_path, small_model):
    corpus = corpus_of(
        small_model, json_lines(tmp_path / "a.jsonl", [{"text": chr(65 + x) * 90} for x in range(40)])
    )

    def letters(windows):
        return {int(token) for each in windows.segments(range(len(windows))) for token in each.tokens} - {0}

    splits = [arranged([corpus], 32, val_split=0.1, seed=x) for x in (0, 1)]
    assert [(len(letters(x.training)), len(letters(x.held_out))) for x in splits] == [(36, 4)] * 2
    assert letters(splits[0].held_out) != letters(splits[1].held_out)


def test_one_huge_document_is_not_the_one_held_out(small_model):
    corpus = corpus_of(small_model, [io.StringIO("x" * size) for size in (5000, 50, 60)])
    for seed in range(8):
        assert arranged([corpus], 32, seed=seed).held_out.targets.sum() <= 60


def test_one_sample_trains_with_nothing_held_out(tmp_path, chat_model, caplog):
    result = nbllm.finetune(
        chat_model, json_lines(tmp_path / "a.jsonl", short_chats(1)), tmp_path / "out.gguf"
    )
    assert (result.steps, result.val_loss_after) == (8, None)
    assert "only one sample" in caplog.text


def test_samples_that_the_val_file_has_do_not_train(tmp_path, chat_model, caplog):
    records = short_chats(6)
    corpora = [
        corpus_of(chat_model, json_lines(tmp_path / "a.jsonl", x)) for x in (records[:4], records[2:5])
    ]
    data = arranged(corpora, 512)
    assert data.training.targets.sum() == corpora[0].sequences["targets"][:2].sum()
    assert "their prompt or text is held out: 2." in caplog.text


def test_the_model_learns_to_stop_and_keeps_the_template_that_it_was_given(tmp_path, chat_model):
    data = json_lines(tmp_path / "a.jsonl", [{"prompt": f"{x}?", "completion": "Yes"} for x in range(9)])
    template = (
        "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}"  # EOS is also the padding
    )
    settings = nbllm.FinetuneSettings(chat_template=template, steps=150, learning_rate=1e-2, val_split=0)
    nbllm.finetune(chat_model, data, tmp_path / "out.gguf", settings)
    assert read_gguf(tmp_path / "out.gguf").get("tokenizer.chat_template", str) == template
    result = nbllm.perplexity(tmp_path / "out.gguf", data)
    assert result.tokens_scored == 9 * 4
    assert result.perplexity < 1.1


@pytest.fixture
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "nbllm")
    monkeypatch.setattr("nbllm.datasets.pack.corpus.LARGE_BYTES", 0)
    monkeypatch.setenv("NBLLM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "corpora"


def test_a_large_corpus_is_cached_with_its_counts_and_reports_progress(tmp_path, chat_model, cache, caplog):
    data = json_lines(tmp_path / "a.jsonl", [*short_chats(3), {"text": ""}])
    reports = []
    first, second = (corpus_of(chat_model, data, lambda *report: reports.append(report)) for _ in range(2))
    assert reports[-1] == (data.stat().st_size, data.stat().st_size, first.sequences["tokens"].sum())
    assert first.digest == second.digest
    assert (caplog.text.count("cached tokens"), caplog.text.count("1 sample is left out")) == (1, 2)


def test_the_cache_is_never_stale_or_trusted_when_damaged(tmp_path, chat_model, cache):
    data = json_lines(tmp_path / "a.jsonl", short_chats(3))
    first = corpus_of(chat_model, data).read(0, 9).tolist()
    (path,) = cache.glob("*.tokens")
    path.write_bytes(b"\x7f" * 8 + path.read_bytes()[8:])
    assert corpus_of(chat_model, data).read(0, 9).tolist() == first
    digests = {corpus_of(*each, chat_template="chatml").digest for each in [(chat_model, data), (TINY, data)]}
    digests |= {corpus_of(chat_model, data, train_on_prompts=True).digest}
    digests |= {corpus_of(chat_model, json_lines(data, short_chats(count))).digest for count in range(4, 12)}
    assert (len(digests), len(list(cache.iterdir()))) == (11, 8)
