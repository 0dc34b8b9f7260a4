"""Generated text through every pre-tokenizer, against llama-tokenize and the tokenizers library."""

import json
import random
import unicodedata

import pytest
import tokenizers

import nbllm
from nbllm.formats.gguf_reader import read_gguf
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.model_file import ModelFile
from nbllm.models.hyperparameters import new_metadata
from nbllm.text.bpe import BYTE_LETTERS, PRE_TOKENIZERS
from nbllm.text.exporting import export_vocabulary
from nbllm.text.tokenizer import Tokenizer
from nbllm.text.vocabulary import import_vocabulary, new_vocabulary
from tests.peers.tools import llama_tokenize, needs_llama_cpp
from tests.support import LIGHTHOUSE, edited, public_data

WORDS = [
    "the",
    "Keeper's",
    "WE'LL",
    "it'd",
    "'Re",
    "'ſ",
    "camelCase",
    "HTTPServer",
    "7",
    "42",
    "1234567",
    "3.14",
    "½",
    "３４",
    "٣٤",
    "Ⅷ",
    "x²",
    "naïve",
    "ÉCOLE",
    "é",
    "ǅ",
    "Привет",
    "ΑΒΓδ",
    "გამარჯობა",
    "שלום",
    "مرحبا",
    "हिन्दी",
    "ไทย",
    "中文",
    "かなカナ",
    "한국어",
    "ሰላም",
    "🦙",
    "👩\u200d🚀",
    "🇳🇴",
    "❤️",
    "𝐀𝐛",
    "...",
    "?!",
    "(",
    ")",
    "`",
    "$+",
    "_",
    "/",
    "//",
    "|",
    "~",
    "€",
    "©",
    "—",
    "“",
    "”",
    "。",
    "，",
    "、",
    "।",
    "،",
    "…",
    "▁",
    "<0x41>",
    "\x01",
    "\x7f",
    "\u200b",
    "\ufeff",
]
SPACES = [" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", *"\r\v\f\x1c\x85\xa0\u2003\u2028\u3000"]
MARKERS = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|end|>", "<|user|>", "<fim_prefix>", "<reponame>"]
#: Those that Unicode had early, as the two sides may know different versions of it.
CHARACTERS = [chr(x) for x in range(0x20, 0x20000) if unicodedata.ucd_3_2_0.category(chr(x))[0] != "C"]


def odd_text(path, pieces=6000):
    draw, kinds = random.Random(0), [WORDS, WORDS, SPACES, MARKERS + WORDS, CHARACTERS[:9000], CHARACTERS]
    path.write_bytes(("".join(draw.choice(draw.choice(kinds)) for _ in range(pieces)) + ".").encode())
    return path


def assert_same_tokens(model, text, parse_special):
    ours = nbllm.tokenize(model, text, nbllm.TextSettings(verbatim=True, parse_special=parse_special))
    theirs = llama_tokenize(model, text, *["--no-parse-special"] * (not parse_special))
    first = next(
        (at for at, pair in enumerate(zip(ours.tokens, theirs, strict=False)) if len(set(pair)) > 1), None
    )
    assert first is None, ours.pieces[max(0, first - 5) : first + 5]
    assert len(ours.tokens) == len(theirs)


@pytest.fixture(scope="module")
def every_pair(tmp_path_factory):
    """Any two bytes merge, so that nearly any cut in the wrong place changes the tokens."""
    letters, writer = list(BYTE_LETTERS.values()), new_metadata("llama", "pairs", {})
    pairs = [(a, b) for a in letters for b in letters]
    new_vocabulary(writer, 258, None)
    random.Random(0).shuffle(pairs)
    tokens = [*letters, *map("".join, pairs), "Ġthe"]  # no merge makes the last
    path = tmp_path_factory.mktemp("pairs") / "pairs.gguf"
    write_gguf(ModelFile("pairs", writer.kv_data[0], {}), path)
    keys = {"tokens": tokens, "token_type": [1] * len(tokens), "merges": list(map(" ".join, pairs))}
    return edited(path, path, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@needs_llama_cpp
@pytest.mark.parametrize("name", [x for x in PRE_TOKENIZERS if x != "minicpm5"])  # which build 9222 lacks
def test_each_pre_tokenizer_cuts_where_llama_cpps_does(tmp_path, every_pair, name):
    model = edited(every_pair, tmp_path / "vocabulary.gguf", {"tokenizer.ggml.pre": name})
    assert_same_tokens(model, odd_text(tmp_path / "text.txt"), parse_special=False)


def test_minicpm5_cuts_digits_into_threes_before_it_cuts_words():
    """So the spaces before a number stay together, where Llama 3 parts the last from the others."""
    pieces = PRE_TOKENIZERS["minicpm5"].build().pre_tokenize_str("It's  12345 m")
    assert [piece for piece, _ in pieces] == ["It", "'s", "ĠĠ", "123", "45", "Ġm"]


@needs_llama_cpp
@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("name", ["falcon", "gpt-2", "llama-spm", "mpt", "phi-3", "refact", "starcoder"])
def test_real_vocabularies_on_odd_text(tmp_path, name, parse_special):
    assert_same_tokens(
        public_data(f"vocab/ggml-vocab-{name}.gguf"), odd_text(tmp_path / "text.txt"), parse_special
    )


@needs_llama_cpp
@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "user-defined"])
def test_markers_that_llama_cpp_retypes(tmp_path, small_model, kind, parse_special):
    markers = ["</s>", "<eos>", "<|im_end|>", "<|fim_prefix|>", "<PAD>", "<|start|>", "<think>", "[EOT]"]
    tokens = read_gguf(small_model).get("tokenizer.ggml.tokens", list)[:258]
    changes = {
        "tokenizer.ggml.tokens": tokens + markers,
        "tokenizer.ggml.token_type": [3] + [1] * 257 + [kind] * 8,
    }
    (tmp_path / "text.txt").write_text("a ".join(markers * 2))
    assert_same_tokens(
        edited(small_model, tmp_path / "model.gguf", changes), tmp_path / "text.txt", parse_special
    )


