import gzip

import pytest

from nbllm import NbllmError
from nbllm.text.reading import TextFile, expand_escapes

CLEAN = "Déjà vu\n\nsecond 🦙 line\n"


def read(tmp_path, content, **settings):
    (tmp_path / "text.txt").write_bytes(content)
    return "".join(TextFile("text.txt", tmp_path / "text.txt", **settings).chunks(keep_final_newline=False))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))],
)
@pytest.mark.parametrize("chunk", [1, 3, 1000])
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, monkeypatch, encoding, mark, line_end, chunk):
    monkeypatch.setattr("nbllm.text.reading.CHUNK_SIZE", chunk)
    content = (mark + CLEAN.replace("\n", line_end)).encode(encoding)
    assert read(tmp_path, content) == read(tmp_path, gzip.compress(content)) == CLEAN[:-1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be"])
def test_an_encoding_can_be_named(tmp_path, encoding):
    assert read(tmp_path, "café".encode(encoding), encoding=encoding) == "café"


def test_a_stray_carriage_return_is_text(tmp_path):
    assert read(tmp_path, b"one\r\n10%\r20%\n") == "one\n10%\r20%"
    assert read(tmp_path, b"10%\r20%\none") == "10%\r20%\none"


@pytest.mark.parametrize("chunk", [1, 2, 1000])
def test_line_ends_that_were_converted_twice_are_one_newline(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr("nbllm.text.reading.CHUNK_SIZE", chunk)
    assert read(tmp_path, b"one\r\ntwo\r\r\nthree") == "one\ntwo\nthree"


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xff"), ("utf-16", b"\0\xdc")])
def test_a_bad_byte_far_into_a_file_is_placed(tmp_path, encoding, bad):
    with pytest.raises(NbllmError, match=f"not valid {encoding.upper()} at line 50001"):
        read(tmp_path, ("上 line\n" * 50_000).encode(encoding) + bad + b"  ")


def test_exactly_one_final_newline_is_dropped(tmp_path):
    assert read(tmp_path, b"text\n\n") == "text\n"


def test_verbatim_changes_nothing(tmp_path):
    assert read(tmp_path, "\ufeffa\0\r\n".encode(), verbatim=True) == "\ufeffa\0\r\n"


def test_escapes_are_llama_cpps():
    assert expand_escapes(r"a\nb\t\\n \xc3\xa9 \q \u1234 \"", "text") == 'a\nb\t\\n é \\q \\u1234 "'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ntwo\ncafé".encode("cp1252"), "not valid UTF-8 at line 3.*--encoding"),
        (b"GGUF\3\0\0\0", "binary file"),
        ("text".encode("utf-16-le"), "UTF-16 with no byte-order mark.*--encoding utf-16-le"),
        (b"%PDF-1.7\n", "binary file"),
        (gzip.compress(b"text" * 9, mtime=0)[:-9], "truncated or damaged gzip"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(NbllmError, match=message):
        read(tmp_path, content)
