import io

import pytest

from nbllm import NbllmError, TextSettings
from nbllm.text.reading import read_text

CLEAN = "Déjà vu\n\nsecond 🦙 line\n"


def read(tmp_path, content, **settings):
    (tmp_path / "text.txt").write_bytes(content)
    return read_text(tmp_path / "text.txt", TextSettings(**settings))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"))],
)
def test_the_way_a_file_was_saved_does_not_matter(tmp_path, encoding, mark, line_end):
    assert read(tmp_path, (mark + CLEAN.replace("\n", line_end)).encode(encoding)) == CLEAN[:-1]


def test_exactly_one_final_newline_is_dropped(tmp_path):
    assert read(tmp_path, b"text\n\n") == "text\n"


def test_verbatim_changes_nothing(tmp_path):
    assert read(tmp_path, "\ufeffa\0\r\n".encode(), verbatim=True) == "\ufeffa\0\r\n"


def test_escapes_are_llama_cpps():
    text = io.StringIO(r"a\nb\t\\n \xc3\xa9 \q \u1234 \"")
    assert read_text(text, TextSettings(escape=True)) == 'a\nb\t\\n é \\q \\u1234 "'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one\ntwo\ncafé".encode("cp1252"), "not valid UTF-8 at line 3"),
        (b"GGUF\3\0\0\0", "binary file"),
        ("text".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, content, message):
    with pytest.raises(NbllmError, match=message):
        read(tmp_path, content)