def imported(folder, size, architecture="llama"):
    writer = new_metadata("llama", "import", {})
    import_vocabulary(writer, folder, size, architecture)
    return ModelFile("import", writer.kv_data[0], {})


@needs_llama_cpp
def test_gemma_4s_kind_of_vocabulary_in_llama_cpp_and_there_and_back(tmp_path):
    """Llama 2's tokens and merges stand in for Gemma's, with its runs of newlines and one of its markers."""
    for file, content in export_vocabulary(read_gguf(public_data("vocab/ggml-vocab-llama-spm.gguf")))[
        0
    ].items():
        (tmp_path / file).write_bytes(content)
    description = json.loads((tmp_path / "tokenizer.json").read_bytes())
    description["model"]["vocab"] |= {
        "\n": 32_000,
        "\n\n": 32_001,
        "\n\n\n": 32_002,
        "<|tool_response>": 32_003,
    }
    description["model"]["merges"] += [["\n", "\n"], ["\n\n", "\n"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    write_gguf(imported(tmp_path, 32_004, "gemma4"), model := tmp_path / "first.gguf")
    text = odd_text(tmp_path / "text.txt")
    for parse_special in False, True:
        assert_same_tokens(model, text, parse_special)

    (tmp_path / "tokenizer.json").write_bytes(export_vocabulary(read_gguf(model))[0]["tokenizer.json"])
    write_gguf(imported(tmp_path, 32_004, "gemma4"), tmp_path / "back.gguf")
    theirs, ours = (
        tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")),
        Tokenizer(read_gguf(model)),
    )
    plain = LIGHTHOUSE.read_text() + "\n\n\n\n\n🦙"
    assert theirs.encode(plain).ids == [ours.bos, *ours.encode(plain)]
    assert Tokenizer(read_gguf(tmp_path / "back.gguf")).encode(plain).tolist() == ours.encode(plain).tolist()


@pytest.mark.parametrize("family", dict.fromkeys(PRE_TOKENIZERS.values()), ids=lambda _: "")
@pytest.mark.parametrize("original", [False, True])
def test_an_import_tells_the_families_apart(tmp_path, family, original):
    ids = {letter: at for at, letter in enumerate([*BYTE_LETTERS.values(), "ab"])}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "b")], ignore_merges=family.whole_words))
    theirs.pre_tokenizer = family.build(original)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert PRE_TOKENIZERS[imported(tmp_path, 257).get("tokenizer.ggml.pre", str)] == family


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "mpt", "phi-3"])
def test_an_exported_vocabulary_gives_the_same_tokens_there_and_back(tmp_path, name):
    source, text = public_data(f"vocab/ggml-vocab-{name}.gguf"), odd_text(tmp_path / "text.txt", 2000)
    settings = nbllm.TextSettings(verbatim=True, parse_special=True)
    model, expected = read_gguf(source), nbllm.tokenize(source, text, settings).tokens
    for file, content in export_vocabulary(model)[0].items():
        (tmp_path / file).write_bytes(content)
    write_gguf(imported(tmp_path, len(model.get("tokenizer.ggml.tokens", list))), tmp_path / "back.gguf")
    assert nbllm.tokenize(tmp_path / "back.gguf", text, settings).tokens == expected

    # The library would let Phi-3's markers swallow more kinds of white space than llama.cpp does.
    text.write_bytes(
        text.read_bytes().decode().translate(dict.fromkeys(map(ord, "\x85\xa0\u2003\u2028\u3000"))).encode()
    )
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert (
        theirs.encode(text.read_bytes().decode(), add_special_tokens=False).ids
        == nbllm.tokenize(source, text, settings).tokens
    )
