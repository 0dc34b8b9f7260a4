import io
import itertools
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.text.pieces import encode_in_pieces
from nbllm.text.tokenizer import Tokenizer
from tests.support import TINY, edited, public_data

VOCABULARIES = ["falcon", "gpt-2", "llama-spm", "mpt", "phi-3", "refact", "starcoder"]
TINY_TOKENIZER = Tokenizer(read_gguf(TINY))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_own_cases(name):
    path = public_data(f"vocab/ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = Tokenizer(read_gguf(path))
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text).tolist() == list(map(int, line.split())), repr(text)


@given(st.text())
def test_tokens_spell_the_text(text):
    assert b"".join(map(TINY_TOKENIZER.spell, TINY_TOKENIZER.encode(text))) == text.encode()


def test_control_tokens_are_plain_text_unless_asked_for():
    assert 0 not in TINY_TOKENIZER.encode("a<|endoftext|>b")
    assert TINY_TOKENIZER.encode("a<|endoftext|>b", parse_special=True).tolist() == [
        *TINY_TOKENIZER.encode("a"),
        0,
        *TINY_TOKENIZER.encode("b"),
    ]


def test_user_defined_tokens_are_always_cut_out_longest_first(tmp_path, small_model):
    model = read_gguf(small_model)
    tokens, kinds = (model.get(f"tokenizer.ggml.{key}", list) for key in ("tokens", "token_type"))
    changes = {
        "tokenizer.ggml.tokens": [*tokens[:-2], "ab", "bcd"],
        "tokenizer.ggml.token_type": [*kinds[:-2], 4, 4],
    }
    path = edited(small_model, tmp_path / "model.gguf", changes)
    assert nbllm.tokenize(path, io.StringIO("abcd abab")).pieces == ["a", "bcd", " ", "ab", "ab"]


@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("name", [*VOCABULARIES, "llama-bpe", "qwen2", "default"])
def test_pieces_give_the_tokens_of_the_whole(tmp_path, monkeypatch, name, parse_special):
    path = public_data(f"vocab/ggml-vocab-{name if name in VOCABULARIES else 'gpt-2'}.gguf")
    cases = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    if name not in VOCABULARIES:
        path = edited(path, tmp_path / "vocabulary.gguf", {"tokenizer.ggml.pre": name})
    fragments = [*cases, "<s>", "<|endoftext|>", "1" * 700, "中文。\n" * 200, "it's", "\n\n", " " * 30]
    text = "".join(random.Random(0).choices(fragments, k=400))
    tokenizer = Tokenizer(read_gguf(path))
    monkeypatch.setattr("nbllm.text.pieces.PIECE", 37)
    chunks = [text[at : at + 999] for at in range(0, len(text), 999)]
    pieces = list(encode_in_pieces(tokenizer, chunks, parse_special, "text"))
    assert len(pieces) > 130
    np.testing.assert_array_equal(np.concatenate(pieces), tokenizer.encode(text, parse_special))


def test_text_with_no_break_is_refused_past_the_limit(monkeypatch):
    monkeypatch.setattr("nbllm.text.pieces.LONGEST_WORD", 100_000)
    with pytest.raises(nbllm.NbllmError, match="no end of a word"):
        list(encode_in_pieces(TINY_TOKENIZER, itertools.repeat("a" * 1000), False, "text"))


def test_bos_goes_before_a_document_but_not_into_tokenize(tmp_path, small_model):
    path = edited(small_model, tmp_path / "model.gguf", {"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "text.txt").write_text("a\n")
    assert nbllm.tokenize(path, [io.StringIO(x) for x in "ab"]).tokens[::3] == [0, 0]
    assert nbllm.tokenize(path, tmp_path / "text.txt").pieces == ["a", "\n"]


def test_a_missing_pre_tokenizer_is_a_warning(tmp_path, small_model, caplog):
    Tokenizer(read_gguf(edited(small_model, tmp_path / "model.gguf", {"tokenizer.ggml.pre": None})))
    assert "does not name its pre-tokenizer" in caplog.text
