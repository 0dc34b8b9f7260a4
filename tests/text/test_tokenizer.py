import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbllm
from nbllm.formats.gguf_reader import read_gguf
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


def test_bos_goes_before_a_document_but_not_into_tokenize(tmp_path, small_model):
    path = edited(small_model, tmp_path / "model.gguf", {"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "text.txt").write_text("a\n")
    assert Tokenizer(read_gguf(path)).encode_document("a")[0] == 0
    assert nbllm.tokenize(path, tmp_path / "text.txt").pieces == ["a", "\n"]


def test_a_missing_pre_tokenizer_is_a_warning(tmp_path, small_model, caplog):
    Tokenizer(read_gguf(edited(small_model, tmp_path / "model.gguf", {"tokenizer.ggml.pre": None})))
    assert "does not name its pre-tokenizer" in caplog.text
